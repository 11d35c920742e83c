"""This rank's end of the traffic among some ranks: who they are, and which back end carries what.

There are two back ends. A process set carries arrays by Horovod, in the order of MXNet's engine.
A messenger carries small data that the caller waits for, by MPI. Both match messages by name, so
every message starts here, where it gets its store's name and is counted for the watchdog.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from kvstore_hvd.comm.channels import Channel, Channels
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.messenger import Messenger
from kvstore_hvd.comm.process_set import ProcessSet
from kvstore_hvd.mxcompat.scratch import Scratch
from kvstore_hvd.plans.stalls import HANDSHAKE, Ranks

Self = TypeVar("Self", bound="Endpoint")
# What a rank may get by the messenger in one exchange. Beyond this, Horovod's cycle is the smaller
# part of the time, and its algorithms move fewer bytes.
SMALL_BYTES = 256 << 10
SMALL_BYTES_ON_ONE_HOST = 4 << 20


@dataclass
class Traffic:
    """The counts that `kv.stats()` reports."""

    steps: int = 0
    collectives: int = 0
    bytes_sent: int = 0


class Endpoint:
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
        self.first_header: Callable[[Any], None] | None = None

    @classmethod
    def alone(cls: type[Self]) -> Self:
        """A group of one, which needs no back end."""
        return cls((0,), ("",), CollectiveLog(0))

    def __copy__(self: Self) -> Self:
        """Not by way of pickling, which gives back the job's own group."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        return self

    def with_traffic(self: Self, traffic: Traffic) -> Self:
        duplicate = copy.copy(self)
        duplicate.traffic = traffic
        return duplicate

    def with_channel(
        self: Self, channel: Channel, first_header: Callable[[Any], None] | None = None
    ) -> Self:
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

    def messenger_for(self, size: int) -> Messenger | None:
        """The messenger, if it is the better way for so many bytes from each rank."""
        most = SMALL_BYTES_ON_ONE_HOST if self.one_host else SMALL_BYTES
        return self._messenger if size * (self.size - 1) <= most or not self._process_set else None

    def _start(self, name: str, operation: str, sent: int) -> tuple[ProcessSet, str]:
        if not self._process_set:
            raise RuntimeError(f"Ranks {self.ranks} can exchange only numbers and objects.")
        return self._process_set, self.record(name, operation, sent)

    def start_message(self, name: str, sent: int) -> tuple[Messenger, str]:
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

    def flush(self, name: str) -> None:
        """Waits until all that was posted to the messenger has left."""
        if self._messenger:
            self._messenger.flush(name)
