"""Ends the job when a rank dies under a launcher that would let the others live.

mpirun and horovodrun end a job as soon as one rank fails. Slurm's `srun` does not, unless the site
has set KillOnBadExit, and MPI cannot tell a dead rank from a slow one. But the kernel closes a dead
process's sockets. So each rank holds an idle connection to rank 0. Nothing travels on it, and if
it closes before the job is over, the other end leaves too.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import socket

from kvstore_hvd import hooks
from kvstore_hvd.comm.group import Group
from kvstore_hvd.process import log

_SECONDS = 10
_GREETING_BYTES = 48


class Lifelines:
    """This rank's connections, by the rank at their other end. It has none outside Slurm."""

    def __init__(self, world: Group) -> None:
        """A collective call."""
        self._lines: dict[int, socket.socket] = {}
        if any(world.gather_counts("SLURM_STEP_ID" in os.environ)):
            hooks.at_fork("Keeps a child from passing for its rank.", after_in_child=self.close)
            self._connect(world)

    def broken(self) -> list[int]:
        poll = select.poll()
        for line in self._lines.values():
            poll.register(line, select.POLLIN)
        closed = dict(poll.poll(0))
        return [rank for rank, line in self._lines.items() if line.fileno() in closed]

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def _connect(self, world: Group) -> None:
        with socket.socket() as server:
            if world.rank == 0:
                server.bind(("127.0.0.1" if world.one_host else "", 0))
                server.listen(world.size)
                server.settimeout(_SECONDS)
            port, secret = world.broadcast_object(
                (server.getsockname()[1], secrets.token_hex(16)), 0
            )
            try:
                if world.rank == 0:
                    while len(self._lines) < world.size - 1:
                        self._admit(server.accept()[0], secret)
                else:
                    is_near = world.hosts[world.rank] == world.hosts[0]
                    address = "127.0.0.1" if is_near else world.hosts[0], port
                    self._lines[0] = socket.create_connection(address, _SECONDS)
                    self._lines[0].sendall(f"{secret}{world.rank}".ljust(_GREETING_BYTES).encode())
                problem = None
            except OSError as error:
                problem = f"rank {world.rank}: {error}"
        if problems := list(filter(None, world.gather_objects(problem))):
            self.close()
            if world.rank == 0:
                log.warning(
                    f"Not all ranks can connect to rank 0 on {world.hosts[0]} ({problems[-1]}), so "
                    "a crash may end the job only at its timeout. Use `srun --kill-on-bad-exit`."
                )

    def _admit(self, line: socket.socket, secret: str) -> None:
        line.settimeout(_SECONDS)
        greeting = ""
        with contextlib.suppress(OSError):
            greeting = line.recv(_GREETING_BYTES).decode(errors="replace")
        if greeting.startswith(secret):
            self._lines[int(greeting.removeprefix(secret))] = line
        else:
            line.close()
