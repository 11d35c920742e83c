"""Ranks on one host read each other's gradients where they lie, and each sums a part.

Across hosts there are three stages: into each host's first rank, among those ranks by Horovod's
allreduce, and out to the rest. So a host sends one model's worth, whatever its number of ranks.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.handshake import failing_together
from kvstore_hvd.job.host import Host
from kvstore_hvd.native import arena, clock
from kvstore_hvd.native.passes import Pass, Piece, Sum, accepts
from kvstore_hvd.params.param import Param
from kvstore_hvd.reduce.buckets import Bucket
from kvstore_hvd.reduce.reducers.base import Reducer

Addresses = dict[int, Any]  # of one rank's gradients, by key; None for those born elsewhere


def can_sum(array: NDArray) -> bool:
    floats = np.float32, np.float16, np.float64
    return any(accepts(array, dtype) for dtype in floats) and all(array.shape)


class SharedMemory(Reducer):
    """Leaves the whole sum in every rank's gradients. The last stage waits for `finish`, unless
    an update takes it over, to do both in one pass."""

    starts_early = False

    def __init__(self, group: Group, average: bool, host: Host, name: str) -> None:
        super().__init__(group, average)
        self._use(host)
        # By key, the gradient of each of the host's ranks. It is replaced whenever one has moved.
        self.terms: dict[int, list[NDArray]] = {}
        self.refused: dict[Bucket, str] = {}  # with the reason
        self._name = name
        self._taken: set[Bucket] = set()
        self._unfinished: list[Bucket] = []
        self._passes: dict[Bucket, tuple[list[object], Pass]] = {}
        size, scale = host.team.size, 1 / group.size if average else 1
        self._inward = Sum(size, 1, scale)
        self._last = Sum(size, size, scale) if group.one_host else Sum(1, size, 1)

    def follow_thread(self) -> None:
        """A collective call once a Trainer that the main thread has made is stepped by another."""
        if self.host.is_common and self._group.channel.is_threaded:
            self._use(Host(self._group))
            self.terms, self._passes = dict(self.terms), {}  # so that every pass is planned anew

    def _use(self, host: Host) -> None:
        self.host = host
        self._leaders = host.leaders and host.leaders.with_traffic(self._group.traffic)

    def takes(self, bucket: Bucket) -> bool:
        return bucket in self._taken

    def connect(self, buckets: Sequence[Bucket]) -> None:
        """A collective call, for when any rank has new gradient arrays. A bucket that has once
        been refused stays so, since another rank may have started its allreduce already."""
        self.refused = {b: self.refused[b] for b in buckets if b in self.refused}
        params = {b: [s.param for s in b.slots if s.param.trainable] for b in buckets}
        own = {p.key: arena.locate(p.grads()[0]) for bucket in buckets for p in params[bucket]}
        everyones = self._group.gather_objects(own)
        for bucket in buckets:
            if reason := self._obstacle(bucket, params[bucket], everyones):
                self.refused.setdefault(bucket, reason)
        taken = [bucket for bucket in buckets if bucket not in self.refused]
        try:
            with failing_together(self._group):
                self.terms = {p.key: self._attach(p, everyones) for b in taken for p in params[b]}
        except OSError as error:
            self.terms = {}
            self.refused.update(dict.fromkeys(taken, f"a gradient cannot be mapped ({error})"))
        self._taken, self._passes = set(buckets) - set(self.refused), {}

    def start(self, buckets: Sequence[Bucket]) -> None:
        self.follow_thread()
        self._group.record(self._name, "shared memory", sum(bucket.bytes for bucket in buckets))
        self._unfinished += buckets
        for index, bucket in enumerate(() if self._group.one_host else buckets):
            self._pass([bucket]).sum(self._inward)
            if self._leaders:
                flat, is_last = bucket.pack(), bucket is buckets[-1]
                span = clock.Span("hosts", "sum", flat, clock.SUMS) if is_last else None
                self._leaders.allreduce(flat, bucket.name, priority=-index)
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
        # Across hosts, one bucket is passed on while the next still travels.
        for some in [buckets] if self._group.one_host else [[bucket] for bucket in buckets]:
            if some:
                self._pass(some).sum(self._last)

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
                    terms.append(self.terms[slot.param.key])
        self._passes[buckets[0]] = situation, Pass(pieces, self.host.team, terms)
        return self._passes[buckets[0]][1]

    def _obstacle(
        self, bucket: Bucket, params: Sequence[Param], everyones: Sequence[Addresses]
    ) -> str | None:
        if bucket.compression.type != "none":
            return "it is compressed"
        if params and not can_sum(params[0].grads()[0]):
            return f"'{params[0].label}' is not an array of floats on a CPU"
        for rank, found in enumerate(everyones):
            has_neighbours = self._group.hosts.count(self._group.hosts[rank]) > 1
            for param in params:
                if found[param.key] is None and has_neighbours:
                    return (
                        f"the gradient of '{param.label}' was born outside shared memory on rank "
                        f"{self._group.ranks[rank]}"
                    )
        return None

    def _attach(self, param: Param, everyones: Sequence[Addresses]) -> list[NDArray]:
        own, form = param.grads()[0], arena.Form.of(param.grads()[0])
        return [
            own if rank == self._group.rank else arena.attach(everyones[rank][param.key], form)
            for rank in self.host.members
        ]
