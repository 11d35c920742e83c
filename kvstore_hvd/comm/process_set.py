"""The back end that carries a Group's arrays: Horovod's collectives over one process set.

It calls Horovod's C entry points. The Python binding costs more for each call, and its gathers and
scatters block and allocate, which triples their time.
"""

from __future__ import annotations

import ctypes

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.library import horovod, mpi, operations
from kvstore_hvd.mxcompat.c_api import check_call
from kvstore_hvd.plans.stalls import Ranks

DTYPES = ("float16", "float32", "float64", "uint8", "int8", "int32", "int64")
NAME_PREFIX = "kv."
# Collectives that cannot go in pieces: Gloo's byte offsets are 32-bit.
MAX_WHOLE_BYTES = 2**31 - 1
LEAST_GLOO_SHARE_BYTES = 128 << 10
_UNSCALED = ctypes.c_double(1)


def check_whole_size(what: str, size: int) -> None:
    if size > MAX_WHOLE_BYTES:
        raise ValueError(
            f"{what} would move {size:,} bytes at once, and Horovod's limit is "
            f"{MAX_WHOLE_BYTES:,}. Split the array into smaller ones."
        )


class ProcessSet:
    """Queues collectives in MXNet's engine, over two or more ranks that Horovod knows as a set."""

    def __init__(self, ranks: Ranks, set_id: int) -> None:
        self._ranks, self._id = ranks, set_id
        self._for_binding = horovod().ProcessSet(ranks)
        self._for_binding.process_set_id = set_id
        # A look-up by index gets the entry point itself, without the count of the script's calls.
        self._allreduce, self._broadcast, self._allgather, self._reducescatter = (
            operations()[f"horovod_mxnet_{operation}_async"]
            for operation in ("allreduce", "broadcast", "allgather", "reducescatter")
        )
        self._alltoall = operations()["horovod_mxnet_alltoall_async"]

    def allreduce(self, flat: NDArray, output: NDArray, name: str, op: str, priority: int) -> None:
        how = getattr(horovod(), op), priority, _UNSCALED, _UNSCALED
        check_call(self._allreduce(*_operands(flat, output, name), *how, 1, self._id))

    def broadcast(self, flat: NDArray, root: int, name: str) -> None:
        operands = flat.handle, flat.handle, (NAME_PREFIX + name).encode()
        check_call(self._broadcast(*operands, self._ranks[root], 0, self._id))

    def allgather_into(self, flat: NDArray, output: NDArray, name: str) -> None:
        check_whole_size(name, byte_size(output))
        check_call(self._allgather(*_operands(flat, output, name), 0, self._id, 1))

    def reducescatter_into(self, whole: NDArray, output: NDArray, name: str) -> None:
        check_whole_size(name, byte_size(whole))
        how = 0, self._id, 1, horovod().Sum, _UNSCALED, _UNSCALED
        check_call(self._reducescatter(*_operands(whole, output, name), *how))

    def alltoall_into(self, flat: NDArray, counts: NDArray, output: NDArray, name: str) -> None:
        received = mx.nd.empty(len(self._ranks), mx.cpu(), "int32")
        operands = flat.handle, output.handle, (NAME_PREFIX + name).encode()
        check_call(self._alltoall(*operands, counts.handle, received.handle, 0, self._id))

    def allgather(self, flat: NDArray, name: str) -> NDArray:
        return horovod().allgather(flat, NAME_PREFIX + name, 0, self._for_binding)

    def alltoall(self, flat: NDArray, counts: list[int], name: str) -> NDArray:
        return horovod().alltoall(flat, counts, NAME_PREFIX + name, 0, self._for_binding)[0]

    def gathers_in_place(self, context: mx.Context) -> bool:
        """The MPI standard forbids it, and MPICH refuses it; Open MPI and Gloo just skip a copy."""
        on_cpu = devices.is_host(context)
        return on_cpu and (not horovod().mpi_enabled() or mpi().get_vendor()[0] == "Open MPI")

    def adds_slowly(self, flat: NDArray) -> bool:
        """Gloo's sum of float16 is not vectorised."""
        on_cpu = devices.is_host(flat.context)
        return on_cpu and flat.dtype == np.float16 and not horovod().mpi_enabled()

    def scatters_well(self, whole: NDArray) -> bool:
        """Gloo's reduce-scatter fixes a socket's send buffer at the size of its largest message,
        for good. After a small one, every collective crawls at about a megabyte a second."""
        if not devices.is_host(whole.context) or horovod().mpi_enabled():
            return True
        # It halves the array again and again. Any other division sends slivers between the ranks.
        size = len(self._ranks)
        halves_evenly = size & (size - 1) == 0 and len(whole) % size == 0
        return halves_evenly and byte_size(whole) >= size * LEAST_GLOO_SHARE_BYTES


def _operands(source: NDArray, output: NDArray, name: str) -> tuple[object, object, bytes]:
    return ctypes.byref(source.handle), ctypes.byref(output.handle), (NAME_PREFIX + name).encode()
