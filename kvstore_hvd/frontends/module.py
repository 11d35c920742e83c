"""The replica behind a Module of MXNet 1.9, and behind the other buckets that borrow from it."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Callable, Optional

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.data_parallel import drift, step, weights
from kvstore_hvd.data_parallel.replica import Replica, Setup
from kvstore_hvd.errors import MXNetTypeError
from kvstore_hvd.frontends import agreement, registry
from kvstore_hvd.mxcompat import modules
from kvstore_hvd.mxcompat.optimizers import batch_size_of
from kvstore_hvd.params.param import Identity, Param, ParamState
from kvstore_hvd.params.provenance import Gradient, history
from kvstore_hvd.plans.matching import Description
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.store import Horovod, internals

if TYPE_CHECKING:
    from mxnet.module import ExecutorGroup, Module

Grads = Sequence[Optional[NDArray]]  # one for each device; all are None if it is not trained
_REPLICA = "horovod_replica"


def replica_of(module: Module) -> ModuleReplica | None:
    # borrow_optimizer passes the updater on, and so the replica.
    return getattr(modules.updater(module), _REPLICA, None)


@contextlib.contextmanager
def whole_batch(module: Module, store: Horovod) -> Iterator[None]:
    """An optimizer that Module makes meanwhile scales for the batch of all ranks."""
    executors = modules.executors(module)
    batch_size = executors.batch_size
    executors.batch_size *= 1 if internals(store).options.average else store.num_workers
    try:
        yield
    finally:
        executors.batch_size = batch_size


def set_up(
    module: Module, store: Horovod, optimizer: Optimizer | str, init_alone: Callable[[], None]
) -> None:
    """Lets Module make its optimizer as if it had no store."""
    states_file = modules.take_states_file(module)
    names_its_keys = isinstance(optimizer, str) or not optimizer.idx2name
    with whole_batch(module, store):
        init_alone()
    replica = ModuleReplica(module, store, names_its_keys)
    if states_file is not None:
        replica.load_states(states_file)


class ModuleParam(Param):
    """An argument or an auxiliary state of a Module's executors."""

    def __init__(self, key: int, label: str, arrays: list[NDArray], grads: Grads) -> None:
        stypes = arrays[0].stype, "default" if grads[0] is None else grads[0].stype
        super().__init__(key, label, ParamState(), *(stype != "default" for stype in stypes))
        if "csr" in stypes:
            raise MXNetTypeError(
                f"'{label}' is CSR, which is not supported. Use row_sparse or dense."
            )
        self.lacks_rows = False  # its arrays are behind its table

    @property
    def state(self) -> ParamState:
        return self._state

    def bind(self, arrays: list[NDArray], given: Grads, adds: bool, identity: Identity) -> None:
        """Buckets and reshaped executors mostly share their memory, and a new `bind` does not."""
        state = self._state
        state.identity = identity
        grads = [grad for grad in given if grad is not None] or self.grads()
        sources = [
            [mxcompat.storage_id(array.handle) for array in some] for some in (arrays, grads)
        ]
        if sources != list(state.sources):
            state.sources = sources[0], sources[1]
            known = [history.find([grad]) or [Gradient(grad, adds, None)] for grad in grads]
            state.replace(list(arrays), [found[0] for found in known])


