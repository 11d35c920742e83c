"""MXNet's tape, and its marks on the arrays that a backward pass has reached."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.mxcompat.version import MXNET_2

if MXNET_2:
    _deferred_compute = importlib.import_module("mxnet._deferred_compute")

# Every backward pass goes through this function, which a hook of ours replaces in the library.
BACKWARD = LIB.MXAutogradBackwardEx
# What `record`, `pause`, `train_mode` and `predict_mode` return.
SCOPE = mx.autograd._RecordingStateScope


def ends_training(scope: Any) -> bool:
    """Whether leaving this scope ends a forward pass in training mode."""
    return bool(scope._enter_train_mode and (scope._enter_is_record or not scope._prev_train_mode))


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Keeps our operations out of the user's autograd tape and, in 2.0, out of a traced graph."""
    with mx.autograd.pause():
        if MXNET_2:
            with _deferred_compute.context(False):
                yield
        else:
            yield


def is_traced(x: object) -> bool:
    """Whether an operator on `x` would go into a graph, and not run."""
    return isinstance(x, mx.symbol.Symbol) or (MXNET_2 and _deferred_compute.is_deferred_compute())


def graph_variables(handle: ctypes.c_void_p) -> list[str]:
    """The names of the variables that a backward pass from this array would reach."""
    graph = ctypes.c_void_p()
    check_call(LIB.MXAutogradGetSymbol(handle, ctypes.byref(graph)))
    return mx.symbol.Symbol(graph).list_inputs()


def has_fresh_grad(weight: NDArray) -> bool:
    """Whether a backward pass has written its gradient since the last update."""
    return bool(weight._fresh_grad)


def set_fresh_grad(weight: NDArray, fresh: bool) -> None:
    weight._fresh_grad = fresh


def needs_gradient(array: NDArray) -> bool:
    """Whether a backward pass from here would reach a variable that has a gradient."""
    if not (mx.autograd.is_recording() and np.dtype(array.dtype).kind == "f"):
        return False
    try:
        names = graph_variables(array.handle)
    except mx.MXNetError:  # it is not on the tape
        return False
    # MXNet names the tape's variables var0, var1, ..., and its constants null0, null1, ...
    return any(name.startswith("var") for name in names)
