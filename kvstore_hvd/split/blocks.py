"""Splits the calls of Gluon's blocks.

The script's call of a block is split as one, with all the blocks within it. If that is refused,
the block runs whole, and those of its children that hold layers get their turn: so a model is
split although the block around it takes a mean of its losses. A hybridized block has no calls of
its children, so there the graph is cut.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, Constant, HybridBlock

from kvstore_hvd import mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import named_parameters
from kvstore_hvd.mxcompat.blocks import children, graph_of
from kvstore_hvd.split import internals, lockstep, operators
from kvstore_hvd.split.bodies import CutGraph
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.calls import Splitter, Whole
from kvstore_hvd.split.tally import tally


class Blocks:
    """The hooks, and a Splitter for each block."""

    def __init__(self, new_splitter: Callable[[], Splitter]) -> None:
        self._new_splitter = new_splitter
        # By id, since a script's block may define its own equality.
        self._splitters: dict[int, Splitter] = {}
        self._cut_graphs = weakref.WeakKeyDictionary[object, CutGraph]()
        self._refused: Block | None = None  # the innermost that is running whole

    def install(self) -> None:
        for kind in (Block, HybridBlock):
            if "__call__" in vars(kind):
                wrap(kind, "__call__")(self._call)
        wrap(mx.nd.CachedOp, "__call__")(self._call_graph)

        @wrap(Block, "summary")
        def summary(original: Method, *arguments: Any) -> None:
            """Runs whole, since its hooks would list the layers of a trial too."""
            with lockstep.alone():
                original(*arguments)

    def _call(self, original: Method, block: Block, *arguments: Any) -> Any:
        """Runs this rank's samples alone, and joins the ranks' outputs."""
        if trace := operators.current():
            trace.blocks.append(type(block).__name__)
            result = original(block, *arguments)
            trace.blocks.pop()
            return result
        if mx.autograd.is_recording() and threading.current_thread() is not threading.main_thread():
            tally.explain("the model", "the script trains it outside its main thread")
        if not self._is_candidate(block):
            return original(block, *arguments)
        function = functools.partial(self._call, original, block)
        call = Call(type(block).__name__, function, arguments, block)
        has_weights = not all(isinstance(one, Constant) for one in call.reach.parameters)
        if not (call.inputs and has_weights):
            return original(block, *arguments)
        result = self._splitter(block).call(call)
        if result is Whole.FOR_NOW:
            with lockstep.alone():
                return original(block, *arguments)
        if result is not Whole.REFUSED:
            return result
        before, self._refused = self._refused, block
        try:
            with tally.inside_refused():
                return original(block, *arguments)
        finally:
            self._refused = before

    def _is_candidate(self, block: Block) -> bool:
        """A single layer within a model would spend more on joining its outputs than it saves."""
        if not lockstep.in_step() or mxcompat.is_traced(None) or block is self._refused:
            return False
        return self._refused is None or any(map(named_parameters, children(block)))

    def _splitter(self, block: Block) -> Splitter:
        if id(block) not in self._splitters:
            self._splitters[id(block)] = self._new_splitter()
            weakref.finalize(block, self._splitters.pop, id(block)).atexit = False
        return self._splitters[id(block)]

    def _call_graph(self, original: Method, compiled: object, *arrays: Any, **options: Any) -> Any:
        """Splits the body of a hybridized block that runs whole."""
        block = self._refused
        if block is None or compiled is not graph_of(block) or not lockstep.in_step():
            return original(compiled, *arrays, **options)
        graph = operators.graph_of(compiled)
        names = graph.symbol.list_inputs()
        if graph not in self._cut_graphs:
            data = [n for n, is_data in zip(names, internals.graph_takes_data(block)) if is_data]
            name = type(block).__name__
            self._cut_graphs[graph] = CutGraph(name, graph, data, self._new_splitter())
        outputs = self._cut_graphs[graph](dict(zip(names, arrays)), block)
        if isinstance(outputs, Whole):
            return original(compiled, *arrays, **options)
        return outputs[0] if len(outputs) == 1 else outputs
