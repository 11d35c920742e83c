"""Horovod's allreduce: the way that always works."""

from __future__ import annotations

from collections.abc import Sequence

from kvstore_hvd.reduce.buckets import Bucket
from kvstore_hvd.reduce.reducers.base import Reducer
from kvstore_hvd.reduce.sending import Sending


class Allreduce(Reducer[Bucket]):
    """Leaves the whole sum in every rank's gradients. Each bucket travels in its codec's form."""

    starts_early = True

    def start(self, buckets: Sequence[Bucket]) -> None:
        sending = Sending(self._group, len(buckets))
        for index, bucket in enumerate(buckets):
            flat = bucket.pack()
            # Dividing first keeps a sum of float16 from overflowing. But a threshold applies to
            # the gradient itself, and what is sent for it does not shrink with the gradient.
            divides_last = bucket.compression.has_threshold
            if self._average and not divides_last:
                flat /= self._group.size
            with sending.turn(bucket, flat):
                bucket.start_sum(priority=-index)
            if self._average and divides_last:
                flat /= self._group.size
            bucket.unpack()
            bucket.holds_sum = True
