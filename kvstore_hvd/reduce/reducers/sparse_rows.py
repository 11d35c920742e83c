"""Sums row_sparse arrays across ranks, at a cost that follows the rows touched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.rows import add_up, from_rows, no_rows
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.reduce.reducers.base import Reducer

Rows = list[np.ndarray]  # each rank's row numbers
_VALUES = -1  # as against the indices, in a sparse array


class _Union(NamedTuple):
    """The rows that any rank has touched."""

    rows: np.ndarray
    first: np.ndarray  # where each of them first occurs, in the ranks' rows end to end
    places: np.ndarray  # where each of the ranks' rows is, in `rows`


class SparseRows(Reducer[Param]):
    """Leaves the union of all ranks' rows in each device's gradient."""

    def takes(self, param: Param) -> bool:
        return param.sparse_grad

    def start(self, params: Sequence[Param]) -> None:
        sums = {f"{param.key}.{param.label}": add_up(param.grads()) for param in params}
        sum_rows(self._group, f"{self._name}.sparse", sums, self._average)
        for param, total in zip(params, sums.values()):
            for grad in param.grads():
                if grad is not total:
                    total.copyto(grad)


def from_first_rank(group: Group, name: str, array: NDArray) -> NDArray:
    """A copy of rank 0's array. Blocks."""

    def shared(part: NDArray, label: str) -> NDArray:
        group.broadcast(part.reshape(-1), 0, f"{name}.{label}")
        group.wait(part, f"{name}.{label}")
        return part

    count = int(shared(mx.nd.array([array.indices.size], mx.cpu(), "int64"), "count").asscalar())
    if not count:
        return no_rows(array)
    if group.rank == 0:
        rows, values = array.indices, array.data
    else:
        rows = mx.nd.empty(count, array.context, "int64")
        values = mx.nd.empty((count, *array.shape[1:]), array.context, array.dtype)
    return from_rows(shared(values, "values"), shared(rows, "rows"), array)


def sum_rows(group: Group, name: str, arrays: dict[str, NDArray], average: bool) -> None:
    """Replaces each array with its sum over all ranks, holding the union of their rows. Blocks."""
    if group.size == 1:
        return
    own_rows = [_rows_of(array) for array in arrays.values()]
    for (label, array), rows in zip(arrays.items(), _gather_rows(group, name, own_rows)):
        # Asking for the indices also picks a merge sort, which is quick on sorted runs.
        union = _Union(*np.unique(np.concatenate(rows), return_index=True, return_inverse=True))
        count = union.rows.size
        if not count:
            continue
        if devices.is_gpu(array.context):
            _sum_on_device(group, f"{name}.{label}", array, rows[group.rank], union.rows, average)
            continue
        # On the wire, a gather costs every rank's rows once, and an allreduce the union twice.
        exchange = _by_allreduce if sum(map(len, rows)) >= 2 * count else _by_allgather
        total = _scratch(group, "total", array, count)
        exchange(group, f"{name}.{label}", array, rows, union, total)
        if average:
            np.divide(total.memory, group.size, out=total.memory)
        indices = group.scratch.holding("union", union.rows).array
        from_rows(total.array, indices, array).copyto(array)


def _rows_of(array: NDArray) -> np.ndarray:
    indices = array.indices
    return indices.asnumpy() if indices.size else np.arange(0)


def _gather_rows(group: Group, name: str, own: list[np.ndarray]) -> list[Rows]:
    """For each array, each rank's row numbers. One message: the counts, then the numbers."""
    message = np.concatenate([[len(rows) for rows in own], *own]).astype("int64")
    rest = group.allgather(group.scratch.holding("rows", message).array, f"{name}.rows").asnumpy()
    rows: list[Rows] = [[] for _ in own]
    for _ in range(group.size):
        counts, rest = rest[: len(own)], rest[len(own) :]
        for found, (start, stop) in zip(rows, end_to_end(counts.tolist())):
            found.append(rest[start:stop])
        rest = rest[counts.sum() :]
    return rows


def _sum_on_device(
    group: Group, name: str, array: NDArray, own: np.ndarray, union: np.ndarray, average: bool
) -> None:
    """Only the rows' numbers pass through the host."""
    context = array.context
    total = mx.nd.zeros((len(union), *array.shape[1:]), context, array.dtype)
    if own.size:
        total[mx.nd.array(np.searchsorted(union, own), context, "int64")] = array.data
    group.allreduce(total.reshape(-1), f"{name}.union")
    group.wait(total, f"{name}.union")
    if average:
        total /= group.size
    from_rows(total, mx.nd.array(union, context, "int64"), array).copyto(array)


def _by_allgather(
    group: Group, name: str, array: NDArray, rows: Rows, union: _Union, total: HostArray
) -> None:
    # Horovod cannot send nothing, so a rank without rows sends one that is ignored.
    counts = [max(len(own), 1) for own in rows]
    sent = _values_on_host(group, array, len(rows[group.rank]))
    gathered = _scratch(group, "gathered", array, sum(counts))
    output = OutputBuffer(gathered.array.reshape(-1))
    group.allgather_into(sent.array.reshape(-1), output, f"{name}.values")
    group.wait(output.array, f"{name}.values")

    starts = [start for start, _ in end_to_end(counts)]
    sources = np.concatenate([start + np.arange(len(own)) for start, own in zip(starts, rows)])
    # The default mode would go through a temporary.
    gathered.memory.take(sources[union.first], 0, total.memory, mode="clip")
    is_repeat = np.ones(len(sources), bool)
    is_repeat[union.first] = False
    for start, stop in end_to_end([len(own) for own in rows]):
        repeats = start + np.flatnonzero(is_repeat[start:stop])
        total.memory[union.places[repeats]] += gathered.memory[sources[repeats]]


def _by_allreduce(
    group: Group, name: str, array: NDArray, rows: Rows, union: _Union, total: HostArray
) -> None:
    own = rows[group.rank]
    total.memory.fill(0)
    if own.size:
        places = np.searchsorted(union.rows, own)
        total.memory[places] = _values_on_host(group, array, own.size).memory
    group.allreduce(total.array.reshape(-1), f"{name}.union")
    group.wait(total.array, f"{name}.union")


def _values_on_host(group: Group, array: NDArray, count: int) -> HostArray:
    values = _scratch(group, "sent", array, max(count, 1))
    if count:
        # `array.data` would be one more copy, in fresh memory.
        check_call(LIB.MXNDArraySyncCopyFromNDArray(values.array.handle, array.handle, _VALUES))
    return values


def _scratch(group: Group, role: str, model: NDArray, count: int) -> HostArray:
    return group.scratch.array(role, (count, *model.shape[1:]), model.dtype)
