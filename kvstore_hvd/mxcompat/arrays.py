"""NDArrays: their two classes, their memory and their files."""

from __future__ import annotations

import ctypes

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import RowSparseNDArray

from kvstore_hvd.mxcompat.c_api import LIB, check_call

# Every view of an array comes from one of these, if a class has it.
VIEW_METHODS = (
    *("__getitem__", "_at", "_slice", "reshape", "reshape_view"),
    *("detach", "as_nd_ndarray", "as_np_ndarray"),
)


def legacy(array: NDArray) -> NDArray:
    """The same memory as an `mx.nd` array, the only class used inside the plugin."""
    return array.as_nd_ndarray()


def with_rows(array: NDArray) -> RowSparseNDArray:
    """In NumPy mode, a row_sparse gradient comes in a class that has no way to its indices."""
    own = ctypes.c_void_p()
    check_call(LIB.MXShallowCopyNDArray(array.handle, ctypes.byref(own)))
    return RowSparseNDArray(own)


def detached(handle: int) -> NDArray:
    """An array on the memory of a handle that something else owns."""
    own = ctypes.c_void_p()
    check_call(LIB.MXNDArrayDetach(ctypes.c_void_p(handle), ctypes.byref(own)))
    return NDArray(own)


def unallocated(shape: tuple[int, ...], model: NDArray) -> NDArray:
    """An array of the type and context of `model`, whose memory is left for its first use."""
    return NDArray(mx.nd.ndarray._new_alloc_handle(shape, model.context, True, model.dtype))


def like(array: NDArray, model: NDArray) -> NDArray:
    """The same memory in the class of `model`."""
    return array.as_np_ndarray() if isinstance(model, mx.np.ndarray) else array.as_nd_ndarray()


def in_gluon_class(array: NDArray) -> NDArray:
    return array.as_np_ndarray() if mx.util.is_np_array() else array.as_nd_ndarray()


def load_arrays(path: str) -> dict[str, NDArray]:
    return (mx.npx.load if mx.util.is_np_array() else mx.nd.load)(path)


def storage_id(handle: ctypes.c_void_p) -> int:
    """The same for all arrays that share memory: an NDArray's first member points to its chunk."""
    return ctypes.c_void_p.from_address(handle.value or 0).value or 0


def shares_memory(one: NDArray, other: NDArray) -> bool:
    return storage_id(one.handle) == storage_id(other.handle)


def view(array: NDArray, start: int, stop: int) -> NDArray:
    """`array[start:stop]`, without the cost of indexing."""
    return array._slice(start, stop)
