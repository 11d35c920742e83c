"""`hybridize` and `export` for models with collectives in their forward pass.

A graph cannot hold a collective that Python makes. So a hybridized block that has one runs
imperatively, and its children that are free of them are compiled. A layer with a compiled
collective stays in the graph, and is asked before each call whether that may run.

For `export` both kinds of block get another graph, where a layer that holds all its weights stands
in its one-process form.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat, nested
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import blocks, methods

_FIRST_INPUTS = "_horovod_first_inputs"  # on a block whose graph, if any, cannot be exported
_exporting = contextvars.ContextVar("exporting", default=False)
_traced: contextvars.ContextVar[list[CommunicatesInGraph] | None] = contextvars.ContextVar(
    "traced", default=None
)


class Communicates:
    """Marks a block with a collective in its forward pass."""

    def __setstate__(self, state: dict[str, object]) -> None:
        install()  # an unpickled model has passed no constructor
        vars(self).update(state)


class CommunicatesInGraph(Communicates):
    """Marks one whose collective is an operator."""

    def joins_graph(self) -> bool:
        """To call while it is traced. False unless the graph is for a hybridized block's calls."""
        layers = _traced.get()
        if layers is not None:
            layers.append(self)
        return layers is not None

    @classmethod
    def allow_graph(cls, layers: Sequence[Any], arrays: Sequence[NDArray]) -> bool:
        """Whether this call of a graph with these layers may run. If not, its block's does."""
        raise NotImplementedError


class CollectiveInGraphError(TypeError):
    """A layer or function that communicates was called while MXNet made a graph."""


def check_graph(name: str, exportable: bool) -> None:
    """For such a layer or function to call when `mxcompat.is_traced` says so of its input."""
    if not _exporting.get():
        raise CollectiveInGraphError(
            f"{name} cannot be part of a symbol, so call it on arrays. If MXNet is inferring a "
            "shape for the block around it, give that block's own parameters their shapes."
        )
    if not exportable:
        raise CollectiveInGraphError(
            f"This {name} cannot be exported, since it has no graph of one process. Load the "
            "model's saved parameters into one built with kvstore=None, or of Gluon's own layers."
        )


def hold_back(block: HybridBlock, inputs: tuple[Any, ...]) -> None:
    mxcompat.run_imperatively(block)
    _keep_inputs(block, inputs)


def _keep_inputs(block: HybridBlock, inputs: tuple[Any, ...]) -> None:
    vars(block)[_FIRST_INPUTS] = nested.map_leaves(_recipe, inputs)


@hooks.feature("for the first Parameter or store")
def install() -> None:
    wrap(HybridBlock, methods.CALL_GRAPH)(_call_graph)
    wrap(HybridBlock, "export")(_export)
    wrap(Block, "save")(_save)


def _call_graph(original: Method, block: HybridBlock, *inputs: Any) -> Any:
    """Runs a hybridized block imperatively if it has a collective."""
    if not compiles(block, inputs):
        hold_back(block, inputs)
    elif may_run(block, inputs):
        return original(block, *inputs)
    elif not all(array.size for array in _arrays(inputs)):
        blocks.drop_graph(block)  # it may have been traced on these arrays, and hold their shapes
    return blocks.resume_imperatively(block, inputs)


def may_run(block: HybridBlock, inputs: tuple[Any, ...]) -> bool:
    """For a compiled block. It is a collective call if the graph has one."""
    check = vars(block).get(blocks.GRAPH_CHECK)
    return check is None or check(_arrays(inputs))


def _arrays(inputs: tuple[Any, ...]) -> list[NDArray]:
    return [leaf for leaf in nested.leaves(inputs) if isinstance(leaf, NDArray)]


def compiles(block: HybridBlock, inputs: tuple[Any, ...]) -> bool:
    """Makes the block's graph, unless it has one or cannot have one."""
    if blocks.is_compiled(block):
        return True
    family: list[Block] = []
    block.apply(family.append)
    talking = [member for member in family if isinstance(member, Communicates)]
    if not all(isinstance(member, CommunicatesInGraph) for member in talking):
        return False
    if talking:  # only tracing finds the layers, and a symbol from `Block.load` would skip it
        blocks.drop_graph(block)
    layers: list[CommunicatesInGraph] = []
    before = _traced.set(layers)
    try:  # a function, or a layer that is not its child, shows only now
        blocks.compile_graph(block, inputs)
    except CollectiveInGraphError:
        return False
    finally:
        _traced.reset(before)
    vars(block).pop(blocks.GRAPH_CHECK, None)
    if layers:
        vars(block)[blocks.GRAPH_CHECK] = functools.partial(type(layers[0]).allow_graph, layers)
        _keep_inputs(block, inputs)
    return True


def _export(original: Method, block: HybridBlock, *args: Any, **options: Any) -> Any:
    """Exports such a block's graph of one process."""
    is_plain = blocks.is_compiled(block) and blocks.GRAPH_CHECK not in vars(block)
    if is_plain or _FIRST_INPUTS not in vars(block):
        return original(block, *args, **options)
    blocks.drop_graph(block)
    before = _exporting.set(True)
    try:
        blocks.compile_graph(block, _zeros(vars(block)[_FIRST_INPUTS]))
        return original(block, *args, **options)
    finally:
        _exporting.reset(before)
        blocks.drop_graph(block)


def _save(original: Method, block: Block, *args: Any, **options: Any) -> Any:
    """Leaves out the graphs that have a collective, since they belong to this job."""
    for member in blocks.descendants(block).values():
        if isinstance(member, HybridBlock) and blocks.GRAPH_CHECK in vars(member):
            blocks.drop_graph(member)
    return original(block, *args, **options)


def _recipe(array: object) -> Callable[[], NDArray] | None:
    """How to make an input like this one, without keeping it alive."""
    if not isinstance(array, NDArray):
        return None
    return functools.partial(_zero_array, array.shape, array.dtype, _context_of(array))


def _context_of(array: NDArray) -> mx.Context:
    return mxcompat.legacy(array).context


def _zero_array(shape: tuple[int, ...], dtype: Any, context: mx.Context) -> NDArray:
    lengths = tuple(max(length, 1) for length in shape)
    return mxcompat.in_gluon_class(mx.nd.zeros(lengths, context, dtype))


def _zeros(recipes: Any) -> Any:
    return nested.map_leaves(lambda recipe: recipe() if recipe else None, recipes)
