"""The record of this rank's collectives, from which the watchdog tells who is late."""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Callable

from kvstore_hvd.plans.stalls import HANDSHAKE, IN_OPERATOR, Phase, Ranks, Status, compact
from kvstore_hvd.process import log

# Every Trainer brings new names, so they are counted in a fixed number of slots. A rank that is
# behind in a slot is behind in one of its names.
_SLOTS = 256


class CollectiveLog:
    """Counts the collectives that this rank has started, in each of its groups."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.verbose = False
        self.steps = self.bytes_sent = 0  # of all the stores
        self.latest_call: dict[tuple[Ranks, str], str] = {}  # what each newest header is for
        self.blocked: dict[object, str] = {}  # the name of each wait that is under way
        self.is_excused = False  # whether the ranks are meant to wait, for however long
        # How many exchanges a group's compiled operators have begun without passing through Python.
        self.in_operators: dict[Ranks, Callable[[], int]] = {}
        self._slots: dict[Ranks, dict[str, tuple[int, str]]] = defaultdict(dict)
        self._process = os.getpid()
        self._lock = threading.Lock()  # backward functions run on threads of their own

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"A process forked from rank {self.rank} cannot take part in collectives. "
                "Make this call in the rank itself."
            )

    def record(
        self, ranks: Ranks, name: str, operation: str = "", sent: int = 0, label: str = ""
    ) -> None:
        """`label` is the name together with its store's number."""
        self.check_process()
        what = self.latest_call.get((ranks, name), name)
        has_own_slot = name in (HANDSHAKE, IN_OPERATOR)
        slot = name if has_own_slot else str(zlib.crc32((label or name).encode()) % _SLOTS)
        with self._lock:
            self.bytes_sent += sent
            slots = self._slots[ranks]
            slots[slot] = slots.get(slot, (0, ""))[0] + 1, what
        if self.verbose:
            detail = f" ({operation}, {sent} bytes)" if operation else ""
            log.trace(f"kvstore_hvd rank {self.rank}: {name}{detail}")

    def status(self, place: str, phase: Phase) -> Status:
        status = Status(place=place, phase=phase)
        with self._lock:
            for ranks, slots in self._slots.items():
                group = compact(ranks)
                for slot, (count, what) in slots.items():
                    status.counts[group, slot], status.latest[group, slot] = count, what
        for ranks, begun in self.in_operators.copy().items():
            status.counts[compact(ranks), IN_OPERATOR] = begun()
        return status

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For all ranks to enter while rank 0 does slow work for them, such as a download."""
        self.is_excused = True
        try:
            yield
        finally:
            self.is_excused = False

    @contextlib.contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        wait = object()
        self.blocked[wait] = name
        try:
            yield
        finally:
            del self.blocked[wait]
