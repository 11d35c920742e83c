"""Tells the Pagers of the two kinds of calls that take many weights at once: that of a hybridized
block's graph, and a backward pass. Any other use of a weight goes through `data()`."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import HybridBlock

from kvstore_hvd import mxcompat
from kvstore_hvd.events import backward_starting
from kvstore_hvd.frontends import graphs
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.model_parallel.sharded import lent, whole
from kvstore_hvd.model_parallel.sharded.pager import Pager
from kvstore_hvd.model_parallel.sharded.parameter import ShardedParameter
from kvstore_hvd.mxcompat import compiled, methods

_USES = "_horovod_uses"


class _Uses(NamedTuple):
    """The sharded parameters of a compiled graph."""

    graph: object
    by_first_use: list[ShardedParameter]
    by_last_use: list[ShardedParameter]


def install() -> None:
    backward_starting.listen(_around_backward)
    wrap(HybridBlock, methods.CALL_GRAPH)(_call_graph)


def _call_graph(original: Method, block: HybridBlock, *inputs: Any) -> Any:
    """Gathers a graph's sharded weights as it needs them."""
    uses = _uses(block, inputs)
    if not (uses and graphs.may_run(block, inputs)):
        return original(block, *inputs)
    with contextlib.ExitStack() as stack:
        for pager in _pagers(uses.by_first_use):
            pager.traced_loans.clear()
            first, last = ([p.whole for p in some if p.pager is pager] for some in uses[1:])
            stack.enter_context(pager.graph(first, last))
        for parameter in uses.by_first_use:
            parameter.is_in_graph = True
        try:
            return original(block, *inputs)
        finally:
            for parameter in uses.by_first_use:
                parameter.is_in_graph = False
                if parameter.grad_req == "null" and mx.autograd.is_recording():
                    parameter.whole.note_on_tape(parameter.whole.variable)


def _uses(block: HybridBlock, inputs: tuple[Any, ...]) -> _Uses | None:
    uses: _Uses | None = vars(block).get(_USES)
    if uses and uses.graph is compiled.graph_of(block):
        return uses
    if not any(isinstance(p, ShardedParameter) for p in mxcompat.named_parameters(block).values()):
        return None
    compiled.run_operators_singly(block)
    if not graphs.compiles(block, inputs):
        return None
    for written in compiled.auxiliary_states(block):
        if isinstance(written, ShardedParameter):
            raise ValueError(
                f"An operator keeps its state in '{written.label}', which cannot be sharded. Make "
                "that Parameter with differentiable=False, as Gluon's BatchNorm does."
            )
    orders = compiled.parameters_by_use(block)
    first, last = ([p for p in order if isinstance(p, ShardedParameter)] for order in orders)
    vars(block)[_USES] = _Uses(compiled.graph_of(block), first, last)
    return vars(block)[_USES]


@contextlib.contextmanager
def _around_backward(heads: Iterable[int], writes_gradients: bool) -> Iterator[None]:
    reached = _reached(heads)
    with contextlib.ExitStack() as stack:
        for pager in _pagers(reached):
            own = {p.whole: written for p, written in reached.items() if p.pager is pager}
            trained = [one for one, written in own.items() if written and writes_gradients]
            stack.enter_context(pager.backward(list(own), trained))
        if reached:
            stack.enter_context(compiled.backward_operators_singly())
        yield


def _reached(heads: Iterable[int]) -> dict[ShardedParameter, bool]:
    """The weights on the tape behind the heads, and whether each has a gradient there."""
    lent.note_all_on_tape()
    if not (whole.on_tape or whole.lost_names):
        return {}
    try:
        names = {n for head in heads for n in mxcompat.graph_variables(ctypes.c_void_p(head))}
    except mx.MXNetError:  # the backward pass is about to say why
        return {}
    if not names.isdisjoint(whole.lost_names):
        raise mx.MXNetError(
            "A sharded weight has been cast, moved or dropped since this forward pass. Call "
            "backward() before that, or run the forward pass again."
        )
    reached: dict[ShardedParameter, bool] = {}
    for found in filter(None, map(whole.on_tape.get, names)):
        if parameter := found.parameter():
            reached[parameter] = reached.get(parameter, False) or found.has_gradient
    return reached


def _pagers(parameters: Iterable[ShardedParameter]) -> Sequence[Pager]:
    """In an order that is the same on all ranks."""
    return sorted({parameter.pager for parameter in parameters}, key=lambda pager: pager.name)
