"""The private side of a Module, which only MXNet 1.9 has."""

from __future__ import annotations

from collections import defaultdict
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, cast

if TYPE_CHECKING:
    from mxnet.module import ExecutorGroup, Module
    from mxnet.ndarray import NDArray
    from mxnet.optimizer import Updater

executors: Callable[[Module], ExecutorGroup] = attrgetter("_exec_group")
updater: Callable[[Module], Updater] = attrgetter("_updater")
compression: Callable[[Module], dict[str, object] | None] = attrgetter("_compression_params")
store: Callable[[Module], object] = attrgetter("_kvstore")


def attach_store(module: Module, kvstore: object, update_on_kvstore: bool) -> None:
    module._kvstore, module._update_on_kvstore = kvstore, update_on_kvstore


def shared_notes(group: ExecutorGroup, new: Callable[[], Any]) -> defaultdict[str, Any]:
    """One for all Modules that share their weights. They have in common a list with a dictionary
    for each device, and MXNet reads nothing behind those."""
    shared = group.shared_data_arrays
    if not isinstance(shared[-1], defaultdict):
        shared.append(defaultdict(new))
    return shared[-1]


def updates_on_kvstore(module: Module) -> bool:
    return bool(module._update_on_kvstore)


def take_states_file(module: Module) -> str | None:
    """The file that `Module.load` has left for `init_optimizer` to read."""
    path, module._preload_opt_states = module._preload_opt_states, None
    return path


def mark_weights_changed(module: Module) -> None:
    """Makes `get_params` fetch them from the executors."""
    module._params_dirty = True


def current(module: Module) -> Module:
    """Of a BucketingModule, the bucket in use."""
    return getattr(module, "_curr_module", module)


def parts(module: object) -> list[Module]:
    """The plain Modules that have a BucketingModule's or a SequentialModule's optimizers."""
    if hasattr(module, "_modules"):
        return [part for inner in module._modules for part in parts(inner)]
    plain = current(cast("Module", module))
    return [plain] if hasattr(plain, "_exec_group") else []


def plain_updater(module: Module) -> Updater | None:
    """Under one of MXNet's own stores. There is none if the optimizer is on parameter servers."""
    return getattr(module._kvstore if module._update_on_kvstore else module, "_updater", None)


def refresh_native_store(module: Module, weights: dict[str, NDArray]) -> None:
    """With update_on_kvstore, MXNet's store has weights of its own, which `set_params` leaves."""
    kvstore, optimizing = module._kvstore, module._kvstore._updater
    kvstore._set_updater(lambda _, pushed, stored: pushed.copyto(stored))
    for name, weight in weights.items():
        kvstore.push(name, weight)
    kvstore._set_updater(optimizing)
