"""Collectives over some ranks, with no word of who carries them.

Arrays go by a process set, asynchronously. They must be flat buffers that the plugin owns: users'
may be 0-d, empty, sparse or in an MKLDNN layout. A name may be in flight only once, so each name
either belongs to one buffer, whose uses MXNet orders, or is waited for before it is used again.

What is waited for at once goes by the messenger, if the job has one and the data is small.
"""

from __future__ import annotations

import copy
import pickle
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.channels import Channel, Channels
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.messenger import Messenger
from kvstore_hvd.comm.process_set import ProcessSet, check_whole_size
from kvstore_hvd.mxcompat import pickling
from kvstore_hvd.mxcompat.arrays import view
from kvstore_hvd.mxcompat.scratch import Scratch
from kvstore_hvd.native import clock
from kvstore_hvd.plans.layout import end_to_end, even_spans
from kvstore_hvd.plans.stalls import HANDSHAKE, Ranks

Value = TypeVar("Value")
# What a rank may get by the messenger in one exchange. Beyond this, Horovod's cycle is the smaller
# part of the time, and its algorithms move fewer bytes.
SMALL_BYTES = 256 << 10
SMALL_BYTES_ON_ONE_HOST = 4 << 20
# In `exchange`, every rank sends to every other.
_MOST_PEERS = 16


@dataclass
class Traffic:
    """The counts that `kv.stats()` reports."""

    steps: int = 0
    collectives: int = 0
    bytes_sent: int = 0


class OutputBuffer:
    """The output of a queued gather or scatter, to which the back end holds only a raw pointer."""

    def __init__(self, array: NDArray) -> None:
        self.array = array
        # Not __del__: in a reference cycle the array could be freed first.
        weakref.finalize(self, array.wait_to_read).atexit = False


