"""Merges a metric whose `update` is the script's own: by its `merge`, or by adding its sums.

Either way the result is that of one process which has had all ranks' batches, rank after rank.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import numbers
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import nested
from kvstore_hvd.mxcompat import pickling
from kvstore_hvd.mxcompat.metrics import Metric, State, metric
from kvstore_hvd.training.metric_code import uses
from kvstore_hvd.training.metric_records import RECORD, record_of

_NUMBERS = numbers.Number, np.ndarray, NDArray


class Share(NamedTuple):
    """One rank's part of a custom metric."""

    state: dict[str, bytes]
    updates: int


def refusal(one: Metric, reason: str) -> ValueError:
    return ValueError(
        f"The metric '{one.name}' cannot be merged over the ranks. {reason} Give it a method "
        "merge(self, other) that takes in another's state. Or let update() only add to its "
        "attributes, as in self.total += x, and compute the figure from them in get()."
    )


def has_merge(one: Metric) -> bool:
    return callable(getattr(one, "merge", None))


def is_custom(one: Metric) -> bool:
    """A subclass that only prepares the arguments for one of MXNet's metrics is not."""
    classes: tuple[Any, ...] = type(one).__mro__
    if has_merge(one) or isinstance(one, metric.CustomMetric):
        return True
    if classes[0].update.__module__ == metric.__name__:
        return False
    stock = next(kind for kind in classes if kind.__module__ == metric.__name__)
    if stock is metric.EvalMetric or classes[0].get is not stock.get:
        return True
    own = uses(classes[: classes.index(stock)], "update")
    return bool(own.added or own.assigned or not own.has_source)


def check(one: Metric) -> list[str]:
    """Returns the attributes that are sums, and raises if there is any other state."""
    update, get = (uses(type(one).__mro__, method) for method in ("update", "get"))
    if not update.has_source:
        raise refusal(one, "Python has no source of its update(), which would show what it keeps.")
    counters = {n for n in update.updated if isinstance(vars(one).get(n), collections.Counter)}
    sums = (update.added | counters) & vars(one).keys()
    others = update.assigned & (sums | update.read | get.read)
    others |= sums & (update.read | (update.updated - counters))
    # State may also be reached through another name. Then reset() gives it away.
    duplicate = _copy(one)
    before = _pickled(duplicate, vars(one).keys() - sums - get.assigned - parts_of(one).keys())
    duplicate.reset()
    after = _pickled(duplicate, before)
    others |= {name for name in before if before[name] != after.get(name)}
    if others:
        raise refusal(one, f"Its attribute '{min(others)}' is not plainly a sum.")
    return sorted(sums)


def parts_of(one: Metric) -> dict[str, Any]:
    """The attributes that are metrics themselves, or lists or dicts of metrics."""
    parts = {}
    for name, value in sorted(vars(one).items()):
        is_metric = (isinstance(leaf, metric.EvalMetric) for leaf in nested.leaves(value))
        has_metric = next(is_metric, False)
        if has_metric and all(is_metric):
            parts[name] = value
    return parts


def share(one: Metric) -> Share:
    names = list(vars(one)) if has_merge(one) else check(one)
    state = _pickled(one, names)
    if not has_merge(one) and (lacking := set(names) - state.keys()):
        raise refusal(one, f"Its attribute '{min(lacking)}' cannot be pickled.")
    return Share(state, record_of(one).updates)


def merge(one: Metric, shares: Sequence[Share]) -> Metric:
    states = [
        {k: _with_factories(pickle.loads(data), vars(one).get(k)) for k, data in s.state.items()}
        for s in shares
    ]
    if has_merge(one):
        return _by_its_method(one, states)
    whole = empty_copy(one)
    for name in dict.fromkeys(name for state in states for name in state):
        start, parts = vars(whole).get(name), [state.get(name) for state in states]
        if isinstance(start, list) and name in uses(type(one).__mro__, "update").appended:
            _refuse_figures_of_batches(one, name, parts, shares)
        try:
            vars(whole)[name] = _sum(start, parts)
        except (TypeError, ValueError) as error:
            raise refusal(one, f"Its attribute '{name}' cannot be added ({error}).") from None
    return whole


