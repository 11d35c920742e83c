"""Which of a step's buckets go through a gate on their way to other hosts."""

from __future__ import annotations

import contextlib

from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.comm.group import Group
from kvstore_hvd.native.gate import Gate
from kvstore_hvd.reduce.buckets import Bucket


class Sending:
    """The sums of one step, over `group`."""

    def __init__(self, group: Group, buckets: int) -> None:
        has_choice = group.rank == 0 and not group.one_host and buckets > 2
        self._gate = Gate(devices.HOST.bucket) if has_choice else None

    def turn(self, bucket: Bucket, flat: NDArray) -> contextlib.AbstractContextManager[None]:
        """A compressor that keeps a residual sends too little for the order to matter."""
        on_host = devices.is_host(bucket.slots[0].context)
        if self._gate and on_host and not bucket.compression.keeps_residuals:
            return self._gate.passing(flat, bucket.bytes, bucket.depth)
        return contextlib.nullcontext()
