"""Blocking collectives on dense arrays of any shape, on which the ranks are known to agree.

Those of small arrays are `direct`. The others go by Horovod, which can neither send nor receive an
empty array, so there a rank with nothing sends padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import byte_size, empty_like, flat_copy
from kvstore_hvd.comm import direct
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.comm.process_set import check_whole_size
from kvstore_hvd.plans.layout import end_to_end, even_spans

OPS = {"sum": "Sum", "mean": "Sum", "min": "Min", "max": "Max", "prod": "Product"}


def reduce_unchecked(group: Group, array: NDArray, name: str, op: str = "sum") -> NDArray:
    if not array.size:
        return empty_like(array, array.shape)
    if direct.can_carry(group, array.context, byte_size(array)):
        return direct.allreduce(group, array, name, op)
    flat = flat_copy(array)
    group.allreduce(flat, name, OPS[op])
    group.wait(flat, name)
    return (flat / group.size if op == "mean" else flat).reshape(array.shape)


def gather_unchecked(group: Group, array: NDArray, rows: Sequence[int], name: str) -> NDArray:
    shape = (sum(rows), *array.shape[1:])
    if not math.prod(shape):
        return empty_like(array, shape)
    counts = [count * math.prod(shape[1:]) for count in rows]
    if direct.can_carry(group, array.context, max(counts) * np.dtype(array.dtype).itemsize):
        return direct.allgather(group, array, shape, counts, name)
    sent = [max(count, 1) for count in counts]
    check_whole_size("allgather", sum(sent) * np.dtype(array.dtype).itemsize)
    output = OutputBuffer(mx.nd.empty(sum(sent), array.context, array.dtype))
    group.allgather_into(flat_copy(array, sent[group.rank]), output, name)
    group.wait(output.array, name)
    return _without_padding(output.array, counts, sent).reshape(shape)


def reducescatter(group: Group, array: NDArray, name: str, op: str) -> NDArray:
    rows, width = array.shape[0], math.prod(array.shape[1:])
    check_whole_size("reducescatter", byte_size(array))
    start, stop = even_spans(rows, group.size)[group.rank]
    shape = (stop - start, *array.shape[1:])
    if array.size and direct.can_carry(group, array.context, byte_size(array) // group.size):
        return direct.reducescatter(group, array, name, op)
    if array.size:
        padded_rows = max(rows, group.size)
        matrix = flat_copy(array, padded_rows * width).reshape((padded_rows, width))
        output = OutputBuffer(mx.nd.empty((max(shape[0], 1), width), array.context, array.dtype))
        group.reducescatter_into(matrix, output, name)
        group.wait(output.array, name)
    if not math.prod(shape):
        return empty_like(array, shape)
    return (output.array / group.size if op == "mean" else output.array).reshape(shape)


def alltoall(group: Group, array: NDArray, rows: list[list[int]], name: str) -> NDArray:
    """Rank `a` sends `rows[a][b]` rows to rank `b`."""
    table = np.array(rows, dtype="int64") * math.prod(array.shape[1:])
    busiest = max(table.sum(0).max(), table.sum(1).max()) + group.size
    check_whole_size("alltoall", int(busiest) * np.dtype(array.dtype).itemsize)
    outgoing, incoming = table[group.rank].tolist(), table[:, group.rank].tolist()
    shape = (sum(counts[group.rank] for counts in rows), *array.shape[1:])
    if direct.can_carry(group, array.context, table.max() * np.dtype(array.dtype).itemsize):
        return direct.alltoall(group, array, shape, outgoing, incoming, name)
    padded = mx.nd.zeros(array.size + group.size, array.context, array.dtype)
    flat = flat_copy(array, max(array.size, 1))
    for rank, (start, stop) in enumerate(end_to_end(outgoing)):
        if start < stop:
            flat[start:stop].copyto(padded[start + rank : stop + rank])
    received = group.alltoall(padded, [count + 1 for count in outgoing], name)
    if not math.prod(shape):
        return empty_like(array, shape)
    return _without_padding(received, incoming, [count + 1 for count in incoming]).reshape(shape)


def _without_padding(flat: NDArray, counts: list[int], padded: list[int]) -> NDArray:
    if counts == padded:
        return flat
    exact = mx.nd.empty(sum(counts), flat.context, flat.dtype)
    for (start, stop), (source, _) in zip(end_to_end(counts), end_to_end(padded)):
        if start < stop:
            flat[source : source + stop - start].copyto(exact[start:stop])
    return exact
