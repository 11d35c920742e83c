"""A tiny model's gradients follow the header, by the same messenger.

Between hosts, the wait for Horovod's cycle would be most of such a model's step. Unlike the other
reducers of buckets this one blocks, until the backward pass has ended.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvstore_hvd import devices
from kvstore_hvd.comm.group import Group
from kvstore_hvd.reduce.buckets import Bucket, Buckets
from kvstore_hvd.reduce.reducers.base import Reducer

# What a rank may receive in a step. At 1 Gbit/s, that takes half a cycle.
_MOST_BYTES = 64 << 10


class Messages(Reducer[Bucket]):
    """Every rank gets all ranks' gradients, and adds them in the order of the ranks."""

    def __init__(self, group: Group, average: bool, name: str, buckets: Buckets) -> None:
        super().__init__(group, average, name)
        self._buckets = buckets

    def takes(self, bucket: Bucket) -> bool:
        size, group = self._buckets.bytes, self._group
        if size * (group.size - 1) > _MOST_BYTES or not group.messenger_for(size):
            return False
        return bucket.compression.type == "none" and devices.is_host(bucket.slots[0].context)

    def start(self, buckets: Sequence[Bucket]) -> None:
        flats = [bucket.pack() for bucket in buckets]
        for bucket, flat in zip(buckets, flats):
            own = flat.asnumpy()
            if self._average:  # first, which keeps a sum of float16 from overflowing
                own /= self._group.size
            messenger, label = self._group.start_message(bucket.name, own.nbytes)
            terms = np.frombuffer(messenger.gather(own.tobytes(), label), own.dtype)
            with np.errstate(all="ignore"):  # an infinity is a value like any other
                wide = np.promote_types(own.dtype, "float32")  # as in shared memory
                flat[:] = terms.reshape(self._group.size, -1).sum(0, wide).astype(own.dtype)
            bucket.unpack()
            bucket.holds_sum = True
