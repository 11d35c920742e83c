"""Sizes, copies and empty shapes of the arrays that collectives are given."""

from __future__ import annotations

import contextlib
import functools

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray


def dtype_name(array: NDArray) -> str:
    return _name(array.dtype)


@functools.cache
def _name(dtype: type) -> str:
    """NumPy builds it anew each time, which takes longer than a small message."""
    return np.dtype(dtype).name


def byte_size(array: NDArray) -> int:
    return array.size * np.dtype(array.dtype).itemsize


def flat_copy(array: NDArray, length: int | None = None) -> NDArray:
    """The values in a new flat buffer in the default layout, followed by zeros up to `length`."""
    if length is None or length == array.size:
        flat = mx.nd.empty(array.size, array.context, array.dtype)
    else:
        flat = mx.nd.zeros(length, array.context, array.dtype)
    if array.size:
        array.copyto(flat[: array.size].reshape(array.shape))
    return flat


def empty_shapes() -> contextlib.AbstractContextManager[object]:
    """Lets 0 in a shape mean "none", not "unknown". Entering MXNet's scope for no reason would
    turn a setting for the whole process into one for this thread."""
    return contextlib.nullcontext() if mx.is_np_shape() else mx.np_shape(True)


def empty_like(model: NDArray, shape: tuple[int, ...]) -> NDArray:
    with empty_shapes():
        return mx.nd.empty(shape, model.context, model.dtype)
