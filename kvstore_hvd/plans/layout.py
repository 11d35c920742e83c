"""Which tensors share a buffer, and which rank or stage gets what."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Sequence

Span = tuple[int, int]


def aligned(lengths: Sequence[int], unit: int) -> list[Span]:
    """Like `end_to_end`, but each span starts at a multiple of `unit`."""
    rooms = end_to_end([-(-length // unit) * unit for length in lengths])
    return [(start, start + length) for (start, _), length in zip(rooms, lengths)]


def fill_buckets(sizes: Sequence[int], kinds: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Groups indices, in order, into buckets of one kind. Only a lone item may exceed `limit`."""
    buckets: list[list[int]] = []
    unfinished: dict[Hashable, tuple[list[int], int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds)):
        bucket, used = unfinished.get(kind, ([], 0))
        if not bucket or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        unfinished[kind] = bucket, used + size
    return buckets


def end_to_end(sizes: Sequence[int]) -> list[Span]:
    stops = list(itertools.accumulate(sizes))
    return list(zip([0, *stops], stops))


def even_spans(total: int, parts: int) -> list[Span]:
    """The first `total % parts` parts get one more, as in Horovod's reduce-scatter."""
    return end_to_end([total // parts + (part < total % parts) for part in range(parts)])


def overlap(first: Span, second: Span) -> Span | None:
    start, stop = max(first[0], second[0]), min(first[1], second[1])
    return (start, stop) if start < stop else None


def assign_owners(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """Gives each item, largest first, to the rank with the least load so far."""
    loads = list(loads)
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def balance_stages(costs: Sequence[int], stages: int) -> list[int]:
    """How many consecutive blocks each stage gets, so that the dearest stage is cheapest."""
    sums = [0, *itertools.accumulate(costs)]

    def cut(limit: int) -> list[int]:
        stops = [0]
        for later_stages in reversed(range(stages)):
            stop = bisect.bisect_right(sums, sums[stops[-1]] + limit) - 1
            stops.append(min(stop, len(costs) - later_stages))
        return stops

    low, high = max(costs), sums[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cut(middle)[-1] == len(costs) else (middle + 1, high)
    stops = cut(low)
    return [stop - start for start, stop in zip(stops, stops[1:])]


def consecutive_runs(sizes: Sequence[int], limit: int) -> list[Span]:
    """Cuts the items into runs of about `limit`. An item far below that, such as a bias, stays with
    the one before it."""
    runs: list[Span] = []
    total = 0
    for index, size in enumerate(sizes):
        follows_large = size < limit / 64 and total < 2 * sizes[runs[-1][0]] if runs else False
        if runs and (total + size <= limit or follows_large):
            runs[-1], total = (runs[-1][0], index + 1), total + size
        else:
            runs.append((index, index + 1))
            total = size
    return runs
