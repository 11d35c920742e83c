"""Blocking collectives on small arrays, in which every rank sends straight to every other.

Horovod would make each wait for its next cycle. MPI's own collectives are matched by their order,
which threads cannot keep, and add in an order of their own. Here every rank combines the ranks'
parts in rank order, as docs/reference.md promises, so all get the same bits in every run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.arrays import empty_like
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.plans.layout import end_to_end, even_spans

_MOST_RANKS = 16
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}


def can_carry(group: Group, context: mx.Context, size: int) -> bool:
    """Whether so many bytes can go straight from one rank to another."""
    on_cpu = devices.is_host(context)
    return on_cpu and 1 < group.size <= _MOST_RANKS and bool(group.messenger_for(size))


def allreduce(group: Group, array: NDArray, name: str, op: str) -> NDArray:
    values = _values(array)
    return _reduce(group, [values] * group.size, values.nbytes, array, array.shape, name, op)


def reducescatter(group: Group, array: NDArray, name: str, op: str) -> NDArray:
    values, row = _values(array), array.shape[1:]
    spans, width = even_spans(len(array), group.size), math.prod(row)
    parts = [values[start * width : stop * width] for start, stop in spans]
    shape = (len(parts[group.rank]) // width, *row)
    return _reduce(group, parts, values.nbytes, array, shape, name, op)


def allgather(
    group: Group, array: NDArray, shape: tuple[int, ...], counts: Sequence[int], name: str
) -> NDArray:
    values = _values(array)
    return _join(group, [values] * group.size, values.nbytes, array, shape, counts, name)


def alltoall(
    group: Group,
    array: NDArray,
    shape: tuple[int, ...],
    outgoing: Sequence[int],
    incoming: Sequence[int],
    name: str,
) -> NDArray:
    values = _values(array)
    parts = [values[start:stop] for start, stop in end_to_end(outgoing)]
    return _join(group, parts, values.nbytes, array, shape, incoming, name)


def _reduce(
    group: Group,
    outgoing: Sequence[np.ndarray],
    sent: int,
    model: NDArray,
    shape: tuple[int, ...],
    name: str,
    op: str,
) -> NDArray:
    own = outgoing[group.rank]
    result, total = _output(model, shape)
    # The first part that is not this rank's own can arrive where the result will be.
    first_other = 1 if group.rank == 0 else 0
    parts = [
        own if rank == group.rank else total if rank == first_other else np.empty_like(own)
        for rank in range(group.size)
    ]
    _exchange(group, outgoing, parts, name, sent)
    with np.errstate(all="ignore"):  # an infinity is a value like any other
        _UFUNCS[op](parts[0], parts[1], out=total)
        for part in parts[2:]:
            _UFUNCS[op](total, part, out=total)
        if op == "mean":
            total /= group.size
    return result


def _join(
    group: Group,
    outgoing: Sequence[np.ndarray],
    sent: int,
    model: NDArray,
    shape: tuple[int, ...],
    counts: Sequence[int],
    name: str,
) -> NDArray:
    result, memory = _output(model, shape)
    parts = [memory[start:stop] for start, stop in end_to_end(counts)]
    parts[group.rank][:] = outgoing[group.rank]
    _exchange(group, outgoing, parts, name, sent)
    return result


def _exchange(
    group: Group,
    outgoing: Sequence[np.ndarray],
    incoming: Sequence[np.ndarray],
    name: str,
    sent: int,
) -> None:
    """Sends each other rank its one of `outgoing`, and fills its one of `incoming`."""
    messenger, name = group.start_message(name, sent)
    peers = [rank for rank in range(group.size) if rank != group.rank]
    requests = [one for rank in peers for one in messenger.send(outgoing[rank], rank, name)]
    try:
        messenger.receive({rank: incoming[rank] for rank in peers}, name)
    finally:
        messenger.finish(requests, name)


def _values(array: NDArray) -> np.ndarray:
    """A copy, since the array itself may be in an MKLDNN layout, or about to get one."""
    return array.asnumpy().reshape(-1) if array.size else np.empty(0, array.dtype)


def _output(model: NDArray, shape: tuple[int, ...]) -> tuple[NDArray, np.ndarray]:
    if not math.prod(shape):
        return empty_like(model, shape), np.empty(0, model.dtype)
    array, memory = HostArray.empty(shape, model.dtype, model.context)
    return array, memory.reshape(-1)
