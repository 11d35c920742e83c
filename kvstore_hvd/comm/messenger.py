"""The back end for messages that are waited for, which go straight over MPI.

Horovod would make each wait for its next cycle. MPI's own collectives will not do either, since
they are matched by their order. We promise that threads may use different stores in any order, and
that ranks in different calls get an error and never each other's data. So messages are matched by
name, as in Horovod: each is a point-to-point message whose tag is a digest of its name, and the one
collective that we need, a gather, is built from those.
"""

from __future__ import annotations

import os
import time
import zlib
from typing import TYPE_CHECKING, Callable, TypeVar

import numpy as np

from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.library import mpi
from kvstore_hvd.native import clock
from kvstore_hvd.plans.stalls import Ranks

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_SPIN_SECONDS = 1e-3
_LONGEST_NAP = 1e-3

Result = TypeVar("Result")


class Messenger:
    """Sends and receives among one group's ranks."""

    def __init__(self, comm: Intracomm, ranks: Ranks, log: CollectiveLog, crowded: bool) -> None:
        """`comm` holds all the job's ranks. `crowded` says that they outnumber the host's cores."""
        self._comm, self._ranks, self._log = comm, ranks, log
        self._rank = ranks.index(log.rank)
        self._salt = zlib.crc32(repr(ranks).encode())
        self._tags = mpi().COMM_WORLD.Get_attr(mpi().TAG_UB)
        self._byte, self._new_status = mpi().BYTE, mpi().Status
        self._spin_seconds = 0 if crowded else _SPIN_SECONDS
        # A nap is this part of the wait so far. Each waking takes a crowded core from its work.
        self._nap_share = 1 / 2 if crowded else 1 / 16
        self._posted: list[Request] = []

    def gather(self, own: bytes, name: str) -> bytes:
        """The ranks' data of one length, end to end, by Bruck's algorithm: what a rank knows
        doubles in each round."""
        ranks, rank, size, tag = self._ranks, self._rank, len(self._ranks), self._tag(name)
        known, count, length = own, 1, len(own)
        while count < size:
            part, source = known[: (size - count) * length], ranks[(rank + count) % size]
            sending = self._comm.Isend((part, self._byte), ranks[rank - count], tag)
            received = self._receive_bytes(source, tag, name)
            self._poll(name, sending.Test)
            if len(received) != len(part):
                raise self._mismatch(name, f"{len(part)} bytes", source, f"{len(received)} bytes")
            known, count = known + received, 2 * count
        return known[(size - rank) * length :] + known[: (size - rank) * length]

    def send(self, values: np.ndarray, rank: int, name: str) -> list[Request]:
        """Does not wait. The requests keep `values` alive, which must not change until `finish`."""
        target, tag = self._ranks[rank], self._tag(name)
        messages = _label(values, name), values
        return [self._comm.Isend((data, self._byte), target, tag) for data in messages]

    def receive(self, incoming: dict[int, np.ndarray], name: str) -> None:
        """Fills an array from each of these ranks. Even an error leaves no message unread."""
        tag, error = self._tag(name), None
        for rank, values in incoming.items():
            source = self._ranks[rank]
            label, expected = self._receive_bytes(source, tag, name), _label(values, name)
            if label == expected:
                self._poll(name, self._comm.Irecv((values, self._byte), source, tag).Test)
            else:
                self._receive_bytes(source, tag, name)
                error = self._mismatch(
                    name, expected.decode(), source, label.decode("utf8", "replace")
                )
        if error:
            raise error

    def finish(self, requests: list[Request], name: str) -> None:
        self._poll(name, mpi().Request.Testall, requests)

    def post(self, values: np.ndarray, rank: int, name: str) -> None:
        """Like `send`, but keeps the requests itself, until they are done or `flush` is called."""
        self._posted = [request for request in self._posted if not request.Test()]
        self._posted += self.send(values, rank, name)

    def flush(self, name: str) -> None:
        self.finish(self._posted, name)
        self._posted = []

    def _tag(self, name: str) -> int:
        return zlib.crc32(name.encode(), self._salt) % self._tags

    def _receive_bytes(self, source: int, tag: int, name: str) -> bytearray:
        status = self._new_status()
        message = self._poll(name, self._comm.Improbe, source, tag, status)
        data = bytearray(status.count)
        self._poll(name, message.Irecv((data, self._byte)).Test)
        return data

    def _poll(self, name: str, attempt: Callable[..., Result | None], *arguments: object) -> Result:
        """MPI's own waits spin, on a core that MXNet or another rank has work for."""
        if result := attempt(*arguments):
            return result
        start = time.monotonic()
        while not result and time.monotonic() - start < self._spin_seconds:
            os.sched_yield()
            result = attempt(*arguments)
        if not result:
            with self._log.waiting(name):
                while not (result := attempt(*arguments)):
                    time.sleep(min((time.monotonic() - start) * self._nap_share, _LONGEST_NAP))
        clock.note_wait(start)
        return result

    def _mismatch(self, name: str, expected: str, source: int, found: str) -> ValueError:
        return ValueError(
            f"The ranks disagree in {name}: rank {self._log.rank} expects {expected}, and rank "
            f"{source} has sent {found}. All must make the same calls, on arrays that match."
        )


def _label(values: np.ndarray, name: str) -> bytes:
    return f"{values.size} {values.dtype.type.__name__} for {name}".encode()