class ModuleReplica(Replica):
    """Stands in for a Module's update, and for its store's copy of the weights."""

    params: list[ModuleParam]

    def __init__(self, module: Module, store: Horovod, names_its_keys: bool) -> None:
        group, updater = internals(store).group, modules.updater(module)
        own = Compression.read(asked) if (asked := modules.compression(module)) else None
        setup = Setup(
            group,
            f"module {handshake.unique_number(group, 'module')}",
            internals(store).options,
            registry.wants_sharding(store, None),
            lambda: own or internals(store).keys.compression,
            store.type,
        )
        names, arrays, grads = zip(*_arrays(modules.executors(module)))
        described = [
            Description(name, index, found[0].shape, np.dtype(found[0].dtype).name)
            for index, (name, found) in enumerate(zip(names, arrays))
        ]
        first, order = agreement.agree(setup, updater.optimizer, described, listed=False)
        params = [
            ModuleParam(key, first[key].name, arrays[index], grads[index])
            for key, index in enumerate(order)
        ]
        self.by_name = {names[index]: param for index, param in zip(order, params)}
        self._bind(module)
        if names_its_keys:
            updater.optimizer.idx2name = {param.key: name for name, param in self.by_name.items()}
        super().__init__(setup, params, range(len(params))[::-1], updater)
        internals(store).keys.lent.update(self.by_name)
        internals(store).trained_by(self)

        setattr(updater, _REPLICA, self)
        # Module pulls row_sparse weights from the store only with update_on_kvstore. Otherwise that
        # stays off, since a subclass would take it to mean that a push updates the weights.
        modules.attach_store(module, store, any(param.sparse_weight for param in params))
        self.take_first_ranks()
        modules.mark_weights_changed(module)

    def before_forward(self, module: Module, is_train: bool) -> None:
        if is_train and (self.weights.edits or self.weights.unchecked):
            self._bind(module)
            self.weights.before_forward()
        for param in self.params:
            if param.lacks_rows:
                param.lacks_rows = False
                for array in param.arrays():
                    param.weight().copyto(array)

    def rows_pulled(self, names: Container[str]) -> None:
        """The script has chosen the rows that its next pass needs."""
        for name, param in self.by_name.items():
            param.lacks_rows &= name not in names

    def step(self, module: Module) -> None:
        offered = self._bind(module)
        for name, param in self.by_name.items():
            for gradient in param.state.gradients:
                gradient.fresh = name in offered
        modules.mark_weights_changed(module)
        with self._stepping():
            step.run(self, batch_size_of(self.optimizer), ignore_stale=True)

    def follow(self, outcome: handshake.Outcome) -> None:
        with self._stepping():
            if step.follow(self, outcome):
                step.update(self, ignore_stale=True)

    def set_batch_size(self, total: float, has_followers: bool) -> None:
        """A Module scales for a whole batch even if it gets a smaller one, so in this mean the
        ranks that have no data count too."""
        if has_followers:
            own = batch_size_of(self.optimizer)
            total = self.group.sum_numbers([own], f"{self.name}.scale").item()
        super().set_batch_size(total, has_followers)

    @contextlib.contextmanager
    def replacing_weights(self, module: Module, names: Container[str] | None) -> Iterator[None]:
        replaced = [param for name, param in self.by_name.items() if names is None or name in names]
        for param in replaced:
            drift.before_edit(param.state.identity)
        yield
        self._bind(module)
        for param in replaced:
            weights.note_edit(param.state)
            param.weight()

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        # The step replaces the scale by the ranks' mean, which must not compound.
        rescale = self.optimizer.rescale_grad
        yield
        self.optimizer.rescale_grad = rescale
        for param in self.params:
            param.lacks_rows = param.sparse_weight

    def _bind(self, module: Module) -> set[str]:
        """Returns the names for which this Module has gradients."""
        offered, executors = set(), modules.executors(module)
        identities = modules.shared_notes(executors, Identity)
        for name, arrays, grads in _arrays(executors):
            if name in self.by_name:
                adds = executors.grad_req.get(name) == "add"
                self.by_name[name].bind(arrays, grads, adds, identities[name])
            elif grads[0] is not None:
                raise ValueError(
                    f"'{name}' was not in the bucket that was current in init_optimizer. "
                    "Call init_optimizer while the default bucket is current."
                )
            if grads[0] is not None:
                offered.add(name)
        return offered


def _arrays(executors: ExecutorGroup) -> Iterator[tuple[str, list[NDArray], Grads]]:
    grads = executors.grad_arrays or [[None]] * len(executors.param_names)
    yield from zip(executors.param_names, executors.param_arrays, grads)
    for name, arrays in zip(executors.aux_names, executors.aux_arrays):
        yield name, arrays, [None]
