"""What a gluon.Trainer becomes when it is given the Horovod store.

The KVStore interface has no end of step, so a store alone cannot tell when to sum. Instead the
Trainer changes its class to `HorovodTrainer`, whose methods hand the work to its replica. Other
Trainers keep MXNet's own step.

An instance of a script's subclass keeps its class, which the script may look at. Its calls of the
base class, by `super()` or as `Trainer.step(self)`, are passed on to the same methods.
"""

from __future__ import annotations

import functools
import inspect
import os
from typing import TYPE_CHECKING, Any

from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.files import StrPath
from kvstore_hvd.frontends import registry
from kvstore_hvd.hooks import Method
from kvstore_hvd.mxcompat import trainers
from kvstore_hvd.params.rows import pull_rows
from kvstore_hvd.store import internals

if TYPE_CHECKING:
    from kvstore_hvd.frontends.trainer import TrainerReplica

# Attributes of ours: on a Trainer, and on a copy of one.
_REPLICA, LACKS_SHARDS = "_horovod_replica", "_lacks_shards"
_STOCK = dict(vars(Trainer))  # before any script has seen the class


class HorovodTrainer(Trainer):
    """A Trainer on the Horovod store."""

    _horovod_replica: TrainerReplica

    def step(self, batch_size: float | NDArray, ignore_stale_grad: bool = False) -> None:
        if type(self) is HorovodTrainer and _is_patched("step"):  # since this one was made
            self.__class__ = Trainer  # type: ignore[assignment]
            _serve_subclasses()
            flags = [True] if ignore_stale_grad else []  # the script's step may take none
            return Trainer.step(self, batch_size, *flags)
        self._horovod_replica.step(batch_size, ignore_stale_grad)

    # MXNet refuses the next two with update_on_kvstore, but clipping needs them.

    def allreduce_grads(self) -> None:
        self._allreduce_grads()

    def update(self, batch_size: float | NDArray, ignore_stale_grad: bool = False) -> None:
        self._horovod_replica.finish_step(batch_size, ignore_stale_grad)

    def save_states(self, fname: StrPath) -> None:
        self._horovod_replica.save_states(os.fspath(fname), with_optimizer=True)

    def load_states(self, fname: StrPath) -> None:
        self._horovod_replica.load_states(os.fspath(fname))

    # The parts of a step, which a subclass may call or replace.

    def _check_and_rescale_grad(self, scale: float) -> None:
        self._optimizer.rescale_grad = scale

    def _allreduce_grads(self) -> None:
        self._horovod_replica.allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._horovod_replica.reduce_and_apply(ignore_stale_grad)

    # What a Parameter asks of its Trainer.

    def _reset_kvstore(self) -> None:
        """set_data asks for this, since a native store holds its own copy of the weights."""

    def _row_sparse_pull(
        self,
        parameter: Parameter,
        out: NDArray | list[NDArray],
        row_id: NDArray,
        full_idx: bool = False,
    ) -> None:
        param = next(one for one in self._horovod_replica.params if one.parameter is parameter)
        with mxcompat.untracked():
            for array in out if isinstance(out, list) else [out]:
                pull_rows(param.weight(), row_id, array, param.label)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is MXNet's own Trainer, and so opens without the plugin."""
        return object.__new__, (Trainer,), _portable_state(self)


_METHODS = [name for name in vars(HorovodTrainer) if inspect.isfunction(_STOCK.get(name))]


def replica_of(trainer: Trainer) -> TrainerReplica | None:
    return vars(trainer).get(_REPLICA)


def overrides(trainer: Trainer, name: str) -> bool:
    """Whether the script has given this Trainer a method of its own by that name."""
    if name in vars(trainer):
        return True
    kind = type(trainer)
    return kind is not HorovodTrainer and getattr(kind, name) is not getattr(Trainer, name)


def attach(trainer: Trainer, replica: TrainerReplica) -> None:
    setattr(trainer, _REPLICA, replica)
    if type(trainer) is Trainer and not any(map(_is_patched, _METHODS)):
        trainer.__class__ = HorovodTrainer
    else:
        _serve_subclasses()


def _is_patched(name: str) -> bool:
    """Whether the script has replaced a public method in Trainer itself, which ours would hide."""
    method = vars(Trainer)[name]
    if method is _STOCK[name] or name.startswith("_"):
        return False
    return hooks.unwrapped(method) is not _STOCK[name]


@hooks.feature("for a subclass of Trainer")
def _serve_subclasses() -> None:
    for name in _METHODS:
        if not _is_patched(name):
            either = functools.partial(_either, getattr(HorovodTrainer, name))
            hooks.wrap_with(Trainer, name, either, "Gives a subclass HorovodTrainer's methods.")
    hooks.assign(Trainer, "__getstate__", _portable_state, "Keeps the store out of a copy.")


def _either(ours: Method, stock: Method) -> Method:
    def method(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        return (ours if replica_of(trainer) else stock)(trainer, *args, **kwargs)

    return method


def _portable_state(trainer: Trainer) -> dict[str, object]:
    """A Trainer's attributes for a copy or a pickle, as those of one that has not met its store.
    A copy of a Block drags them along."""
    state, replica = dict(vars(trainer)), replica_of(trainer)
    if replica:
        del state[_REPLICA]
        plain = (
            internals(replica.store).model_group.size == replica.group.size
            and not internals(replica.store).options.average
        )
        is_world = plain and replica.group.ranks == tuple(range(registry.job_size()))
        state.update(trainers.without_store(trainer, "horovod" if is_world else None))
        state[LACKS_SHARDS] = bool(replica.sharded and replica.group.size > 1 and replica.steps)
    return state
