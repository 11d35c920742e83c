"""Every change that the plugin makes to Gluon and autograd.

The KVStore interface has no end of step, and MXNet drops a store named by a string on one
device, so some private names have to be wrapped. mxcompat/methods.py lists them.
Each wrapper calls the original unless the object trains on a Horovod store.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import job, mxcompat
from kvstore_hvd.comm import collective_log
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import drift, weights
from kvstore_hvd.files import StrPath
from kvstore_hvd.frontends import (
    birth,
    gluon_param,
    gradient_reads,
    graphs,
    loss_scaling,
    module_hooks,
    registry,
    trainer,
    untrained,
)
from kvstore_hvd.frontends.trainer import TrainerReplica
from kvstore_hvd.frontends.wrapping import Method, divert, wrap
from kvstore_hvd.mxcompat import methods, trainers
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.mxcompat.parameters import DATA, GRAD
from kvstore_hvd.native import embedding
from kvstore_hvd.optim import adamw, hidden_states, settings
from kvstore_hvd.params import outbox
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.params.provenance import history
from kvstore_hvd.params.rows import pull_rows
from kvstore_hvd.plans.stalls import Ranks
from kvstore_hvd.process import launcher, orphans
from kvstore_hvd.store import keys

# Each is given a backward pass's heads, and whether it writes to the variables' gradients.
around_backward: list[Callable[[Iterable[int], bool], contextlib.AbstractContextManager[None]]] = []


def install() -> None:
    registry.register()
    launcher.keep_lines_whole()
    orphans.shell()
    # This early because a Module takes its operators when it is bound, before it has a store.
    embedding.replace_backward()
    _hook_trainer_set_up()
    _hook_trainer_step()
    _hook_parameter()
    birth.install()
    adamw.register()
    hidden_states.install()
    _hook_backward()
    graphs.install()
    loss_scaling.install()
    if mxcompat.Module:
        module_hooks.install()
    _hook_scripts_sums()
    job.last_calls.append(drift.compare_at_exit)


def _hook_trainer_set_up() -> None:
    signature = inspect.signature(Trainer.__init__)

    @wrap(Trainer, "__init__")
    def construct(original: Method, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        store = registry.resolve(given["kvstore"])
        if store is None:
            original(*args, **kwargs)
            trainer.refuse_sharded_parameters(given["self"])
            return registry.warn_if_alone(given["self"], "Trainer", given["kvstore"])
        # 2.0 would refuse some optimizers that we can shard.
        update_on_kvstore, given["update_on_kvstore"] = given["update_on_kvstore"], None
        original(*call.args, **call.kwargs)
        TrainerReplica(given["self"], store, given["params"], update_on_kvstore)

    @wrap(Trainer, methods.INIT_KVSTORE)
    def init_kvstore(original: Method, self: Trainer) -> None:
        if trainer.replica_of(self):
            return
        if trainer.LACKS_SHARDS not in vars(self):
            return original(self)
        # It is a copy of one of ours.
        if vars(self)[trainer.LACKS_SHARDS]:
            raise RuntimeError(
                "This Trainer is a copy of a sharded one, and lacks the other ranks' optimizer "
                "state. Make a new Trainer, and give it the state by load_states or a checkpoint."
            )
        if store := registry.resolve(trainers.requested_store(self)):
            TrainerReplica(self, store, trainers.parameters(self), False)
        else:
            registry.warn_if_alone(self, "Trainer", None)
            original(self)

    @wrap(Trainer, "save_states")
    def save_states(original: Method, self: Trainer, fname: StrPath) -> None:
        if any(p.is_split or p.pipeline for p in map(placement_of, trainers.parameters(self))):
            raise RuntimeError(
                "This Trainer would save the states of one part of a model, and not mark which. "
                "Give it kvstore=mesh.data, or use checkpoint.save."
            )
        original(self, fname)

    @wrap(Updater, "__init__")
    def note_settings(original: Method, self: Updater, optimizer: Optimizer) -> None:
        original(self, optimizer)
        settings.note(optimizer)

    Trainer.__getstate__ = trainer.portable_state  # type: ignore


def _hook_trainer_step() -> None:
    ours = functools.partial(divert, Trainer, replica_of=trainer.replica_of)
    ours("step")(TrainerReplica.step)
    ours(methods.UPDATE)(TrainerReplica.reduce_and_apply)
    ours(methods.ALLREDUCE_GRADS)(lambda replica: replica.reduce(updates=False))
    # MXNet refuses these two with update_on_kvstore, but clipping needs them.
    ours("allreduce_grads")(lambda replica: trainers.allreduce_grads(replica.trainer))
    ours("update")(TrainerReplica.finish_step)

    @wrap(Trainer, methods.RESCALE_GRAD)
    def rescale(original: Method, self: Trainer, scale: float) -> None:
        if trainer.replica_of(self):
            trainers.optimizer(self).rescale_grad = scale
            return
        for parameter in trainers.parameters(self):  # this rank goes on with them by itself
            if state := gluon_param.states.get(id(parameter)):
                drift.release(state)
        original(self, scale)

    @ours(methods.RESET_KVSTORE)
    def keep_store(replica: TrainerReplica) -> None:
        """set_data asks for this, since a native store holds its own copy of the weights."""

    @ours(methods.ROW_SPARSE_PULL)
    def row_sparse_pull(
        replica: TrainerReplica,
        parameter: Parameter,
        out: NDArray | list[NDArray],
        row_id: NDArray,
        full_idx: bool = False,
    ) -> None:
        param = next(param for param in replica.params if param.parameter is parameter)
        with mxcompat.untracked():
            for array in out if isinstance(out, list) else [out]:
                pull_rows(param.weight(), row_id, array, param.label)

    @ours("save_states")
    def save_states(replica: TrainerReplica, fname: StrPath) -> None:
        replica.save_states(os.fspath(fname), with_optimizer=True)

    @ours("load_states")
    def load_states(replica: TrainerReplica, fname: StrPath) -> None:
        replica.load_states(os.fspath(fname))


def _hook_parameter() -> None:
    numbers = itertools.count(1)
    states, get = gluon_param.states, getattr(Parameter, methods.GET_ARRAYS)
    is_recording = mx.autograd.is_recording

    @wrap(Parameter, "__init__")
    def construct(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
        # A Trainer sorts by name, but the order of creation is that of the layers.
        setattr(parameter, trainer.CREATION_NUMBER, next(numbers))
        original(parameter, *args, **kwargs)

    @wrap(Parameter, methods.FINISH_DEFERRED_INIT)
    def finish_deferred_init(original: Method, parameter: Parameter) -> None:
        state = states.get(id(parameter)) if mxcompat.deferred_init(parameter) else None
        had_values = state and state.has_had_values
        original(parameter)
        if state and id(parameter) not in gluon_param.initializing:
            gluon_param.refresh(state, parameter)
            if had_values:  # force_reinit
                return weights.note_edit(state)
            for sync, place in weights.latest(state):
                sync.initialized(place)

    @functools.wraps(get)
    def read(parameter: Parameter, arrays: list[NDArray] | None, context: object) -> object:
        """Runs for every parameter in every forward pass, so it is short."""
        if states and arrays is (fields := parameter.__dict__)[DATA] and arrays is not None:
            state, recording = states.get(id(parameter)), is_recording()
            if recording and fields[GRAD] is None and mxcompat.is_differentiable(parameter):
                history.has_frozen_input = True
            if state is None:
                if context is not list and id(parameter) not in untrained.seen:
                    untrained.note_use(parameter)
            elif not recording:
                drift.DriftCheck.reads += 1
            elif state.has_news:
                weights.before_forward(state)
        if arrays is parameter.__dict__[GRAD] and arrays is not None:
            gradient_reads.note_read(states.get(id(parameter)), parameter.name)
        elif not history.has_open_pass:
            history.has_open_pass = is_recording()
        return get(parameter, arrays, context)

    setattr(Parameter, methods.GET_ARRAYS, read)

    def note_edit(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
        if state := states.get(id(parameter)):
            drift.before_edit(state)
        original(parameter, *args, **kwargs)
        if state and mxcompat.data_of(parameter):
            gluon_param.refresh(state, parameter)
            weights.note_edit(state)

    for name in ("set_data", methods.LOAD_VALUE):
        wrap(Parameter, name)(note_edit)


def _hook_backward() -> None:
    """Every backward pass comes through here, under whatever name the script imported it."""

    def note_pass(
        count: int, heads: Iterable[int], head_gradients: object, variables: int, *rest: object
    ) -> int:
        if not variables:  # with them it is autograd.grad, which writes to no parameter
            history.before_backward(heads)
        if outbox.outboxes:
            outbox.before_backward()
        if around_backward:
            with contextlib.ExitStack() as stack:
                for context in around_backward:
                    stack.enter_context(context(heads, not variables))
                status = mxcompat.BACKWARD(count, heads, head_gradients, variables, *rest)
                check_call(status)  # before our own calls can replace MXNet's message
        else:
            status = mxcompat.BACKWARD(count, heads, head_gradients, variables, *rest)
        if outbox.outboxes and not status:
            outbox.after_backward()
        return status

    LIB.MXAutogradBackwardEx = note_pass


def _hook_scripts_sums() -> None:
    def by_store(group: Group, outputs: Sequence[NDArray]) -> None:
        found = history.find(outputs)
        history.note_scripts_sum(group.ranks, group.rank == 0, found[:1])
        history.note_scripts_sum(group.ranks, False, found[1:])

    def by_horovod(ranks: Ranks, outputs: list[int]) -> None:
        keeps = job.current().world.rank == ranks[0]
        history.note_scripts_sum(ranks, keeps, history.find_handles(outputs))

    keys.on_summed.append(by_store)
    collective_log.on_users_sum.append(by_horovod)
