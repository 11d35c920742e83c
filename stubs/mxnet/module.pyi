# MXNet 1.9 only.
from typing import Any

from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater

class ExecutorGroup:  # DataParallelExecutorGroup
    batch_size: int
    symbol: Any
    contexts: list[Any]
    group2ctxs: list[Any]
    grad_req: dict[str, str]
    param_names: list[str]
    aux_names: list[str]
    param_arrays: list[list[NDArray]]
    grad_arrays: list[list[NDArray | None]] | None
    aux_arrays: list[list[NDArray]]
    shared_data_arrays: list[Any]

class Module:
    binded: bool
    for_training: bool
    optimizer_initialized: bool
    _exec_group: ExecutorGroup
    _updater: Updater
    _kvstore: Any
    _update_on_kvstore: bool | None
    _compression_params: dict[str, Any] | None
    _preload_opt_states: str | None
    _params_dirty: bool
    params_initialized: bool
    def get_params(self) -> tuple[dict[str, NDArray], dict[str, NDArray]]: ...
    def set_params(self, arg_params: Any, aux_params: Any) -> None: ...

def __getattr__(name: str) -> Any: ...