def figures(one: Metric) -> str:
    """What `get` gives, as text. A metric that has seen nothing may have no figure."""
    with contextlib.suppress(ArithmeticError, TypeError, ValueError, LookupError):
        return repr(_flattened(one.get()[1]))
    return ""


def empty_copy(one: Metric) -> Metric:
    """As it was before its first batch, even if it has no `reset` for all its sums."""
    duplicate = _copy(one)
    vars(duplicate).update(copy.deepcopy(record_of(one).start or {}))
    duplicate.reset()
    return duplicate


def _copy(one: Metric) -> Metric:
    """Models and functions are shared with the copy, as are locks, files and the like."""
    duplicate = copy.copy(one)
    vars(duplicate).pop(RECORD, None)
    memo: dict[int, Any] = {id(one): duplicate}
    for name, value in vars(duplicate).items():
        if not callable(value):
            with contextlib.suppress(TypeError):
                vars(duplicate)[name] = copy.deepcopy(value, memo)
    return duplicate


def _pickled(one: Metric, names: Any) -> dict[str, bytes]:
    """Of those attributes that `_copy` does not share."""
    found = {}
    for name, value in vars(one).items():
        if name in names and name != RECORD and not callable(value):
            with contextlib.suppress(TypeError, AttributeError, pickle.PicklingError):
                found[name] = pickling.dumps(_without_factories(value))
    return found


def _without_factories(value: Any) -> Any:
    """A defaultdict's factory is often a lambda, which cannot be pickled."""
    if isinstance(value, collections.defaultdict):
        return {key: _without_factories(item) for key, item in value.items()}
    return value


def _with_factories(value: Any, own: Any) -> Any:
    if not (isinstance(own, collections.defaultdict) and own.default_factory):
        return value
    items = {key: _with_factories(item, own.default_factory()) for key, item in value.items()}
    return collections.defaultdict(own.default_factory, items)


def _by_its_method(one: Metric, states: Sequence[State]) -> Metric:
    whole, *others = copies = [copy.copy(one) for _ in states]
    for duplicate, state in zip(copies, states):
        vars(duplicate).pop(RECORD, None)
        vars(duplicate).update(state)
    for other in others:
        returned = whole.merge(other)
        if isinstance(returned, metric.EvalMetric):
            whole = returned
    return whole


def _refuse_figures_of_batches(
    one: Metric, name: str, parts: Sequence[Any], shares: Sequence[Share]
) -> None:
    """One process would have fewer and larger batches, and so other figures in this list."""
    one_each = all(len(part) == share.updates for part, share in zip(parts, shares))
    items = [item for part in parts for item in part]
    if one_each and items and all(isinstance(item, numbers.Number) for item in items):
        raise refusal(one, f"Its attribute '{name}' is a list with one figure for each batch.")


def _sum(start: Any, parts: Sequence[Any]) -> Any:
    """`start` is what each of the parts has begun from, and counts once."""
    parts = [part for part in parts if part is not None]
    if not parts:
        return start
    if isinstance(parts[0], dict):
        table = copy.copy(parts[0])
        for key in dict.fromkeys(key for part in parts for key in part):
            has_start = isinstance(start, collections.defaultdict) or key in (start or ())
            table[key] = _sum(start[key] if has_start else None, [p.get(key) for p in parts])
        return table
    if isinstance(parts[0], list):
        start = start or []
        places = [_sum(first, items) for first, *items in zip(start, *parts)]
        return places + [item for part in parts for item in part[len(start) :]]
    if not isinstance(parts[0], _NUMBERS):
        raise TypeError(f"it holds a {type(parts[0]).__name__}")
    total: Any = parts[0]
    for part in parts[1:]:
        total = total + _beside(part, total)
        if start is not None:
            total = total - _beside(start, total)
    return total


def _beside(value: Any, other: Any) -> Any:
    both_arrays = isinstance(value, NDArray) and isinstance(other, NDArray)
    return value.copyto(other.context) if both_arrays else value


def _flattened(figures: Any) -> list[float]:
    found: list[float] = []
    for leaf in nested.leaves(figures):
        values = leaf.asnumpy() if isinstance(leaf, NDArray) else leaf
        found += np.ravel(values).astype(float).tolist()
    return found
