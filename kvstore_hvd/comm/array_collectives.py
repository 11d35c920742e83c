"""Collectives on arrays. Most only queue their work in MXNet's engine, and return at once.

The arrays must be flat buffers that the plugin owns: users' may be 0-d, empty, sparse or in an
MKLDNN layout. A name may be in flight only once, so each name either belongs to one buffer, whose
uses MXNet orders, or is waited for before it is used again.
"""

from __future__ import annotations

import weakref

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.endpoint import Endpoint
from kvstore_hvd.mxcompat.arrays import view
from kvstore_hvd.plans.layout import even_spans


class OutputBuffer:
    """The output of a queued gather or scatter, to which the back end holds only a raw pointer."""

    def __init__(self, array: NDArray) -> None:
        self.array = array
        # Not __del__: in a reference cycle the array could be freed first.
        weakref.finalize(self, array.wait_to_read).atexit = False


class ArrayCollectives(Endpoint):
    """What a group does by its process set."""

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
