"""Replaces arrays by their means over the ranks, in the order of MXNet's engine.

On one host, gradients that were born in shared memory are summed where they lie. Other arrays pass
through a few buffers that fit a cache. Those lie in the host's shared memory, or else go by
Horovod's allreduce. Nothing is waited for, and whatever reads an array next gets the mean.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import RowSparseNDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.arrays import byte_size, dtype_name
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.handshake import failing_together
from kvstore_hvd.job import host
from kvstore_hvd.native import arena
from kvstore_hvd.native.packing import Copies, Copy
from kvstore_hvd.native.passes import Pass, Piece, Sum

_BUFFERS = 3  # so that filling, summing and emptying can overlap
_KEPT_PASSES = 8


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


class _InPlace:
    """Passes over the gradients of a host's ranks. A pass is known by the addresses of this rank's
    arrays, and by a number that shows whether the other ranks mean the same one."""

    def __init__(self, group: Group, neighbours: host.Host) -> None:
        self._group, self._team = group, neighbours.team
        self._numbers = itertools.count(1)
        self._passes: dict[Hashable, tuple[int, Pass | None]] = {}
        self.is_outdated = False

    def average(self, arrays: list[NDArray]) -> bool:
        """A collective call. Does nothing unless all ranks' arrays are in shared memory."""
        group, addresses = self._group, tuple(map(arena.locate, arrays))
        if self.is_outdated:
            self._passes, self.is_outdated = {}, False
        key = addresses, tuple(array.size for array in arrays)
        number, summing = self._passes.pop(key, (0, None))
        if 0 in (numbers := set(group.gather_counts(number))) or len(numbers) > 1:
            number, summing = next(self._numbers), self._plan(arrays, addresses)
        self._passes[key] = number, summing
        if len(self._passes) > _KEPT_PASSES:
            del self._passes[next(iter(self._passes))]
        if summing:
            group.record("means", "shared memory", sum(map(byte_size, arrays)))
            summing.sum(Sum(group.size, group.size, 1 / group.size))
        return summing is not None

    def _plan(self, arrays: list[NDArray], own: Sequence[arena.Address | None]) -> Pass | None:
        everyones: list[Any] = self._group.gather_objects(own)
        if any(None in addresses or len(set(addresses)) < len(arrays) for addresses in everyones):
            return None
        try:
            with failing_together(self._group):
                terms = [
                    [arena.attach(address, arena.Form.of(array)) for address in addresses]
                    for array, *addresses in zip(arrays, *everyones)
                ]
        except OSError:
            return None
        return Pass([Piece(array, array.size) for array in arrays], self._team, terms)


class Averager:
    """All ranks give it arrays of the same forms, in the same order."""

    def __init__(self, group: Group, shares_memory: bool) -> None:
        self._group = group
        found = host.connect(group) if shares_memory else None
        self._host = found if isinstance(found, host.Host) else None
        self._buffers: dict[tuple[mx.Context, str], Iterator[_Buffer]] = {}
        self._in_place = _InPlace(group, self._host) if self._host and group.one_host else None

    def forget(self) -> None:
        """Soon lets go of the arrays that it has seen. One rank may call this alone."""
        if self._in_place:
            self._in_place.is_outdated = True

    @mxcompat.untracked()
    def average(self, arrays: Sequence[NDArray]) -> None:
        by_kind = collections.defaultdict(list)
        for array in arrays:
            if array.stype != "default":
                self._average_rows(mxcompat.with_rows(array))
            elif array.size:
                context = mx.cpu() if devices.is_host(array.context) else array.context
                by_kind[context, dtype_name(array)].append(mxcompat.legacy(array))
        for kind, found in by_kind.items():
            if self._in_place and devices.is_host(kind[0]) and self._in_place.average(found):
                continue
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

    def _average_rows(self, gradient: RowSparseNDArray) -> None:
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