class Group:
    """Some of the job's ranks, this one among them. `rank` and every `root` count within them."""

    def __init__(
        self,
        ranks: Ranks,
        hosts: tuple[str, ...],
        collective_log: CollectiveLog,
        process_set: ProcessSet | None = None,
        messenger: Messenger | None = None,
    ) -> None:
        self.ranks, self.rank, self.size = ranks, ranks.index(collective_log.rank), len(ranks)
        self.hosts = hosts  # a label for each rank, the same for ranks on one host
        self.one_host = len(set(hosts)) == 1
        self.collective_log = collective_log
        self.traffic = Traffic()
        self.channel = Channels().own
        self.scratch = Scratch()
        self._process_set, self._messenger = process_set, messenger
        self.first_header: Callable[[Group], None] | None = None

    @classmethod
    def alone(cls) -> Group:
        """A group of one, which needs no back end."""
        return cls((0,), ("",), CollectiveLog(0))

    def __copy__(self) -> Group:
        """Not by way of pickling, which gives back the job's own group."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, object]) -> Group:
        return self

    def with_traffic(self, traffic: Traffic) -> Group:
        duplicate = copy.copy(self)
        duplicate.traffic = traffic
        return duplicate

    def with_channel(
        self, channel: Channel, first_header: Callable[[Group], None] | None = None
    ) -> Group:
        """`first_header` numbers a new channel, if a message is to go before any header has."""
        duplicate = copy.copy(self)
        duplicate.channel = channel
        duplicate.first_header = first_header
        return duplicate

    @property
    def services(self) -> dict[str, Callable[[], Any]]:
        return self.channel.services

    def next_number(self, kind: str) -> int:
        """Numbers that agree across ranks, if all make this store's `kind`s in the same order."""
        self.channel.counts[kind] += 1
        return self.channel.counts[kind] - 1

    def allreduce(self, flat: NDArray, name: str, op: str = "Sum", priority: int = 0) -> None:
        """In place and asynchronous."""
        for piece, piece_name, size in self._pieces(flat, name):
            carrier, label = self._start(piece_name, "allreduce", size)
            carrier.allreduce(piece, piece, label, op, priority)

    def broadcast(self, flat: NDArray, root: int, name: str) -> None:
        """In place and asynchronous."""
        for piece, piece_name, size in self._pieces(flat, name):
            sent = size if root == self.rank else 0
            carrier, label = self._start(piece_name, "broadcast", sent)
            carrier.broadcast(piece, root, label)

    def allgather_into(self, flat: NDArray, output: OutputBuffer, name: str) -> None:
        """Asynchronous."""
        if self.size == 1:
            flat.copyto(output.array)
        else:
            carrier, label = self._start(name, "allgather", byte_size(flat))
            carrier.allgather_into(flat, output.array, label)

    def gathers_in_place(self, context: mx.Context) -> bool:
        """Whether `flat` may be this rank's own part of the output."""
        return bool(self._process_set and self._process_set.gathers_in_place(context))

    def reducescatter_into(self, whole: NDArray, output: OutputBuffer, name: str) -> None:
        """Asynchronous. Divides the first axis."""
        if self.size == 1:
            whole.copyto(output.array)
        elif self._process_set and not self._process_set.scatters_well(whole):
            total = whole.copy()
            self.wait(output.array, name)  # the name may be in flight only once
            self.allreduce(total.reshape(-1), name)
            total[slice(*even_spans(len(whole), self.size)[self.rank])].copyto(output.array)
        else:
            carrier, label = self._start(name, "reducescatter", byte_size(whole))
            carrier.reducescatter_into(whole, output.array, label)

    def alltoall_into(
        self, flat: NDArray, counts: NDArray, output: OutputBuffer, name: str, sent: int
    ) -> None:
        """Asynchronous, for two ranks or more. `counts` has the elements for each, as int32."""
        carrier, label = self._start(name, "alltoall", sent)
        carrier.alltoall_into(flat, counts, output.array, label)

    def adds_slowly(self, flat: NDArray) -> bool:
        """Whether an allreduce of this array would spend most of its time on the additions."""
        return bool(self._process_set and self._process_set.adds_slowly(flat))

    def allgather(self, flat: NDArray, name: str) -> NDArray:
        """Blocks. For lengths that the ranks do not know of each other; none may be zero."""
        if self.size == 1:
            return flat
        carrier, label = self._start(name, "allgather", byte_size(flat))
        return carrier.allgather(flat, label)

    def alltoall(self, flat: NDArray, counts: list[int], name: str) -> NDArray:
        """Blocks."""
        if self.size == 1:
            return flat
        carrier, label = self._start(name, "alltoall", byte_size(flat))
        return carrier.alltoall(flat, counts, label)

    def wait(self, array: NDArray, name: str) -> None:
        with self.collective_log.waiting(name):
            array.wait_to_read()

    def is_direct(self, context: mx.Context, size: int) -> bool:
        """Whether `exchange`, `send` and `receive` can carry so many bytes between two ranks."""
        on_cpu = devices.is_host(context)
        return on_cpu and 1 < self.size <= _MOST_PEERS and bool(self._messenger_for(size))

    def exchange(
        self, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray], name: str, sent: int
    ) -> None:
        """Blocks. Sends each other rank its one of `outgoing`, and fills its one of `incoming`."""
        messenger, name = self._start_message(name, sent)
        peers = [rank for rank in range(self.size) if rank != self.rank]
        requests = [one for rank in peers for one in messenger.send(outgoing[rank], rank, name)]
        try:
            messenger.receive({rank: incoming[rank] for rank in peers}, name)
        finally:
            messenger.finish(requests, name)

    def send(self, values: np.ndarray, rank: int, name: str) -> None:
        """Between the ranks of a pair. It does not wait, and `values` must not change any more."""
        messenger, label = self._start_message(name, values.nbytes)
        messenger.post(values, rank, label)

    def receive(self, values: np.ndarray, rank: int, name: str) -> None:
        messenger, label = self._start_message(name, 0)
        messenger.receive({rank: values}, label)

    def flush(self, name: str) -> None:
        """Waits until all that `send` was given has left."""
        if self._messenger:
            self._messenger.flush(name)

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
        if messenger := self._messenger_for(own.nbytes):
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
        if not self._messenger_for(length):
            return None
        messenger, label = self._start_message(name, len(data))
        parts = messenger.gather(data.ljust(length), label)
        return [parts[start : start + length] for start in range(0, len(parts), length)]

    def _messenger_for(self, size: int) -> Messenger | None:
        most = SMALL_BYTES_ON_ONE_HOST if self.one_host else SMALL_BYTES
        return self._messenger if size * (self.size - 1) <= most or not self._process_set else None

    def _pieces(self, flat: NDArray, name: str) -> list[tuple[NDArray, str, int]]:
        """Each with its name and its bytes."""
        if self.size == 1:
            return []
        length, itemsize = flat.size, np.dtype(flat.dtype).itemsize
        is_small = length * itemsize <= devices.HOST.piece  # which saves asking for the context
        if is_small or length <= (most := devices.sizes(flat.context).piece // itemsize):
            return [(flat, name, length * itemsize)]
        spans = [(start, min(start + most, length)) for start in range(0, length, most)]
        return [(view(flat, a, b), f"{name}[{a}:]", (b - a) * itemsize) for a, b in spans]

    def _start(self, name: str, operation: str, sent: int) -> tuple[ProcessSet, str]:
        if not self._process_set:
            raise RuntimeError(f"Ranks {self.ranks} can exchange only numbers and objects.")
        return self._process_set, self.record(name, operation, sent)

    def _start_message(self, name: str, sent: int) -> tuple[Messenger, str]:
        if not self._messenger:
            raise RuntimeError(f"Without MPI, {name} must go by a process set.")
        return self._messenger, self.record(name, "message", sent)

    def record(self, name: str, operation: str, sent: int) -> str:
        """Counts a collective, and returns the name that it travels under."""
        label = name
        if not name.startswith(HANDSHAKE):
            if self.channel.suffix is None and self.first_header:
                self.first_header(self.with_traffic(Traffic()))
            label += self.channel.suffix or ""
        self.traffic.collectives += 1
        self.traffic.bytes_sent += sent
        self.collective_log.record(self.ranks, name, operation, sent, label)
        return label


def _from_bytes(data: bytes) -> NDArray:
    return mx.nd.array(np.frombuffer(data, "uint8"), mx.cpu(), "uint8")
