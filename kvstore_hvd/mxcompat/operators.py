"""The ways by which MXNet's operators are called."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

import mxnet as mx
from mxnet.base import OpHandle, c_str
from mxnet.ndarray.register import _make_ndarray_function

from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.mxcompat.version import MXNET_2

# Every operator of mx.nd is called through this function of this module.
INVOKE = mx.nd.register, "_imperative_invoke"
# In 2.0, most of mx.np and mx.npx are objects of this class instead.
PACKED_FUNCTION = (
    importlib.import_module("mxnet._ffi._ctypes.function").FunctionBase if MXNET_2 else None
)


@functools.cache
def uncast(name: str) -> Any:
    """An operator as it is before `amp.init()`, which makes those in `mx.nd` cast their arguments,
    `out` among them."""
    handle = OpHandle()
    check_call(LIB.NNGetOpHandle(c_str(name), ctypes.byref(handle)))
    return _make_ndarray_function(handle, name, name)
