"""Collectives over some ranks, with no word of who carries them.

A Group is built in three layers. Endpoint knows the ranks and the back ends, ArrayCollectives
queues collectives on arrays, and this module adds those on Python's numbers and objects. These are
waited for, so they go by the messenger if the job has one and they are small, and else as arrays.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.array_collectives import ArrayCollectives, OutputBuffer
from kvstore_hvd.comm.endpoint import Traffic
from kvstore_hvd.comm.process_set import check_whole_size
from kvstore_hvd.mxcompat import pickling
from kvstore_hvd.native import clock
from kvstore_hvd.plans.layout import end_to_end

__all__ = ["Group", "OutputBuffer", "Traffic"]

Value = TypeVar("Value")


class Group(ArrayCollectives):
    """Some of the job's ranks, and all that they can do together."""

    def sum_numbers(
        self,
        numbers: Sequence[float] | np.ndarray,
        name: str,
        meanwhile: Callable[[], None] | None = None,
        op: str = "Sum",
    ) -> np.ndarray:
        """Blocks, but not behind MXNet's computations: the numbers pass through no operator."""
        own = np.array(numbers, dtype="float64")
        if self.size == 1:
            return own
        if messenger := self.messenger_for(own.nbytes):
            label = self.record(name, "message", own.nbytes)
            if meanwhile:
                meanwhile()
            table = np.frombuffer(messenger.gather(own.tobytes(), label)).reshape(self.size, -1)
            return (np.maximum if op == "Max" else np.add).reduce(table)
        with self.scratch.borrow("numbers", own.shape, own.dtype) as host:
            host.memory[:] = own
            self.allreduce(host.array, name, op)
            if meanwhile:
                meanwhile()
            start = time.monotonic()
            self.wait(host.array, name)
            clock.note_wait(start)
            return host.memory.copy()

    def gather_counts(self, count: int, prefix: str = "") -> list[int]:
        one_hot = np.zeros(self.size)
        one_hot[self.rank] = count
        return [int(count) for count in self.sum_numbers(one_hot, f"{prefix}lengths")]

    def wait_for_all(self) -> None:
        """For ranks that a header has shown to be in the same call."""
        self.gather_counts(0)

    def gather_objects(self, value: Value, prefix: str = "") -> list[Value]:
        if self.size == 1:
            return [value]
        data = pickling.dumps(value)
        lengths = self.gather_counts(len(data), prefix)
        if parts := self._gather_small(data, max(lengths), f"{prefix}objects"):
            return [pickle.loads(part) for part in parts]
        check_whole_size("Gathering these objects", sum(lengths))
        gathered = self.allgather(_from_bytes(data), f"{prefix}objects").asnumpy()
        return [pickle.loads(gathered[start:stop].data) for start, stop in end_to_end(lengths)]

    def broadcast_object(self, value: object, root: int, prefix: str = "") -> Any:
        data = pickling.dumps(value) if root == self.rank else b""
        length = self.gather_counts(len(data), prefix)[root]
        if parts := self._gather_small(data, length, f"{prefix}object"):
            return pickle.loads(parts[root])
        check_whole_size("Broadcasting this object", length)
        flat = _from_bytes(data) if data else mx.nd.empty(length, mx.cpu(), "uint8")
        self.broadcast(flat, root, f"{prefix}object")
        self.wait(flat, f"{prefix}object")
        return pickle.loads(flat.asnumpy().data)

    def _gather_small(self, data: bytes, length: int, name: str) -> list[bytes] | None:
        """Each rank's data, padded to `length`, unless that is too much for the messenger."""
        if self.size == 1:
            return [data]
        if not self.messenger_for(length):
            return None
        messenger, label = self.start_message(name, len(data))
        parts = messenger.gather(data.ljust(length), label)
        return [parts[start : start + length] for start in range(0, len(parts), length)]


def _from_bytes(data: bytes) -> NDArray:
    return mx.nd.array(np.frombuffer(data, "uint8"), mx.cpu(), "uint8")
