"""Cuts a batch into the ranks' parts.

An array has the samples on its first axis, and a dict or a named tuple holds fields. But a list or
a plain tuple may hold either a value for each sample, or fields that each have all the samples. So
we count the ways in which a batch can be read, and cut it only if there is exactly one.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, nested
from kvstore_hvd.arrays import empty_like
from kvstore_hvd.plans.layout import Span

_SCALARS = str, bytes, int, float, np.generic, type(None)
_USUAL = vars(mx.io.DataBatch(None)).keys()
_REMEDY = (
    "Make each field one array with the samples on its first axis, and put the fields in tuples or "
    "dicts, or in a DataBatch whose layouts name that axis. For any other batch, give "
    "DistributedLoader a DataLoader with a batchify_fn."
)


def size_of(batch: Any, source: object) -> int:
    """Raises unless `part_of` is sure to keep each sample's values together."""
    if isinstance(batch, mx.io.DataBatch):
        sizes = {
            array.shape[axis] if axis else len(array)
            for kind in ("data", "label")
            if getattr(batch, kind)
            for array, axis in zip(getattr(batch, kind), _axes(batch, source, kind))
            if axis >= 0
        }
        return _checked(_extras(batch), [_only(sizes)])
    for leaf in nested.leaves(batch):
        if not isinstance(leaf, (*_SCALARS, NDArray, np.ndarray)):
            raise TypeError(f"DistributedLoader cannot divide a {type(leaf).__name__}. {_REMEDY}")
    sizes = {len(leaf) for leaf in nested.leaves(batch) if _is_array(leaf)}
    if _is_array(batch) or _is_column(batch):
        return len(batch)
    if _are_records(batch):
        raise _refusal("a list of samples that have not been stacked")
    # Without arrays, nothing tells whether the outermost list holds samples or fields.
    if sizes or isinstance(batch, list) or not _inner_lengths(batch):
        return _checked(batch, [_only(sizes)])
    return _checked(batch, _inner_lengths(batch))


def part_of(batch: Any, source: object, size: int, span: Span) -> Any:
    if not isinstance(batch, mx.io.DataBatch):
        return _map_fields(batch, size, lambda field: _cut(field, 0, span))
    part, (start, stop) = copy.copy(batch), span
    for kind in ("data", "label"):
        if arrays := getattr(batch, kind):
            axes = _axes(batch, source, kind)
            setattr(part, kind, [_cut(array, axis, span) for array, axis in zip(arrays, axes)])
        if descriptions := getattr(batch, f"provide_{kind}"):
            setattr(part, f"provide_{kind}", [resized(one, stop - start) for one in descriptions])
    if batch.pad:  # the padding is at the end
        part.pad = max(0, stop - max(start, size - batch.pad))
    if batch.index is not None:
        part.index = batch.index[start:stop]
    vars(part).update(part_of(_extras(batch), source, size, span))
    return part


def emptied(batch: Any) -> Any:
    """What a batch of one sample would be without that."""

    def empty(field: Any) -> Any:
        shape = getattr(field, "shape", ())
        return _cut(field, shape.index(1) if 1 in shape else 0, (0, 0))

    return _map_fields(batch, 1, empty)


def axis_of(description: Any) -> int:
    """Negative for an array that has no axis of samples."""
    return mx.io.DataDesc.get_batch_axis(getattr(description, "layout", None))


def resized(description: Any, size: int) -> Any:
    name, shape, axis = description[0], list(description[1]), axis_of(description)
    if axis >= 0:
        shape[axis] = size
    if not isinstance(description, mx.io.DataDesc):
        return name, tuple(shape)
    return mx.io.DataDesc(name, tuple(shape), description.dtype, description.layout)


def _axes(batch: Any, source: object, kind: str) -> list[int]:
    name = f"provide_{kind}"
    axes = list(map(axis_of, getattr(batch, name) or getattr(source, name, None) or ()))
    return axes + [0] * (len(getattr(batch, kind)) - len(axes))


