"""Every change that the plugin makes to the Module family of MXNet 1.9."""

from __future__ import annotations

import copy
import importlib
import inspect
import os
from typing import TYPE_CHECKING, Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.files import StrPath
from kvstore_hvd.frontends import module, registry, shared_gradients
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import methods, modules
from kvstore_hvd.params.provenance import history
from kvstore_hvd.store import derive, internals

if TYPE_CHECKING:
    from mxnet.module import ExecutorGroup, Module


def install() -> None:
    _hook_set_up()
    _hook_step()
    _hook_svrg()


def _arguments(method: Method, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    call = inspect.signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def _hook_set_up() -> None:
    groups = importlib.import_module("mxnet.module.executor_group")

    @wrap(groups.DataParallelExecutorGroup, methods.BIND_EXECUTOR)
    def bind_executor(
        original: Method,
        executors: ExecutorGroup,
        device: int,
        data_shapes: object,
        label_shapes: object,
        lender: ExecutorGroup | None,
    ) -> mx.executor.Executor:
        """Puts a Module's new gradients in shared memory."""
        executor = original(executors, device, data_shapes, label_shapes, lender)
        if device == 0 and lender is None:
            return shared_gradients.bind_again(executors, executor)
        return executor

    @wrap(mxcompat.Module, "init_optimizer")
    def init_optimizer(original: Method, *args: Any, **kwargs: Any) -> None:
        """Gives a Module on our store its replica."""
        call = _arguments(original, *args, **kwargs)
        given = call.arguments
        self, store = given["self"], registry.resolve(given["kvstore"])
        if not (self.binded and (given["force_init"] or not self.optimizer_initialized)):
            return original(*args, **kwargs)
        if store is None:
            registry.warn_if_alone(self, "Module", given["kvstore"])
            return original(*args, **kwargs)
        given["kvstore"] = None
        module.set_up(self, store, given["optimizer"], lambda: original(*call.args, **call.kwargs))

    @wrap(mxcompat.Module, "init_params", "set_params")
    def note_edit(original: Method, self: Module, *args: Any, **kwargs: Any) -> None:
        """Notes that the script has set weights, on which the ranks must agree again."""
        replica = module.replica_of(self)
        given = _arguments(original, self, *args, **kwargs).arguments
        if not (replica and given["force_init"]):
            return original(self, *args, **kwargs)
        names = {**(given["arg_params"] or {}), **(given["aux_params"] or {})}
        with replica.replacing_weights(self, None if given.get("initializer") else names):
            original(self, *args, **kwargs)

    @wrap(mxcompat.Module, "save_optimizer_states")
    def save_states(original: Method, self: Module, fname: StrPath) -> None:
        """Saves all ranks' parts of the optimizer's state."""
        if not (replica := module.replica_of(self)):
            return original(self, fname)
        replica.save_states(os.fspath(fname), with_optimizer=False)

    @wrap(mxcompat.Module, "load_optimizer_states")
    def load_states(original: Method, self: Module, fname: StrPath) -> None:
        """Gives each rank its part of the optimizer's state."""
        if not (replica := module.replica_of(self)):
            return original(self, fname)
        replica.load_states(os.fspath(fname))


def watch_feedforward() -> None:
    @wrap(mx.model, methods.CREATE_KVSTORE)
    def create_for_feedforward(original: Method, kvstore: object, *args: object) -> object:
        """FeedForward would drop our store's name on one device, and scales by the number of
        ranks only for a type that says `dist`."""
        if registry.is_our_name(kvstore):
            kvstore = registry.named("dist_sync")
        elif (store := registry.resolve(kvstore)) and not internals(store).options.average:
            kvstore = derive(store, type_name="dist_sync")
        return original(kvstore, *args)


def _hook_step() -> None:
    @wrap(mxcompat.Module, "prepare")
    def prepare(
        original: Method, self: Module, data_batch: object, sparse_row_id_fn: Method | None = None
    ) -> None:
        """Notes which rows of a sparse weight the script has pulled."""
        replica = module.replica_of(self)
        if not (replica and sparse_row_id_fn and modules.updates_on_kvstore(self)):
            return original(self, data_batch, sparse_row_id_fn)
        row_ids = sparse_row_id_fn(data_batch)
        original(self, data_batch, lambda _: row_ids)
        replica.rows_pulled(row_ids)

    @wrap(mxcompat.Module, "forward")
    def forward(
        original: Method, self: Module, data_batch: Any, is_train: bool | None = None
    ) -> None:
        """Brings a Module's weights up to date before a pass."""
        if replica := module.replica_of(self):
            replica.before_forward(self, self.for_training if is_train is None else is_train)
            data_batch = _fit_for_reshape(self, data_batch)
        original(self, data_batch, is_train)

    @wrap(mx.executor.Executor, "backward")
    def backward(
        original: Method, executor: mx.executor.Executor, *args: Any, **kwargs: Any
    ) -> None:
        """Counts each backward pass of an executor exactly once."""
        if history.gradients:
            with mxcompat.untracked():
                written = history.find(executor.grad_arrays or ())
                history.before_writing(written)
            history.passes_since_sum += bool(written)
        original(executor, *args, **kwargs)

    @wrap(mxcompat.Module, "update")
    def update(original: Method, self: Module) -> None:
        """Sums the gradients, and updates the weights."""
        replica = module.replica_of(self)
        (replica.step if replica else original)(self)


def _fit_for_reshape(part: Any, batch: Any) -> Any:
    """Shares change a batch's size. A part of a SequentialModule would then fail on labels that it
    has no use for, and on the names of the part before."""
    if not isinstance(batch, mx.io.DataBatch):
        return batch
    batch = copy.copy(batch)
    if not part.label_names:
        batch.label = batch.provide_label = None
    if any(one[0] not in part.data_names for one in getattr(batch, "provide_data", ()) or ()):
        batch.provide_data = None
    return batch


def _hook_svrg() -> None:
    svrg = importlib.import_module("mxnet.contrib.svrg_optimization.svrg_module").SVRGModule

    @wrap(svrg, methods.SVRG_CREATE_OPTIMIZER)
    def create_optimizer(original: Method, *args: Any, **kwargs: Any) -> Any:
        """Scales SVRG's optimizer for the batch of all ranks."""
        call = _arguments(original, *args, **kwargs)
        store = registry.resolve(call.arguments["kvstore"])
        if store is None:
            return original(*args, **kwargs)
        call.arguments["kvstore"] = None
        with module.whole_batch(call.arguments["self"], store):
            return original(*call.args, **call.kwargs)

    @wrap(svrg, "update")
    def update(original: Method, self: Module) -> None:
        """Refuses a step in which a rank's share of the full gradient would be missing."""
        replica = module.replica_of(self)
        if replica and replica.gradients.follows_short_batch():
            raise ValueError(
                "An SVRGModule needs a sample of each batch on every rank, and this batch has "
                'fewer samples than ranks. Leave it out, as by last_batch_handle="discard".'
            )
        original(self)

    @wrap(svrg, methods.SVRG_ALLOCATE_GRADIENTS)
    def share_full_gradient(original: Method, self: Module, key: str, value: list[NDArray]) -> None:
        """Gives each rank its share of SVRG's full gradient, since the step sums them."""
        store = registry.resolve(modules.store(self))
        ranks = store.num_workers if store and not internals(store).options.average else 1
        original(self, key, [array / ranks for array in value])
