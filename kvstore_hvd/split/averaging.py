"""Replaces arrays by their means over the ranks, in the order of MXNet's engine.

The arrays pass through a few buffers that fit a cache. Those lie in the host's shared memory, or
else go by Horovod's allreduce. Nothing is waited for, and whatever reads an array next gets the
mean.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm.group import Group
from kvstore_hvd.job import host
from kvstore_hvd.native import arena
from kvstore_hvd.native.packing import Copies, Copy
from kvstore_hvd.native.passes import Pass, Piece, Sum

_BUFFERS = 3  # so that filling, summing and emptying can overlap


class _Buffer:
    """One flat array on each rank."""

    def __init__(
        self, group: Group, neighbours: host.Host | None, context: mx.Context, dtype: str, name: str
    ) -> None:
        self._group, self._host, self._name = group, neighbours, name
        self.length = devices.sizes(context).bucket // np.dtype(dtype).itemsize
        self._terms: list[NDArray] = []
        if neighbours and devices.is_host(context):
            form = arena.Form((self.length,), np.dtype(dtype))
            self._terms = neighbours.joint([form] * neighbours.team.size)
            self.array = self._terms[neighbours.team.rank]
        else:
            self.array = mx.nd.zeros(self.length, context, dtype)

    def average(self, length: int) -> None:
        """Of its first elements."""
        group, used = self._group, self.array[:length]
        if not (self._host and self._terms):
            group.allreduce(used, self._name)
            used /= group.size
            return
        team, leaders = self._host.team, self._host.leaders
        summing = Pass([Piece(self.array, length)], team, [self._terms])
        group.record(self._name, "shared memory", length * np.dtype(used.dtype).itemsize)
        if group.one_host:
            summing.sum(Sum(team.size, team.size, 1 / group.size))
            return
        summing.sum(Sum(team.size, 1, 1 / group.size))
        if leaders:
            leaders.allreduce(used, self._name)
        summing.sum(Sum(1, team.size, 1))


class Averager:
    """All ranks give it arrays of the same forms, in the same order."""

    def __init__(self, group: Group, shares_memory: bool) -> None:
        self._group = group
        found = host.connect(group) if shares_memory else None
        self._host = found if isinstance(found, host.Host) else None
        self._buffers: dict[tuple[mx.Context, str], Iterator[_Buffer]] = {}

    @mxcompat.untracked()
    def average(self, arrays: Sequence[NDArray]) -> None:
        by_kind = collections.defaultdict(list)
        for array in arrays:
            if array.stype != "default":
                self._average_rows(array)
            elif array.size:
                context = mx.cpu() if devices.is_host(array.context) else array.context
                by_kind[context, dtype_name(array)].append(mxcompat.legacy(array))
        for kind, found in by_kind.items():
            if kind not in self._buffers:
                names = (f"means {len(self._buffers)}.{n}" for n in range(_BUFFERS))
                buffers = [_Buffer(self._group, self._host, *kind, name) for name in names]
                self._buffers[kind] = itertools.cycle(buffers)
            self._average_dense(found, self._buffers[kind])

    def _average_dense(self, arrays: list[NDArray], buffers: Iterator[_Buffer]) -> None:
        waiting = collections.deque((array, 0, array.size) for array in arrays)
        while waiting:
            buffer, inward, used = next(buffers), [], 0
            while waiting and used < buffer.length:
                array, start, stop = waiting.popleft()
                length = min(stop - start, buffer.length - used)
                if start + length < stop:
                    waiting.appendleft((array, start + length, stop))
                inward.append(Copy(array, buffer.array, length, start, used))
                used += length
            Copies(inward).run()
            buffer.average(used)
            Copies([_backward(copy) for copy in inward]).run()

    def _average_rows(self, gradient: Any) -> None:
        """Keeps every rank's rows, since a lazy update treats a row of zeros unlike none."""
        own = gradient.indices.asnumpy(), gradient.data.asnumpy()
        indices, rows = map(np.concatenate, zip(*self._group.gather_objects(own)))
        union, places = np.unique(indices, return_inverse=True)
        if union.size:
            sums = np.zeros((union.size, *gradient.shape[1:]), gradient.dtype)
            np.add.at(sums, places, rows)
            means = sums / self._group.size, union
            mx.nd.sparse.row_sparse_array(means, gradient.shape, gradient.context).copyto(gradient)


def _backward(copy: Copy) -> Copy:
    source: Any = copy.source
    return Copy(copy.target, source, copy.length, copy.target_offset, copy.source_offset)
