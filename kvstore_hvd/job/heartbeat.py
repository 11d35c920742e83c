"""How watchdogs hear of each other: every rank tells rank 0, and rank 0 tells every rank.

This bypasses MXNet's engine and Horovod's thread, since either may be what is stuck.
"""

from __future__ import annotations

import contextlib
import http.client
import itertools
import os
import pickle
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Protocol, cast

from kvstore_hvd.comm.library import mpi
from kvstore_hvd.plans.stalls import Status

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request


class Heartbeat(Protocol):
    """Carries statuses between rank 0 and the other ranks."""

    def post(self, status: Status) -> None: ...

    def news(self) -> dict[int, Status]: ...

    def close(self) -> None: ...


class MpiHeartbeat:
    """Never waits for a message to be sent or received, since MPI spins while it waits."""

    def __init__(self, comm: Intracomm) -> None:
        self._comm = comm
        self._listeners = range(1, comm.size) if comm.rank == 0 else range(1)
        self._sending: list[Request] = []
        self._arriving: dict[int, deque[Request]] = defaultdict(deque)

    def post(self, status: Status) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending += [self._comm.isend(status, rank) for rank in self._listeners]

    def news(self) -> dict[int, Status]:
        heard, envelope = {}, mpi().Status()
        while message := self._comm.improbe(status=envelope):
            self._arriving[envelope.source].append(message.irecv())
        for rank, requests in self._arriving.items():
            while requests and (outcome := requests[0].test())[0]:
                requests.popleft()
                heard[rank] = cast(Status, outcome[1])
        return heard

    def close(self) -> None:
        mpi().Request.Waitall(self._sending)
        # If Horovod started MPI, one rank's shutdown ends it on all, even in the middle of `news`.
        self._comm.Barrier()


class GlooHeartbeat:
    """Uses the key-value server that horovodrun keeps for Gloo's rendezvous."""

    def __init__(self, rank: int, size: int, generation: int) -> None:
        host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        self._server, self._scope = (host, int(port)), f"kvstore_hvd{generation}"
        self._rank = rank
        self._beat = itertools.count()
        self._seen = dict.fromkeys(range(1, size) if rank == 0 else range(1), -1)

    def post(self, status: Status) -> None:
        self._ask("PUT", self._rank, pickle.dumps((next(self._beat), status)))

    def news(self) -> dict[int, Status]:
        heard = {}
        for rank, seen in self._seen.items():
            with contextlib.suppress(OSError):  # nothing posted yet, or no answer
                beat, status = pickle.loads(self._ask("GET", rank))
                if beat != seen:
                    self._seen[rank], heard[rank] = beat, status
        return heard

    def close(self) -> None:
        """The server outlives the ranks."""

    def _ask(self, method: str, rank: int, body: bytes | None = None) -> bytes:
        # Horovod's own client goes through urllib, and so through the user's proxy.
        with contextlib.closing(http.client.HTTPConnection(*self._server, timeout=30)) as server:
            try:
                server.request(method, f"/{self._scope}/{rank}", body)
                answer = server.getresponse()
                if answer.status != http.HTTPStatus.OK:
                    raise ConnectionError(answer.reason)
                return answer.read()
            except http.client.HTTPException as error:
                raise ConnectionError(error) from error
