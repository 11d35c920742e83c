"""Every difference between MXNet 1.9 and 2.0 that the plugin has to know."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

MXNET_2 = mx.__version__.startswith("2.")

if MXNET_2:
    _deferred_compute = importlib.import_module("mxnet._deferred_compute")

# 2.0 has no Module API.
Module = None if MXNET_2 else mx.module.Module


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Keeps our operations out of the user's autograd tape and, in 2.0, out of a traced graph."""
    with mx.autograd.pause():
        if MXNET_2:
            with _deferred_compute.context(False):
                yield
        else:
            yield


def legacy(array: NDArray) -> NDArray:
    """The same memory as an `mx.nd` array, the only class used inside the plugin."""
    return array.as_nd_ndarray()


def like(array: NDArray, model: NDArray) -> NDArray:
    """The same memory in the class of `model`."""
    return array.as_np_ndarray() if isinstance(model, mx.np.ndarray) else array.as_nd_ndarray()


def in_gluon_class(array: NDArray) -> NDArray:
    return array.as_np_ndarray() if mx.util.is_np_array() else array.as_nd_ndarray()


def select_device(optimizer: Any, device_id: int) -> None:
    """Optimizers count their updates for each device."""
    if MXNET_2:
        optimizer._set_current_device(device_id)
    else:
        optimizer._set_current_context(device_id)


def trainer_of(parameter: Any) -> Any:
    """The latest Trainer that was given this parameter."""
    return parameter._trainer() if MXNET_2 and parameter._trainer else parameter._trainer


def index_parameters(trainer: Any) -> None:
    trainer._param2idx = {
        parameter._uuid if MXNET_2 else parameter.name: index
        for index, parameter in enumerate(trainer._params)
    }


def contexts_of(parameter: Any) -> list[Any]:
    return parameter.list_device() if MXNET_2 else parameter.list_ctx()


def add_parameter(block: Any, name: str, parameter_class: type, **options: Any) -> Any:
    """Makes a parameter that belongs to `block`. In 1.9 its name carries the block's prefix."""
    if MXNET_2:
        parameter = parameter_class(name, **options)
    else:
        parameter = parameter_class(block.prefix + name, **options)
        block.params._params[parameter.name] = parameter
    setattr(block, name, parameter)
    return parameter
