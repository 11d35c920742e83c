"""Carries a codec's messages, for buckets and the store's keys alike."""

from __future__ import annotations

from collections.abc import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.reduce.codecs.base import Exchange, Gather, Shape, Sum
from kvstore_hvd.reduce.codecs.fp16 import Fp16
from kvstore_hvd.reduce.half_sum import HalfSum


class EncodedSum:
    """Sums one flat buffer in place, by carrying its codec's messages over a group."""

    def __init__(
        self,
        group: Group,
        name: str,
        flat: NDArray,
        shapes: Sequence[Shape],
        compression: Compression,
        lasting: bool = False,
    ) -> None:
        """A `lasting` one serves many steps. It may keep buffers whose release has to wait."""
        self.codec = compression.codec(flat, shapes, group.size)
        self._group, self._name = group, name
        self._may_add = lasting and isinstance(self.codec, Fp16)
        self._outputs: dict[str, OutputBuffer] = {}
        self._counts: dict[str, NDArray] = {}
        self._half_sum: HalfSum | None = None

    def start(self, priority: int = 0) -> None:
        """Asynchronous: any later read of the buffer sees the sum."""
        for message in self.codec.messages():
            name = self._name + message.suffix
            if self._may_add and HalfSum.pays(self._group, message.array):
                self._half_sum = self._half_sum or HalfSum(self._group, message.array, name)
                self._half_sum.start()
            elif isinstance(message, Sum):
                self._group.allreduce(message.array, name, priority=priority)
            elif isinstance(message, Gather):
                self._group.allgather_into(message.array, self._output(message), name)
            else:
                self._exchange(message, name)

    def _exchange(self, message: Exchange, name: str) -> None:
        array, ranks = message.array, self._group.size
        if name not in self._counts:
            self._counts[name] = mx.nd.array([array.size // ranks] * ranks, mx.cpu(), "int32")
        sent = byte_size(array) // ranks * (ranks - 1)
        self._group.alltoall_into(array, self._counts[name], self._output(message), name, sent)

    def _output(self, message: Gather | Exchange) -> OutputBuffer:
        if message.suffix not in self._outputs:
            self._outputs[message.suffix] = OutputBuffer(message.output)
        return self._outputs[message.suffix]
