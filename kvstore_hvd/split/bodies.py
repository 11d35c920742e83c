"""Splits a graph that ends in a loss.

A loss may add up over the batch, or divide by its size, so a Module's graph can seldom be split as
a whole. It is cut behind the last use of a weight. The body is split like a block, and the tail
runs whole on every rank, as a script's own loss does.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.split import lockstep
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.calls import Splitter, Whole
from kvstore_hvd.split.graphs import Graph


class CutGraph:
    """A graph, of whose inputs `data` names those that are no weights."""

    def __init__(self, name: str, graph: Graph, data: Collection[str], splitter: Splitter) -> None:
        self._name, self._data, self._splitter = name, data, splitter
        self._inputs = graph.symbol.list_inputs()
        # Inputs are found by their names, which MXNet does not keep apart.
        has_names = len(set(self._inputs)) == len(self._inputs)
        # MXNet 2.0 makes these nodes around a dynamic shape, and cannot read them back from JSON.
        is_readable = not any("CachedOp" in operator for operator in graph.operators)
        parts = graph.cut(data) if has_names and is_readable else None
        self._is_cut = parts is not None
        if parts:
            body, tail, self._between = parts
            self._body, self._body_inputs = mx.nd.CachedOp(body), body.list_inputs()
            self._tail, self._tail_inputs = mx.nd.CachedOp(tail), tail.list_inputs()

    def __call__(self, arrays: Mapping[str, NDArray], owner: object) -> list[NDArray] | Whole:
        if not self._is_cut:
            return Whole.FOR_NOW
        names = [name for name in self._body_inputs if name in self._data]

        def run_body(*data: NDArray) -> list[NDArray]:
            given = {**arrays, **dict(zip(names, data))}
            return _listed(self._body(*(given[name] for name in self._body_inputs)))

        weights = [arrays[name] for name in self._inputs if name not in self._data]
        data = [arrays[name] for name in names]
        results = self._splitter.call(Call(self._name, run_body, data, owner, weights))
        if isinstance(results, Whole):
            return results
        given = {**arrays, **dict(zip(self._between, results))}
        with lockstep.alone():
            return _listed(self._tail(*(given[name] for name in self._tail_inputs)))


def _listed(outputs: Any) -> list[NDArray]:
    return [outputs] if isinstance(outputs, NDArray) else list(outputs)
