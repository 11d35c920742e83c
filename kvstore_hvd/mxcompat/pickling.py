"""Pickles that may hold sparse arrays, which MXNet cannot save under NumPy shape semantics.

`pickle.loads` reads them under either semantics, and needs only MXNet for it.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray, sparse

from kvstore_hvd import devices, portable


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def dumps_for_a_file(value: object) -> bytes:
    """Another version of NumPy can read it too."""
    file = io.BytesIO()
    _FilePickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Writes a sparse array as the call that builds it from its parts. Every array arrives on the
    host: MXNet would put it on the GPU of the sender's number."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, sparse.BaseSparseNDArray):
            if isinstance(value, NDArray) and devices.is_gpu(value.context):
                return value.copyto(mx.cpu()).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return NotImplemented
        form = value.shape, mx.cpu(), value.dtype
        indices = value.indices
        if not indices.size:
            return sparse.zeros, (value.stype, *form)
        parts = value.data.asnumpy(), indices.asnumpy()
        if value.stype == "csr":
            return sparse.csr_matrix, ((*parts, value.indptr.asnumpy()), *form)
        return sparse.row_sparse_array, (parts, *form)


class _FilePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        return portable.call(value) or super().reducer_override(value)
