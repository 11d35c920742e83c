"""Horovod's reduce-scatter: half the bytes of an allreduce, for an update by flat shards."""

from __future__ import annotations

from collections.abc import Sequence

import mxnet as mx

from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.reduce.buckets import Bucket
from kvstore_hvd.reduce.reducers.base import Reducer


class ReduceScatter(Reducer[Bucket]):
    """Gives each rank the sum of its shard of a bucket. The gradients stay as they are."""

    starts_early = True

    def __init__(self, group: Group, average: bool, name: str) -> None:
        super().__init__(group, average, name)
        self._gathering: list[OutputBuffer] = []

    def start(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            flat = bucket.pack()
            if bucket.scattered is None:
                bucket.scattered = OutputBuffer(mx.nd.empty(bucket.share, flat.context, flat.dtype))
            self._group.reducescatter_into(flat, bucket.scattered, f"{bucket.name}.scatter")
            if self._average:
                shard = bucket.scattered.array[:]
                shard /= self._group.size
            bucket.holds_shard = True

    def gather(self, buckets: Sequence[Bucket]) -> None:
        """Puts the whole sum into the gradients after all. The update keeps reading the shard, so
        its bits do not depend on this."""
        self._gathering = []
        for bucket in buckets:
            if bucket.scattered and bucket.holds_shard:
                whole = OutputBuffer(bucket.pack().detach())
                self._group.allgather_into(bucket.scattered.array, whole, f"{bucket.name}.gather")
                self._gathering.append(whole)
                bucket.unpack()