def _cut(field: Any, axis: int, span: Span) -> Any:
    start, stop = span
    if axis < 0:
        return field
    if isinstance(field, NDArray) and start == stop:
        shape = (*field.shape[:axis], 0, *field.shape[axis + 1 :])
        return mxcompat.like(empty_like(field, shape), field)
    return field[(*[slice(None)] * axis, slice(start, stop))] if axis else field[start:stop]


def _is_array(value: object) -> bool:
    return isinstance(value, (NDArray, np.ndarray)) and value.ndim > 0


def _has_array(value: object) -> bool:
    return any(map(_is_array, nested.leaves(value)))


def _is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def _is_column(value: Any) -> bool:
    """Whether it could hold a number or a string for each sample."""
    return _is_sequence(value) and all(isinstance(one, _SCALARS) for one in value)


def _are_records(value: object) -> bool:
    """Whether it is a list such as [(image, 3), (image, 7)], whose arrays have no batch axis."""
    return isinstance(value, list) and all(
        _has_array(item) and any(isinstance(one, (int, float, np.number)) for one in _items(item))
        for item in value or [None]
    )


def _items(tree: Any) -> Iterable[Any]:
    if isinstance(tree, dict):
        return tree.values()
    return tree if isinstance(tree, (list, tuple)) else ()


def _extras(batch: Any) -> dict[str, Any]:
    """The attributes that the script has added to a DataBatch."""
    return {name: value for name, value in vars(batch).items() if name not in _USUAL}


def _inner_lengths(tree: Any) -> list[int]:
    """Of the first field inside it, of the first inside that, and so on. One is the batch size."""
    for item in _items(tree):
        own = [len(item)] if _is_array(item) or (_is_sequence(item) and item) else []
        if found := own + _inner_lengths(item):
            return found
    return []


def _readings(value: Any, size: int) -> int:
    """The number of ways in which it can be a part of a batch of `size` samples."""
    if _is_array(value):
        return int(len(value) == size)
    if not (_is_sequence(value) and value):
        return _readings_as_fields(value, size)
    as_fields = _readings_as_fields(value, size) if _inner_lengths(value) else 0
    if not _has_array(value):
        return as_fields + (len(value) == size)
    # We never cut between arrays, but a list of them may still be meant as one for each sample.
    is_square = isinstance(value, list) and len(value) == size and all(map(_has_array, value))
    return 0 if _are_records(value) else as_fields * (1 + is_square)


def _readings_as_fields(tree: Any, size: int) -> int:
    return math.prod(_readings(item, size) for item in _items(tree))


def _checked(fields: Any, sizes: list[int]) -> int:
    """The one of `sizes` that fits."""
    counts = {size: _readings_as_fields(fields, size) for size in sizes}
    fitting = [size for size, count in counts.items() if count]
    if not fitting:
        raise _refusal(f"{sizes[0]} samples, and a list, tuple or array that does not match them")
    # A single sample goes to one rank whole, however it is read.
    if len(fitting) > 1 or (fitting[0] > 1 and counts[fitting[0]] > 1):
        raise _refusal("a list or tuple whose items could be either its samples or its fields")
    return fitting[0]


def _only(sizes: set[int]) -> int:
    if len(sizes) != 1:
        raise _refusal(f"parts of the lengths {sorted(sizes)}" if sizes else "no array")
    return min(sizes)


def _refusal(found: str) -> ValueError:
    return ValueError(f"DistributedLoader cannot divide a batch that has {found}. {_REMEDY}")


def _map_fields(
    tree: Any, size: int, function: Callable[[Sequence[Any]], Any], is_batch: bool = True
) -> Any:
    if _is_array(tree):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = _map_fields(item, size, function, False)
        return mapped
    if not isinstance(tree, (list, tuple)):
        return tree
    holds_fields = is_batch and isinstance(tree, tuple) and not _is_column(tree)
    if _is_sequence(tree) and len(tree) == size and not (holds_fields or _has_array(tree)):
        return function(tree)
    return rebuilt(tree, [_map_fields(item, size, function, False) for item in tree])


def rebuilt(model: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple like `model`."""
    return getattr(model, "_make", type(model))(items)
