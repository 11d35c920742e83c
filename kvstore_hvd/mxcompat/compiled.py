"""The private side of a hybridized block's graph, and of how MXNet queues many operators at once.

MXNet joins up to 15 operators into one task of its engine, and with `static_alloc` a whole graph.
Such a task needs all its operators' weights at the same time.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Iterator

from mxnet.gluon import HybridBlock, Parameter

from kvstore_hvd.mxcompat.c_api import LIB

_BULK_SIZES = "forward_bulk_size", "backward_bulk_size"


class _Imperative(ctypes.Structure):
    """The class of imperative.h."""

    _fields_ = (
        ("numpy_modes", ctypes.c_bool * 2),
        ("counts", ctypes.c_uint64 * 2),
        ("backward_bulk_size", ctypes.c_int),
    )


_imperative = ctypes.CFUNCTYPE(ctypes.POINTER(_Imperative))(("_ZN5mxnet10Imperative3GetEv", LIB))


def graph_of(block: HybridBlock) -> object:
    """Another object whenever the block has been compiled anew."""
    return block._cached_op


def run_operators_singly(block: HybridBlock) -> None:
    flags = [(name, value) for name, value in block._flags if not name.startswith("static_")]
    flags += [(name, 0) for name in _BULK_SIZES if name not in dict(flags)]
    if flags != block._flags:
        block._flags = flags
        block._clear_cached_op()


@contextlib.contextmanager
def backward_operators_singly() -> Iterator[None]:
    fields = _imperative().contents
    before, fields.backward_bulk_size = fields.backward_bulk_size, 0
    try:
        yield
    finally:
        fields.backward_bulk_size = before or fields.backward_bulk_size


def parameters_by_use(block: HybridBlock) -> tuple[list[Parameter], list[Parameter]]:
    """Those of its graph: in the order of the first operator that reads each, and of the last."""
    parameters = [entry[-1] for entry in block._cached_op_args if not entry[0]]
    nodes = json.loads(block._cached_graph[1].tojson())["nodes"]
    last_use = {
        nodes[source[0]]["name"]: place
        for place, node in enumerate(nodes)
        for source in node["inputs"]
    }
    return parameters, sorted(parameters, key=lambda one: last_use.get(one.var().name, 0))


def auxiliary_states(block: HybridBlock) -> set[Parameter]:
    """Those parameters that the operators of a traced block or a SymbolBlock write to."""
    names = set(block._cached_graph[1].list_auxiliary_states())
    return {one for one in block.collect_params().values() if one.var().name in names}
