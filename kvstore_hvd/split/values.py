"""Finds and replaces the arrays in what a block is given or returns.

Unlike nested.py, this keeps the containers' classes, and looks into objects: a block may return a
named tuple, a dataclass or a distribution.
"""

from __future__ import annotations

import collections
import copy
import types
from collections.abc import Container
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd.reach import LONGEST

_OPAQUE = (
    *(NDArray, Block, Parameter, mx.sym.Symbol),
    *(type, types.ModuleType, types.FunctionType, types.MethodType),
)


def replaced(value: Any, function: Callable[[Any], Any], skipped: Container[int] = ()) -> Any:
    """`value` with `function` applied to each leaf. A container is copied if anything in it has
    changed. Those whose ids are in `skipped` are not looked into."""
    return _replaced(value, function, skipped, set())


def leaves(value: Any, skipped: Container[int] = ()) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    replaced(value, note, skipped)
    return found


def _replaced(
    value: Any, function: Callable[[Any], Any], skipped: Container[int], open_: set[int]
) -> Any:
    contents = _contents(value)
    if contents is None:
        return function(value)
    if id(value) in skipped or id(value) in open_:  # the latter is a cycle
        return value
    open_.add(id(value))
    new = {key: _replaced(item, function, skipped, open_) for key, item in contents.items()}
    open_.remove(id(value))
    if all(new[key] is item for key, item in contents.items()):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(new.values())
    duplicate = copy.copy(value)
    target = duplicate if isinstance(value, (dict, list, collections.deque)) else vars(duplicate)
    for key, item in new.items():
        target[key] = item
    return duplicate


def _contents(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, (list, tuple, collections.deque)):
        is_data = len(value) > LONGEST and not isinstance(value[0], NDArray)
        return None if is_data else dict(enumerate(value))
    if isinstance(value, dict):
        return None if len(value) > LONGEST else value
    return None if isinstance(value, _OPAQUE) else getattr(value, "__dict__", None)
