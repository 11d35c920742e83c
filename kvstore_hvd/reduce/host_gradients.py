"""Maps the gradients of a host's other ranks into this process.

Gradients are born in shared memory, so the ranks of a host can read each other's where they lie.
The reducer in reducers/shared_memory.py and the update in optim/partitions/host_shard.py both do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.handshake import failing_together
from kvstore_hvd.job.host import Host
from kvstore_hvd.native import arena
from kvstore_hvd.native.passes import accepts
from kvstore_hvd.params.param import Param
from kvstore_hvd.reduce.buckets import Bucket

Addresses = dict[int, Any]  # of one rank's gradients, by key; None for those born elsewhere


def can_sum(array: NDArray) -> bool:
    floats = np.float32, np.float16, np.float64
    return any(accepts(array, dtype) for dtype in floats) and all(array.shape)


class HostGradients:
    """One model's gradients on all ranks of this host."""

    def __init__(self, group: Group, host: Host) -> None:
        self._group = group
        self._use(host)
        # By key, the gradient of each of the host's ranks. The dict is replaced whenever a pass
        # that was planned on it is out of date.
        self.terms: dict[int, list[NDArray]] = {}
        self.buckets: set[Bucket] = set()  # those whose gradients are all there
        self.refused: dict[Bucket, str] = {}  # the others, with the reason

    def follow_thread(self) -> None:
        """A collective call once a Trainer that the main thread has made is stepped by another."""
        if self.host.is_common and self._group.channel.is_threaded:
            self._use(Host(self._group))
            self.terms = dict(self.terms)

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
        self.buckets = set(buckets) - set(self.refused)

    def _use(self, host: Host) -> None:
        self.host = host
        self.leaders = host.leaders and host.leaders.with_traffic(self._group.traffic)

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
