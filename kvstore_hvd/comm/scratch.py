"""Host memory that MXNet and NumPy both see, for exchanges that are waited for.

It is kept between uses, since faulting in fresh pages costs more than filling them.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray


class HostArray(NamedTuple):
    array: NDArray
    memory: np.ndarray  # MXNet does not order its uses, so wait for `array` first

    @classmethod
    def flat(cls, length: int, dtype: Any) -> HostArray:
        array = mx.nd.zeros(length, mx.cpu(), dtype)
        array.wait_to_read()
        pointer = ctypes.POINTER(ctypes.c_uint8)()
        check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
        size = length * np.dtype(dtype).itemsize
        return cls(array, np.ctypeslib.as_array(pointer, (size,)).view(dtype))


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[tuple[str, np.dtype], HostArray] = {}

    def array(self, role: str, shape: tuple[int, ...], dtype: Any) -> HostArray:
        """Valid until the next call for the same role."""
        key, length = (role, np.dtype(dtype)), math.prod(shape)
        if key not in self._buffers or self._buffers[key].memory.size < length:
            self._buffers[key] = HostArray.flat(length + length // 4, dtype)
        array, memory = self._buffers[key]
        return HostArray(array._slice(0, length).reshape(shape), memory[:length].reshape(shape))

    def holding(self, role: str, values: np.ndarray) -> HostArray:
        host = self.array(role, values.shape, values.dtype)
        host.memory[:] = values
        return host
