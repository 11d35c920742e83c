"""NDArrays in memory that the other ranks of a host can map; see arena.cc."""

from __future__ import annotations

import ctypes
import math
import os
from typing import NamedTuple, cast

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.native.library import library

ALIGNMENT = 256
_DLPACK_CODES = {"u": 1, "f": 2}


class Address(NamedTuple):
    """Where another process finds an array."""

    process: int
    file: int
    inode: int
    offset: int
    joint: int  # the offset of the joint block that it lies in, or -1


class Form(NamedTuple):
    """What an array on a CPU is, apart from its values. None of its lengths may be zero."""

    shape: tuple[int, ...]
    dtype: np.dtype
    device: int = 0

    @classmethod
    def of(cls, array: NDArray) -> Form:
        return cls(array.shape, np.dtype(array.dtype), array.context.device_id)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def allocate(form: Form) -> NDArray:
    """Zeros. Others may use them only while this process keeps the array. Raises OSError."""
    return _make("kvstore_hvd_allocate", form, 0)


def allocate_joint(size: int) -> tuple[NDArray, Address]:
    """So many bytes of zeros, which last while any process has an array attached to them. The
    address is valid while this process has one, such as the one returned. Raises OSError."""
    size += ALIGNMENT  # the block begins with the count of its arrays
    pages = Form((-(-size // 4096), 512), np.dtype("float64"))  # MXNet counts elements in 32 bits
    block = _make("kvstore_hvd_allocate", pages, 1)
    start = cast(Address, locate(block))
    return block, start._replace(offset=start.offset + ALIGNMENT, joint=start.offset)


def locate(array: NDArray) -> Address | None:
    """None for an array that was born elsewhere."""
    found, size = (ctypes.c_int64 * 5)(), ctypes.c_int64(Form.of(array).bytes)
    return Address(*found) if library().kvstore_hvd_locate(array.handle, size, found) else None


def attach(address: Address, form: Form) -> NDArray:
    """Raises OSError."""
    return _make("kvstore_hvd_attach", form, (ctypes.c_int64 * 5)(*address))


def _make(function: str, form: Form, argument: object) -> NDArray:
    shape = (ctypes.c_int64 * len(form.shape))(*form.shape)
    kind = _DLPACK_CODES[form.dtype.kind], 8 * form.dtype.itemsize
    fields = (ctypes.c_int64 * 6)(
        form.bytes, form.device, *kind, len(shape), ctypes.addressof(shape)
    )
    handle = ctypes.c_void_p()
    if error := getattr(library(), function)(fields, argument, ctypes.byref(handle)):
        raise OSError(error, os.strerror(error))
    return NDArray(handle)
