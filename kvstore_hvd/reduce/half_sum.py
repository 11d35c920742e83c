"""An allreduce of float16 for Gloo, whose own adds one element at a time. That takes as long as a
link of 1 Gbit/s needs to carry them."""

from __future__ import annotations

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.comm.process_set import MAX_WHOLE_BYTES
from kvstore_hvd.native import codecs as native
from kvstore_hvd.plans.layout import even_spans

# Below this, a second collective costs more than the slow additions.
_LEAST_BYTES = 128 << 10


class HalfSum:
    """Each rank gets its part of all ranks' arrays and adds them, and all gather the sums. The
    network carries the bytes of an allreduce."""

    def __init__(self, group: Group, array: NDArray, name: str) -> None:
        counts = [stop - start for start, stop in even_spans(array.size, group.size)]
        share = counts[group.rank]
        self._group, self._name = group, name
        self._counts = mx.nd.array(counts, mx.cpu(), "int32")
        self._sent = (array.size - share) * 2
        self._parts = OutputBuffer(mx.nd.empty(share * group.size, array.context, "float16"))
        self._own = mx.nd.empty(share, array.context, "float16")
        self._whole = OutputBuffer(array)

    @staticmethod
    def pays(group: Group, array: NDArray) -> bool:
        return group.adds_slowly(array) and _LEAST_BYTES <= byte_size(array) <= MAX_WHOLE_BYTES

    def start(self) -> None:
        """In place and asynchronous."""
        group, name = self._group, self._name
        group.alltoall_into(self._whole.array, self._counts, self._parts, name, self._sent)
        native.add_halves(self._parts.array, group.size, self._own)
        group.allgather_into(self._own, self._whole, name)
