"""Writes the file of `Block.save_parameters` piece by piece. MXNet's own writer needs all arrays
at once, and does not notice if its last write fails."""

from __future__ import annotations

import itertools
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_NP_TO_MX

from kvstore_hvd.mxcompat.version import MXNET_2

LIST_MAGIC, ARRAY_MAGIC, NUMPY_SHAPE_MAGIC = 0x112, 0xF993FAC9, 0xF993FACA
_DENSE, _CPU = 0, (1, 0)


class TensorChunk(NamedTuple):
    """The next elements of a tensor. Each tensor has at least one piece."""

    name: str
    whole_shape: tuple[int, ...]
    values: np.ndarray


def write_params(file: BinaryIO, names: Sequence[str], pieces: Iterable[TensorChunk]) -> None:
    """The pieces come in the order of `names`."""
    tensors = (run for _, run in itertools.groupby(pieces, attrgetter("name")))
    if MXNET_2 and mx.util.is_np_array():
        _write_npz(file, tensors)
    else:
        _write_list(file, names, tensors)


def _write_npz(file: BinaryIO, tensors: Iterable[Iterator[TensorChunk]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for pieces in tensors:
            name, shape, values = next(pieces)
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.write(values.tobytes())
                member.writelines(piece.values.tobytes() for piece in pieces)


def _write_list(
    file: BinaryIO, names: Sequence[str], tensors: Iterable[Iterator[TensorChunk]]
) -> None:
    magic = NUMPY_SHAPE_MAGIC if mx.util.is_np_shape() else ARRAY_MAGIC
    file.write(struct.pack("<3Q", LIST_MAGIC, 0, len(names)))
    for pieces in tensors:
        _, shape, values = next(pieces)
        dtype = _DTYPE_NP_TO_MX[values.dtype if values.dtype.names else values.dtype.type]
        layout = f"<I2i{len(shape)}q3i"
        file.write(struct.pack(layout, magic, _DENSE, len(shape), *shape, *_CPU, dtype))
        file.write(values.tobytes())
        file.writelines(piece.values.tobytes() for piece in pieces)
    file.write(struct.pack("<Q", len(names)))
    file.writelines(struct.pack("<Q", len(name)) + name for name in map(str.encode, names))
