"""Nested Python values as JSON, which unlike a pickle cannot run code when it is read."""

from __future__ import annotations

from typing import Any, Callable, Union

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

Array = Union[NDArray, np.ndarray]


def encode(value: object, put: Callable[[Array], str]) -> object:
    """`put` stores an array and returns a reference to it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [encode(item, put) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), put)}
    if isinstance(value, dict):
        return {"dict": [encode(list(pair), put) for pair in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"numpy": put(value)}
    if isinstance(value, NDArray):
        kind = "mx.np" if isinstance(value, mx.np.ndarray) else "mx.nd"
        return {"row_sparse" if value.stype == "row_sparse" else kind: put(value)}
    raise TypeError(
        f"A checkpoint cannot hold a {type(value).__name__}. It takes None, numbers, strings and "
        "numeric arrays, and lists, tuples and dicts of those."
    )


def decode(tree: object, get: Callable[[str, str], Array]) -> Any:
    """`get` is given the kind of an array and the reference to it."""
    if isinstance(tree, list):
        return [decode(item, get) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind == "tuple":
        return tuple(decode(content, get))
    return dict(decode(content, get)) if kind == "dict" else get(kind, content)
