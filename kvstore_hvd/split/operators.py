"""Sees the operators that a call runs.

A trial vouches only for the operators that it has seen, so each split call lists its own. In a
trial, the random ones are also made quiet, since noise would hide whether a part of the batch gives
what the whole does.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import methods
from kvstore_hvd.mxcompat.operators import INVOKE, PACKED_FUNCTION
from kvstore_hvd.split import graphs, internals
from kvstore_hvd.split.graphs import BATCH_NORM, DRAW, REDUCING, Graph
from kvstore_hvd.split.suspects import Suspects, place_in_code

_AXES = frozenset({"axis", "axes", "dim", "dim1", "dim2", "transpose_a", "transpose_b", "exclude"})
# Where the functions of mx.np and mx.npx have their axis.
_AXIS_PLACES = {
    **dict.fromkeys(("flip", "cumsum", "sort", "argsort"), 1),
    **dict.fromkeys(("roll", "take", "masked_softmax", "masked_log_softmax"), 2),
    **dict.fromkeys(("softmax", "log_softmax"), -4),
}
_SCALING = "multiply", "true_divide"
_TURNS = 16  # of a loop that are told apart. With more, each longer sequence would need a trial.
_OF_GRAPHS = "create", "invoke", "free"  # 2.0's functions behind a CachedOp


class UnsplittableError(BaseException):
    """Ends a call that cannot be split. It is no Exception, which the script might catch."""


class UnreadyError(UnsplittableError):
    """Ends a call that would draw new weights or make a graph, as only a whole call may."""


class Rules(NamedTuple):
    """For a run in a trial."""

    quantile: float  # at which its draws are held
    known: Collection[int]  # the storage of its inputs and weights
    recorded_earlier: Collection[int]  # the ids of held arrays that are on the tape
    is_recorded: bool


class Trace:
    """What one run of a call has done."""

    def __init__(self, trial: Rules | None = None) -> None:
        self.trial = trial
        self.operators: set[Hashable] = set()
        self._turns: dict[Hashable, int] = {}
        self.blocks: list[str] = []  # those that are running, the outermost first
        self.suspects = Suspects()  # only in a trial
        self.has_noise = self.has_draws = self.has_batch_norm = False  # only in a trial

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        token = _trace.set(self)
        try:
            yield
        finally:
            _trace.reset(token)

    def factor(self, number: Any) -> Hashable:
        """Its size, and the place in the code that applies it. One that has grown eightfold may
        uncover what its trial took for rounding."""
        place = place_in_code()
        turn = self._turns[place] = min(self._turns.get(place, 0) + 1, _TURNS)
        fraction, exponent = math.frexp(float(number))
        return place, turn, exponent // 3 if fraction else None

    @property
    def block(self) -> str:
        return self.blocks[-1] if self.blocks else "it"

    def refuse(self, deed: str) -> UnsplittableError:
        return UnsplittableError(f"{self.block} {deed}")

    def note(
        self, operator: str, arguments: Sequence[Any], settings: dict[str, Any], result: Any
    ) -> None:
        """For a trial."""
        self.check_tape(arguments)
        self.note_kinds([operator])
        arrays = [one for one in arguments if isinstance(one, NDArray)]
        self.suspects.note(operator, self.block, arrays, settings, result)

    def note_kinds(self, operators: Collection[str]) -> None:
        self.has_batch_norm |= any(map(BATCH_NORM.search, operators))
        self.has_draws |= any(map(DRAW.fullmatch, operators))

    def check_tape(self, values: Sequence[Any]) -> None:
        """The ranks would not put together the gradient of an array that we do not know of."""
        if not self.trial:
            return
        if any(id(one) in self.trial.recorded_earlier for one in values):
            raise self.refuse("uses an array from the tape that is not among its arguments")
        if not mx.autograd.is_recording():
            return
        if not self.trial.is_recorded:
            raise self.refuse("begins to record by itself")
        for array in (one for one in values if isinstance(one, NDArray)):
            if mxcompat.storage_id(array.handle) not in self.trial.known and array.grad is not None:
                raise self.refuse("has an array with a gradient that is no weight of its own")


_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
current = _trace.get
# A CachedOp takes no attribute and no weak reference, so these are kept by its id.
_graphs: dict[int, tuple[Graph, Any]] = {}


def graph_of(compiled: object) -> Graph:
    return _graphs[id(compiled)][0]


def install() -> None:
    wrap(*INVOKE)(_invoke)
    wrap(mx.nd.CachedOp, "__init__")(_compile)
    wrap(mx.nd.CachedOp, "__call__")(_call_graph)
    wrap(mx.nd.CachedOp, "__del__")(_forget_graph)
    wrap(NDArray, "asnumpy")(_read)
    for kind in (NDArray, mx.np.ndarray):
        wrap(kind, "__getitem__")(_index)
    wrap(Parameter, methods.FINISH_DEFERRED_INIT)(_initialize)
    wrap(HybridBlock, internals.BUILD_GRAPH)(_build_graph)
    if PACKED_FUNCTION:
        wrap(PACKED_FUNCTION, "__call__")(_call_packed)


def _invoke(original: Method, handle: int, arrays: Any, keys: Any, values: Any, *rest: Any) -> Any:
    """Lists the operators of a split call."""
    trace = current()
    if trace is None or mxcompat.is_traced(None):
        return original(handle, arrays, keys, values, *rest)
    settings, name = dict(zip(keys, values)), internals.operator_name(handle)
    axes = (str(value) for key, value in settings.items() if key in _AXES)
    trace.operators.add((name, "scalar" in settings and trace.factor(settings["scalar"]), *axes))
    if not trace.trial:
        return original(handle, arrays, keys, values, *rest)
    changes = graphs.without_noise(name, settings, trace.trial.quantile)
    trace.has_noise |= bool(changes)
    settings.update(changes)
    result = original(handle, arrays, list(settings), list(settings.values()), *rest)
    trace.note(name, arrays, settings, result)
    return result


def _call_packed(original: Method, function: Any, *arguments: Any) -> Any:
    """Lists the operators of mx.np and mx.npx in a split call."""
    trace, name = current(), getattr(function, "__name__", "")
    if trace is None or not name or name in _OF_GRAPHS or mxcompat.is_traced(None):
        return original(function, *arguments)
    others = [one for one in arguments if not isinstance(one, NDArray)]
    numbers = [one for one in others if isinstance(one, Real)]
    sizes = tuple(map(trace.factor if name in _SCALING else bool, numbers))
    trace.operators.add((name, repr(others) if REDUCING.search(name) else sizes))
    if not trace.trial:
        return original(function, *arguments)
    quiet = list(arguments)
    if name in ("dropout", "rnn"):
        place = 1 if name == "dropout" else -6
        trace.has_noise |= bool(quiet[place])
        quiet[place] = 0.0
    elif name in ("normal", "uniform"):
        trace.has_noise = True
        quiet[:2] = graphs.held_at(name, quiet[0], quiet[1], trace.trial.quantile)
    result = original(function, *quiet)
    settings = {"axis": arguments[_AXIS_PLACES[name]]} if name in _AXIS_PLACES else {}
    trace.note(name, arguments, settings, result)
    return result


def _compile(original: Method, compiled: object, sym: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the symbol of a graph, for a trial to read."""
    original(compiled, sym, *args, **kwargs)
    _graphs[id(compiled)] = Graph(sym), (args, kwargs)


