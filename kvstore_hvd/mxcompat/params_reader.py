"""Reads the file of `Block.save_parameters` one tensor at a time.

MXNet 1.9's is a list of arrays and then a list of their names. 2.0's is NumPy's .npz.
"""

from __future__ import annotations

import math
import os
import struct
import zipfile
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.files import local_path
from kvstore_hvd.mxcompat.arrays import in_gluon_class
from kvstore_hvd.mxcompat.params_writer import ARRAY_MAGIC, LIST_MAGIC, NUMPY_SHAPE_MAGIC

_DENSE_MAGICS = {(ARRAY_MAGIC, 0), (NUMPY_SHAPE_MAGIC, 0)}  # with the storage type
_DTYPES = dict(enumerate(("float32", "float64", "float16", "uint8", "int32", "int8", "int64")))


class Stored(NamedTuple):
    """A tensor in a file."""

    values: Callable[[], np.ndarray]

    def read(self) -> NDArray:
        values = self.values()
        with mx.np_shape(mx.is_np_shape() or not (values.ndim and values.size)):
            return in_gluon_class(mx.nd.array(values, mx.cpu(), values.dtype))


def index(path: str) -> dict[str, Stored] | None:
    """None for a file that only MXNet can read or judge, such as one with a sparse array."""
    path = str(local_path(path))
    try:
        if zipfile.is_zipfile(path):
            archive = np.load(path)
            dense = all("/" not in name for name in archive.files)
            return {n: Stored(lambda n=n: archive[n]) for n in archive.files} if dense else None  # type: ignore[misc]
        with open(path, "rb") as file:
            return _index_list(file, path)
    except (OSError, KeyError, ValueError, struct.error):
        return None


def _index_list(file: BinaryIO, path: str) -> dict[str, Stored] | None:
    def numbers(form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", file.read(struct.calcsize(f"<{form}")))

    def stored(dtype: str, shape: tuple[int, ...], offset: int) -> Stored:
        return Stored(lambda: np.fromfile(path, dtype, math.prod(shape), "", offset).reshape(shape))

    magic, _, count = numbers("3Q")
    tensors = []
    for _ in range(count if magic == LIST_MAGIC else 0):
        if numbers("Ii") not in _DENSE_MAGICS:
            return None
        shape = numbers(f"{numbers('i')[0]}q")
        dtype = _DTYPES[numbers("3i")[2]]
        tensors.append(stored(dtype, shape, file.tell()))
        file.seek(math.prod(shape) * np.dtype(dtype).itemsize, os.SEEK_CUR)
    if not tensors or numbers("Q") != (count,):
        return None
    return {bytes(numbers(f"{numbers('Q')[0]}B")).decode(): tensor for tensor in tensors}
