"""How watchdogs hear of each other: every rank tells rank 0, and rank 0 tells every rank.

This bypasses MXNet's engine and Horovod's thread, since either may be what is stuck.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any, Protocol

from kvstore_hvd.comm.library import mpi, rendezvous_client
from kvstore_hvd.plans.stalls import Status


class Board(Protocol):
    def post(self, status: Status) -> None: ...

    def news(self) -> dict[int, Status]: ...

    def close(self) -> None: ...


class MpiBoard:
    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._listeners = range(1, comm.size) if comm.rank == 0 else range(1)

    def post(self, status: Status) -> None:
        for rank in self._listeners:
            self._comm.send(status, rank)

    def news(self) -> dict[int, Status]:
        heard, envelope = {}, mpi().Status()
        while message := self._comm.improbe(status=envelope):
            heard[envelope.source] = message.recv()
        return heard

    def close(self) -> None:
        # If Horovod started MPI, one rank's shutdown ends it on all, even in the middle of `news`.
        self._comm.Barrier()


class GlooBoard:
    """Uses the key-value server that horovodrun keeps for Gloo's rendezvous."""

    def __init__(self, rank: int, size: int, generation: int) -> None:
        host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        self._place = host, port, f"kvstore_hvd{generation}"
        self._rank = rank
        self._beat = itertools.count()
        self._seen = dict.fromkeys(range(1, size) if rank == 0 else range(1), -1)

    def post(self, status: Status) -> None:
        entry = next(self._beat), status
        rendezvous_client().put_data_into_kvstore(*self._place, self._rank, entry)

    def news(self) -> dict[int, Status]:
        heard = {}
        for rank, seen in self._seen.items():
            with contextlib.suppress(RuntimeError):  # nothing posted yet
                beat, status = rendezvous_client().read_data_from_kvstore(*self._place, rank)
                if beat != seen:
                    self._seen[rank], heard[rank] = beat, status
        return heard

    def close(self) -> None:
        """The server outlives the ranks."""