def _forget_graph(original: Method, compiled: object, graphs: dict[int, Any] = _graphs) -> None:
    """Lets go of that symbol."""
    graphs.pop(id(compiled), None)
    original(compiled)


def _call_graph(original: Method, compiled: object, *arrays: Any, **options: Any) -> Any:
    """Lists the graphs of a split call."""
    trace = current()
    if trace is None:
        return original(compiled, *arrays, **options)
    graph, (args, kwargs) = _graphs[id(compiled)]
    trace.operators.add(graph)
    if not trace.trial:
        return original(compiled, *arrays, **options)
    quiet = graph.quiet_symbol(trace.trial.quantile)
    trace.has_noise |= quiet is not graph.symbol
    # Never the script's own: with static_shape, it keeps where each backward pass has written.
    result = original(mx.nd.CachedOp(quiet, *args, **kwargs), *arrays, **options)
    trace.check_tape(arrays)
    trace.note_kinds(graph.operators)
    trace.suspects.note_graph(graph, [array for array in arrays if array is not None])
    return result


def _index(original: Method, array: NDArray, key: Any) -> Any:
    """Shows a trial the views of an array, for which no operator runs."""
    result, trace = original(array, key), current()
    if trace and trace.trial and isinstance(result, NDArray) and not mxcompat.is_traced(None):
        trace.suspects.note("indexing", trace.block, [array], {}, result)
    return result


def _read(original: Method, array: NDArray) -> Any:
    """Ends a split call that reads values, by which Python could mix the samples unseen."""
    if trace := current():
        raise trace.refuse("reads the values of an array into Python")
    return original(array)


def _initialize(original: Method, parameter: Parameter) -> None:
    """Leaves the drawing of a weight to a whole call, where it comes as in one process."""
    if current() and mxcompat.deferred_init(parameter):
        raise UnreadyError("it makes new weights in each call")
    original(parameter)


def _build_graph(original: Method, block: HybridBlock, *args: Any, **kwargs: Any) -> None:
    """Leaves the making of a graph to a whole call, since it may keep that call's shapes."""
    if current():
        raise UnreadyError("it makes a new graph in each call")
    original(block, *args, **kwargs)
