"""Loads the compiled code, and hands it the functions of MXNet's that it calls."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Iterable

from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat import c_api

# In the order of struct Mxnet in engine.h.
_ENGINE = (
    *("MXEnginePushSyncND", "MXShallowCopyNDArray", "MXNDArrayFree", "MXNDArrayGetData"),
    *("MXNDArrayGetGradState", "MXNDArraySetGradState", c_api.FROM_DLPACK),
    *("_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv", c_api.CREATE, "MXEnginePushAsyncND"),
)


@functools.cache
def library() -> ctypes.CDLL:
    built = importlib.util.find_spec("kvstore_hvd.native._native")
    if built is None:
        raise ImportError("kvstore_hvd's native code is not built. Install it with `pip install .`")
    loaded = ctypes.CDLL(built.origin)
    loaded.kvstore_hvd_connect(function_table(_ENGINE))
    return loaded


def function_table(names: Iterable[str]) -> ctypes.Array[ctypes.c_void_p]:
    """Null for a function that this build of MXNet lacks."""
    found = [ctypes.cast(getattr(c_api.LIB, name, 0), ctypes.c_void_p) for name in names]
    return (ctypes.c_void_p * len(found))(*found)


def handle(array: NDArray | None) -> ctypes.c_void_p | None:
    return None if array is None else array.handle
