"""Work on many arrays in one call of packing.cc."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.native.library import handle, library


class Copy(NamedTuple):
    """Elements to copy between two arrays of one type. No source stands for zeros."""

    source: NDArray | None
    target: NDArray
    length: int
    source_offset: int = 0
    target_offset: int = 0


class _Copy(ctypes.Structure):
    """The struct of packing.cc."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("source", "target")),
        *((name, ctypes.c_int64) for name in ("source_offset", "target_offset", "bytes")),
    )


class Copies:
    """Copies that are made again and again. On a CPU they are one task, which unlike an operator
    can write part of an array that is in an MKLDNN layout, and leaves it in the plain one."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        self._copies = copies
        contexts = [a.context for copy in copies for a in copy[:2] if isinstance(a, NDArray)]
        self._on_host = all(devices.is_host(context) for context in contexts)
        self._device = contexts[0].device_id if contexts else 0
        self._table = (_Copy * len(copies))()
        for index, (source, target, length, *offsets) in enumerate(copies):
            width = np.dtype(target.dtype).itemsize
            sizes = (count * width for count in (*offsets, length))
            self._table[index] = _Copy(handle(source), target.handle, *sizes)

    def run(self, is_urgent: bool = False) -> None:
        """Urgent copies do not wait behind the operators that MXNet has begun."""
        if self._on_host and self._copies:
            table = self._table, len(self._copies)
            check_call(library().kvstore_hvd_copy(self._device, *table, is_urgent))
            return
        for source, target, length, start, place in self._copies:
            if length and source is None:
                target.reshape(-1)[place : place + length] = 0
            elif length and source is not None:
                part = source.reshape(-1)[start : start + length]
                part.copyto(target.reshape(-1)[place : place + length])


def copy_bytes(source: NDArray, target: NDArray, size: int, device: int) -> None:
    """One copy on a CPU, for less than the call of an operator costs."""
    table = _Copy(source.handle, target.handle, 0, 0, size)
    check_call(library().kvstore_hvd_copy(device, ctypes.byref(table), 1, False))


def copy_cold(source: NDArray, target: NDArray, size: int, device: int) -> None:
    """Like `copy_bytes`, for a large target that is no view and will not be read soon. It takes a
    third less time, and leaves the source in the cache."""
    arrays = source.handle, target.handle
    check_call(library().kvstore_hvd_cold_copy(device, *arrays, ctypes.c_int64(size)))


def trace_of(array: NDArray) -> NDArray:
    """A tiny array that is ready once `array` is, and fails if that has. Unlike `array` itself, it
    does not wait for later writes."""
    context = array.context
    if not devices.is_host(context):
        return array.reshape(-1)[:1].copy()
    trace = mx.nd.empty((1,), context)
    copy_bytes(array, trace, 0, context.device_id)
    return trace


def checksum_of(array: NDArray) -> NDArray:
    """One int64, which like any operator's result is not waited for."""
    total = mx.nd.zeros(1, mx.cpu(), "int64")
    add_checksum(array, total)
    return total


def count_writes(array: NDArray) -> int:
    """Changes with every write to a dense array, even of the same values. It waits for those."""
    if array.stype != "default" or not array.size:
        return 0
    array.wait_to_read()
    return library().kvstore_hvd_count_writes(array.handle)


def add_checksum(array: NDArray, total: NDArray) -> None:
    if all(array.shape):
        dense = array if array.stype == "default" else array.tostype("default")
        on_host = dense if devices.is_host(dense.context) else dense.copyto(mx.cpu())
        size = ctypes.c_int64(dense.size * np.dtype(dense.dtype).itemsize)
        check_call(library().kvstore_hvd_checksum(on_host.handle, size, total.handle))


class FreshFlags:
    """MXNet's marks, on many weights, that a backward pass has written their gradients."""

    def __init__(self, weights: Sequence[NDArray]) -> None:
        self._weights = weights
        self._handles = (ctypes.c_void_p * len(weights))(*map(handle, weights))

    def __len__(self) -> int:
        return len(self._weights)

    def count(self) -> int:
        return library().kvstore_hvd_count_fresh(self._handles, len(self._weights))

    def clear(self) -> None:
        library().kvstore_hvd_mark_stale(self._handles, len(self._weights))
