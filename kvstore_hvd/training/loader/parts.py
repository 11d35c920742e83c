"""Cuts a batch into the ranks' parts."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import empty_like
from kvstore_hvd.plans.layout import Span

_SCALARS = str, bytes, int, float, np.generic, type(None)
_REMEDY = (
    "A batch must be a DataBatch, or arrays in lists, tuples and dicts, each with the samples on "
    "its first axis. For any other, give DistributedLoader a DataLoader with a batchify_fn."
)


def size_of(batch: Any, source: object) -> int:
    if isinstance(batch, mx.io.DataBatch):
        arrays = zip(batch.data, _axes(batch, source, "data"))
        return next(array.shape[axis] for array, axis in arrays if axis >= 0)
    fields = list(_fields(batch))
    sizes = {len(field) for field in fields if _is_array(field)}
    # Without arrays, a list of lists may hold either samples or fields.
    if not sizes and (_is_column(batch) or not isinstance(batch, list)):
        sizes = {len(field) for field in fields}
    if len(sizes) != 1:
        found = f"parts of the lengths {sorted(sizes)}" if sizes else "no array"
        raise ValueError(f"DistributedLoader cannot divide a batch that has {found}. {_REMEDY}")
    return sizes.pop()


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


def _is_column(value: object) -> bool:
    """Whether it could hold a number or a string for each sample."""
    return isinstance(value, (list, tuple)) and all(isinstance(one, _SCALARS) for one in value)


def _fields(tree: Any) -> Iterator[Any]:
    if _is_array(tree) or _is_column(tree):
        yield tree
    elif isinstance(tree, (dict, list, tuple)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _fields(item)
    elif not isinstance(tree, (*_SCALARS, NDArray, np.ndarray)):
        raise TypeError(f"DistributedLoader cannot divide a {type(tree).__name__}. {_REMEDY}")


def _map_fields(tree: Any, size: int, function: Callable[[Sequence[Any]], Any]) -> Any:
    if _is_array(tree) or (_is_column(tree) and len(tree) == size):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = _map_fields(item, size, function)
        return mapped
    if isinstance(tree, (list, tuple)):
        return rebuilt(tree, [_map_fields(item, size, function) for item in tree])
    return tree


def rebuilt(model: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple like `model`."""
    return getattr(model, "_make", type(model))(items)
