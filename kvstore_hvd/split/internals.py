"""The private names of MXNet that only `--split` needs."""
# ruff: noqa: SLF001

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any

import mxnet as mx
from mxnet.base import SymbolHandle, c_str

from kvstore_hvd.mxcompat.c_api import LIB, check_call

BUILD_GRAPH = "_build_cache"


@functools.cache
def operator_name(handle: int) -> str:
    name, text, count = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_uint()
    lists = (ctypes.byref(ctypes.POINTER(ctypes.c_char_p)()) for _ in range(3))
    outputs = ctypes.byref(name), ctypes.byref(text), ctypes.byref(count), *lists
    rest = (ctypes.byref(ctypes.c_char_p()) for _ in range(2))
    check_call(LIB.MXSymbolGetAtomicSymbolInfo(ctypes.c_void_p(handle), *outputs, *rest))
    return (name.value or b"").decode()


def symbol_from(graph: dict[str, Any], kind: type = mx.sym.Symbol) -> Any:
    """`kind` says whether its outputs are arrays of mx.nd or of mx.np."""
    handle = SymbolHandle()
    check_call(LIB.MXSymbolCreateFromJSON(c_str(json.dumps(graph)), ctypes.byref(handle)))
    return kind(handle)


def tape_behind(array: Any) -> str:
    """The operators that led to this array, as JSON. Empty if it is not on the tape."""
    handle = SymbolHandle()
    if LIB.MXAutogradGetSymbol(array.handle, ctypes.byref(handle)):
        return ""
    return mx.sym.Symbol(handle).tojson()


def graph_takes_data(block: Any) -> list[bool]:
    """For each input of the block's graph, whether it is an argument and not a parameter."""
    return [entry[0] for entry in block._cached_op_args]


def is_plain(executor: Any) -> bool:
    """Whether it has one device, and no monitor that would miss a graph of ours."""
    return not (executor._group2ctx or executor._monitor_callback)
