"""Measures the ranks' speeds, so that a faster rank gets more of each batch.

A step takes equally long on all ranks, since the fast ones wait. So a rank times a *lap*, which
leaves out the sums and the joining of outputs: under --split a forward pass, and with a
DistributedLoader all from the loading of its part to its gradients. Python only queues that work,
so the ends of a lap are Stamps that the engine takes when some arrays are ready. What the rank
waits for others in between, as in a BatchNorm, is taken off. Nothing here waits for the engine.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.native import clock
from kvstore_hvd.native.clock import Stamp
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.plans.shares import Shares, Work
from kvstore_hvd.process import log

_BATCHES_PER_REVIEW = 4
_MOST_STAMPS = 8  # at each end of a lap

# Those of the loaders, whose laps the next step ends.
awaiting_step: weakref.WeakSet[Balancer] = weakref.WeakSet()


class _Lap(NamedTuple):
    """Each end is the latest of its stamps."""

    samples: int
    start: list[Stamp]
    stop: list[Stamp]
    waits: list[tuple[float, float]]  # Python's, while it queued the lap

    def seconds(self) -> float:
        """0 if it has not ended."""
        starts, stops = ([stamp.read() for stamp in end] for end in (self.start, self.stop))
        if any(math.isnan(moment.time) for moment in starts + stops):
            return 0
        start, stop = max(starts), max(stops)
        # Before the start, the engine was still busy with the last step.
        waited = sum(end - max(begin, start.time) for begin, end in self.waits if end > start.time)
        return stop.time - start.time - (stop.stalled - start.stalled) - waited


class Balancer:
    """Divides batches into `parts`. On a Mesh, several ranks of the group have the same `part`.
    Unless it `is_on`, the parts are even, and it measures and sends nothing."""

    def __init__(self, group: Group, part: int, parts: int, is_on: bool) -> None:
        self.is_on = is_on and parts > 1
        self._group, self._part, self._shares = group, part, Shares(parts)
        self._batches = 0
        self._start: list[Stamp] = []
        self._queued_at = 0.0  # of those stamps
        self._laps: list[_Lap] = []
        self._samples = 0  # of the loader's latest part
        self._gradients: Sequence[NDArray] = ()  # of the step that has ended the latest lap

    def spans(self, total: int) -> Sequence[Span]:
        return self._shares.spans(total)

    def start(self, ready: Sequence[NDArray] | None = None) -> None:
        """Begins a lap anew, once these arrays are ready, or else the last step's gradients."""
        if self.is_on:
            self._start = _stamps(self._gradients if ready is None else ready)
            self._queued_at = time.monotonic()

    def stop(self, samples: int, results: Sequence[NDArray]) -> None:
        start, self._start = self._start, []
        if start and samples:
            waits = clock.waits_since(self._queued_at)
            self._laps.append(_Lap(samples, start, _stamps(results), waits))

    def stop_at_step(self, samples: int) -> None:
        if self.is_on:
            self._samples = samples
            awaiting_step.add(self)

    def stop_at(self, gradients: Sequence[NDArray]) -> None:
        self._gradients = gradients
        self.stop(self._samples, gradients)

    def count_batch(self) -> None:
        """A collective call, after which the spans may be others."""
        self._batches += 1
        if not self.is_on or self._batches % _BATCHES_PER_REVIEW:
            return
        # The latest lap may have ended on some ranks only, and all should report the same batches.
        ended, self._laps = self._laps[:-1], self._laps[-1:]
        table = np.zeros((len(self._shares.speeds), len(Work())))
        for lap in ended:
            if (seconds := lap.seconds()) > 0:
                table[self._part] += Work(1, lap.samples, seconds)
        everyones = self._group.sum_numbers(table.ravel(), "speeds", op="Max").reshape(table.shape)
        has_changed = self._shares.note([Work(*row) for row in everyones.tolist()])
        if has_changed and self._group.collective_log.verbose and self._group.rank == 0:
            speeds = self._shares.speeds
            shares = ", ".join(f"{speed / sum(speeds):.0%}" for speed in speeds)
            log.trace(f"kvstore_hvd: after {self._batches} batches, the shares become {shares}")


def before_sum(gradients: Sequence[NDArray]) -> None:
    for balancer in list(awaiting_step):
        awaiting_step.discard(balancer)
        balancer.stop_at(gradients)


def _stamps(arrays: Sequence[NDArray]) -> list[Stamp]:
    """One stamp for all the arrays would hold up the sum of each until the last was ready."""
    chosen = arrays[:: len(arrays) // _MOST_STAMPS + 1]
    return [Stamp(array) for array in chosen] or [Stamp(None)]
