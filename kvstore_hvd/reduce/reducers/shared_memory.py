"""Ranks on one host read each other's gradients where they lie, and each sums a part.

Across hosts there are three stages: into each host's first rank, among those ranks by Horovod's
allreduce, and out to the rest. So a host sends one model's worth, whatever its number of ranks.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from kvstore_hvd.comm.group import Group
from kvstore_hvd.native import clock
from kvstore_hvd.native.passes import Pass, Piece, Sum
from kvstore_hvd.reduce.buckets import Bucket, in_forward_order
from kvstore_hvd.reduce.host_gradients import HostGradients
from kvstore_hvd.reduce.reducers.base import Reducer
from kvstore_hvd.reduce.sending import Sending


class SharedMemory(Reducer[Bucket]):
    """Leaves the whole sum in every rank's gradients. The last stage waits for `finish`, unless
    the step hands it over to the update, which does both in one pass."""

    def __init__(self, group: Group, average: bool, name: str, shared: HostGradients) -> None:
        super().__init__(group, average, name)
        self._shared = shared
        self._unfinished: list[Bucket] = []
        self._passes: dict[Bucket, tuple[list[object], Pass]] = {}
        self._planned_on = shared.terms
        size, scale = shared.host.team.size, 1 / group.size if average else 1
        self._inward = Sum(size, 1, scale)
        self._last = Sum(size, size, scale) if group.one_host else Sum(1, size, 1)

    def takes(self, bucket: Bucket) -> bool:
        return bucket in self._shared.buckets

    def start(self, buckets: Sequence[Bucket]) -> None:
        if self._planned_on is not self._shared.terms:
            self._planned_on, self._passes = self._shared.terms, {}
        size = sum(bucket.bytes for bucket in buckets)
        self._group.record(f"{self._name}.buckets", "shared memory", size)
        self._unfinished += buckets
        if self._group.one_host:
            return
        leaders = self._shared.leaders
        sending = leaders and Sending(leaders, len(buckets))
        for index, bucket in enumerate(buckets):
            self._pass([bucket]).sum(self._inward)
            if leaders and sending:
                flat, is_last = bucket.pack(), bucket is buckets[-1]
                span = clock.Span("hosts", "sum", flat, clock.SUMS) if is_last else None
                with sending.turn(bucket, flat):
                    leaders.allreduce(flat, bucket.name, priority=-index)
                if span:
                    span.end(flat)
                bucket.unpack()

    def hand_over(self, buckets: Sequence[Bucket]) -> Sum | None:
        """The last stage of these buckets' sum, for the caller to do, if it is still to be done."""
        rest = set(self._unfinished).difference(buckets)
        if len(rest) + len(buckets) != len(self._unfinished):
            return None
        self._unfinished = [bucket for bucket in self._unfinished if bucket in rest]
        return self._last

    def finish(self) -> None:
        buckets, self._unfinished = self._unfinished, []
        if buckets and self._group.one_host:
            self._pass(buckets).sum(self._last)
            return
        for bucket in in_forward_order(buckets):  # one is passed on while the next still travels
            self._pass([bucket]).sum(self._last)

    def _pass(self, buckets: Sequence[Bucket]) -> Pass:
        situation: list[object] = [bucket.gradients for bucket in buckets]
        known, found = self._passes.get(buckets[0], ([], None))
        if found and len(known) == len(situation) and all(map(operator.is_, known, situation)):
            return found
        pieces, terms = [], []
        for bucket in buckets:
            for slot, gradient in zip(bucket.slots, bucket.gradients):
                if gradient is not None:
                    pieces.append(Piece(gradient, slot.span[1] - slot.span[0]))
                    terms.append(self._shared.terms[slot.param.key])
        self._passes[buckets[0]] = situation, Pass(pieces, self._shared.host.team, terms)
        return self._passes[buckets[0]][1]
