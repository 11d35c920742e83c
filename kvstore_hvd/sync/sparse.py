"""Sums row_sparse arrays across ranks, at a cost that follows the rows touched."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.collectives import flat_copy, gather_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.layout import end_to_end


def from_rows(values: NDArray, rows: np.ndarray, shape: tuple[int, ...]) -> NDArray:
    indices = mx.nd.array(rows, values.context, "int64")
    return mx.nd.sparse.row_sparse_array((values, indices), shape, values.context, values.dtype)


def no_rows(model: NDArray) -> NDArray:
    return mx.nd.sparse.zeros("row_sparse", model.shape, model.context, model.dtype)


def with_all_rows(dense: NDArray) -> NDArray:
    """MXNet's sparse optimizers need every row of a weight; `tostype` drops the zero ones."""
    return from_rows(dense, np.arange(dense.shape[0]), dense.shape)


def add_up(arrays: Sequence[NDArray]) -> NDArray:
    """The sum of one rank's arrays, on the first one's device."""
    if len(arrays) == 1:
        return arrays[0]
    return mx.nd.add_n(*(array.as_in_context(arrays[0].context) for array in arrays))


def pull_rows(table: NDArray, row_ids: NDArray, out: NDArray, what: Any) -> None:
    rows = np.unique(row_ids.asnumpy().astype("int64")) if row_ids.size else np.arange(0)
    if not rows.size:
        no_rows(table).copyto(out)
    elif rows[0] < 0 or rows[-1] >= table.shape[0]:
        bad = rows[0] if rows[0] < 0 else rows[-1]
        raise IndexError(f"There is no row {bad} in {what!r}, which has {table.shape[0]} rows.")
    else:
        mx.nd.sparse.retain(table, mx.nd.array(rows, table.context, "int64")).copyto(out)


def sum_rows(
    group: Group, name: str, arrays: dict[str, NDArray], average: bool
) -> dict[str, NDArray]:
    """Each array's sum over all ranks, holding the union of their rows. Blocks."""
    if group.size == 1:
        return arrays
    own_rows = [_rows_of(array) for array in arrays.values()]
    sums = {}
    for (label, array), rows in zip(arrays.items(), _gather_rows(group, name, own_rows)):
        union = np.unique(np.concatenate(rows))
        if not union.size:
            sums[label] = no_rows(array)
            continue
        # On the wire, a gather costs every rank's rows once, and an allreduce the union twice.
        exchange = _by_allreduce if sum(map(len, rows)) >= 2 * union.size else _by_allgather
        total = exchange(group, f"{name}.{label}", array, rows, union)
        sums[label] = total / group.size if average else total
    return sums


def _rows_of(array: NDArray) -> np.ndarray:
    indices = array.indices
    return indices.asnumpy() if indices.size else np.arange(0)


def _gather_rows(group: Group, name: str, own: list[np.ndarray]) -> list[list[np.ndarray]]:
    """For each array, each rank's row numbers. One message: the counts, then the numbers."""
    message = np.concatenate([[len(rows) for rows in own], *own]).astype("int64")
    rest = group.allgather(mx.nd.array(message, mx.cpu(), "int64"), f"{name}.rows").asnumpy()
    rows: list[list[np.ndarray]] = [[] for _ in own]
    for _ in range(group.size):
        counts, rest = rest[: len(own)], rest[len(own) :]
        for found, (start, stop) in zip(rows, end_to_end(counts.tolist())):
            found.append(rest[start:stop])
        rest = rest[counts.sum() :]
    return rows


def _by_allgather(
    group: Group, name: str, array: NDArray, rows: list[np.ndarray], union: np.ndarray
) -> NDArray:
    counts = [len(own) for own in rows]
    if counts[group.rank]:
        values = array.data
    else:
        with mx.np_shape(True):
            values = mx.nd.empty((0, *array.shape[1:]), array.context, array.dtype)
    gathered = gather_unchecked(group, values, counts, f"{name}.values")
    spans = end_to_end(counts)
    return add_up(
        [from_rows(gathered[a:b], own, array.shape) for own, (a, b) in zip(rows, spans) if a < b]
    )


def _by_allreduce(
    group: Group, name: str, array: NDArray, rows: list[np.ndarray], union: np.ndarray
) -> NDArray:
    shape = (union.size, *array.shape[1:])
    if rows[group.rank].size:
        places = np.searchsorted(union, rows[group.rank])
        flat = flat_copy(from_rows(array.data, places, shape).tostype("default"))
    else:
        flat = mx.nd.zeros(math.prod(shape), array.context, array.dtype)
    group.allreduce(flat, f"{name}.union")
    group.wait(flat, f"{name}.union")
    return from_rows(flat.reshape(shape), union, array.shape)
