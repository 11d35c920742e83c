"""Host memory that MXNet and NumPy both see, for exchanges that are waited for.

It is kept between uses, since faulting in fresh pages costs more than filling them.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Iterator
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from numpy.typing import DTypeLike

from kvstore_hvd.arrays import empty_like
from kvstore_hvd.mxcompat.arrays import view
from kvstore_hvd.mxcompat.c_api import LIB, check_call

_AnyBytes = ctypes.c_char * (1 << 48)


class HostArray(NamedTuple):
    """The same memory as an array of each library."""

    array: NDArray
    memory: np.ndarray  # MXNet does not order its uses, so wait for `array` first

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], dtype: DTypeLike, context: mx.Context | None = None
    ) -> HostArray:
        """Not of size 0. No operator has touched it, so NumPy may fill it at once."""
        array, pointer = mx.nd.empty(shape, context or mx.cpu(), dtype), ctypes.c_void_p()
        check_call(LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # One type serves all sizes, where ctypes would make a type for each.
        memory = memoryview(_AnyBytes.from_address(pointer.value or 0))[:size]
        return cls(array, np.ndarray(shape, dtype, memory))


def from_host(values: np.ndarray, context: mx.Context) -> NDArray:
    """As `mx.nd.array`, but on a CPU without a turn in MXNet's queue. It may be empty."""
    array, memory = HostArray.empty(values.shape if values.size else (1,), values.dtype)
    if not values.size:
        return empty_like(array, values.shape)
    memory[...] = values
    return array.as_in_context(context)


class Scratch:
    """A buffer for each role and dtype, which grows as need be."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, np.dtype], HostArray] = {}

    @contextlib.contextmanager
    def borrow(self, role: str, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[HostArray]:
        """Until the block ends, a nested call or another thread gets a buffer of its own."""
        key, length = (role, np.dtype(dtype)), math.prod(shape)
        host = self._buffers.pop(key, None)
        if host is None or host.memory.size < length:
            host = HostArray.empty((length + length // 4,), dtype)
        array, memory = view(host.array, 0, length), host.memory[:length]
        yield HostArray(array.reshape(shape), memory.reshape(shape))
        self._buffers[key] = host

    def array(self, role: str, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        """Valid until the next call for the same role."""
        with self.borrow(role, shape, dtype) as host:
            return host

    def holding(self, role: str, values: np.ndarray) -> HostArray:
        host = self.array(role, values.shape, values.dtype)
        host.memory[:] = values
        return host
