"""Keeps apart the messages of stores that have the same ranks, so that threads can use them.

Each store has a channel, whose number is part of the name of every message that it sends. The
header (handshake.py) is the exception. All stores send it under one name, one thread at a time, so
that ranks hear each other even when they are in calls of different stores.

Where threads are at work, that may be no mistake: each rank's other thread may be about to come.
The ranks then *divert* those stores. The next header of each goes under a name of its own, where
it waits for its own partners and holds up nobody else.

A channel gets its number in its first header. Until then, it is known by where it was made, as
plans/store_matching.py explains.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Union

from kvstore_hvd import messages
from kvstore_hvd.plans import store_matching
from kvstore_hvd.process import threads

# A channel's number, or else its line of the script, its thread, and a count among those alike.
Identity = Union[int, tuple[str, int]]
_this_thread = threading.local()


class Caller(NamedTuple):
    """What a rank tells the others of its store and its thread, if the headers differ."""

    store: Identity
    new_stores: Sequence[Identity]
    on_main_thread: bool
    has_siblings: bool
    handover: str


class Channel:
    """The state of one store's messages."""

    def __init__(self, family: Channels, identity: Identity) -> None:
        self.family, self.identity = family, identity
        self.suffix: str | None = None  # of its messages' names, once it has a number
        self.services: dict[str, Callable[[], Any]] = {}
        self.counts: Counter[str] = Counter()
        self.lock = threading.RLock()  # held for a call, so that two threads take turns
        self.is_threaded = False  # whether any rank has ever called from another than the main one
        self._thread: threading.Thread | None = None
        self._contemporaries: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        family.members[identity] = self

    def take_number(self, number: int) -> None:
        if self.suffix is None:
            del self.family.members[self.identity]
            self.identity, self.suffix = number, f"@{number}"
            self.family.members[number] = self

    def calling_thread(self) -> threading.Thread:
        thread = threading.current_thread()
        if thread is not self._thread and threads.is_helper(thread):
            return self._thread or threading.main_thread()
        return thread

    def handover(self, thread: threading.Thread) -> str:
        """How the store changes threads in this call. If that differs between the ranks, two
        threads share it, and one's call has met the other's."""
        last, main = self._thread, threading.main_thread()
        if last is None or last is thread:
            return ""
        if main in (last, thread):
            return "the main thread" if thread is main else "a thread other than the main one"
        # The threads of a pool that serves several stores take whichever comes next.
        serves_several = getattr(_this_thread, "store", self.identity) != self.identity
        if serves_several or not (last.is_alive() or thread in self._contemporaries):
            return ""
        return f"the thread {thread.name}"

    def note_call(self, thread: threading.Thread, is_threaded: bool) -> None:
        self.is_threaded |= is_threaded
        _this_thread.store = self.identity
        if thread is not self._thread:
            self._thread, self._contemporaries = thread, weakref.WeakSet(threading.enumerate())

    def caller(self, thread: threading.Thread, handover: str) -> Caller:
        with self.family.changed:
            new = [one for one in self.family.members if not isinstance(one, int)]
        is_main = thread is threading.main_thread()
        return Caller(self.identity, new, is_main, threads.has_siblings(thread), handover)


class Channels:
    """The channels of one set of ranks. The first is the job's own, and belongs to no store."""

    def __init__(self) -> None:
        self.members: weakref.WeakValueDictionary[Identity, Channel] = weakref.WeakValueDictionary()
        self.changed = threading.Condition()
        self.own = Channel(self, 0)
        self.own.suffix = ""
        self._sender: int | None = None  # the thread that is in the common header
        self._diverted: dict[Identity, int] = {}
        self._made: Counter[str] = Counter()
        self._last_number = 0

    def new(self) -> Channel:
        frame, thread = messages.script_frame()[0], threading.current_thread()
        origin = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {thread.name}"
        with self.changed:
            self._made[origin] += 1
            return Channel(self, (origin, self._made[origin]))

    def take_turn(self, channel: Channel) -> bool:
        """Waits until the common header is free. False instead if this store has been diverted."""
        with self.changed:
            if self._sender == threading.get_ident():
                raise RuntimeError(
                    "A collective call has interrupted another. In a signal handler, only set a "
                    "flag, or use kvstore_hvd.preempted(kv)."
                )
            while channel.identity not in self._diverted:
                if self._sender is None:
                    self._sender = threading.get_ident()
                    return True
                self.changed.wait()
            channel.take_number(self._diverted.pop(channel.identity))
            return False

    def end_turn(self) -> None:
        with self.changed:
            self._sender = None
            self.changed.notify_all()

    def number(self, channel: Channel) -> None:
        """All ranks do this, and `divert`, in the same common header, so their numbers agree."""
        with self.changed:
            channel.take_number(self._number_of(channel.identity))

    def divert(self, callers: Sequence[Caller]) -> None:
        with self.changed:
            for identity in dict.fromkeys(caller.store for caller in callers):
                self._diverted[identity] = self._number_of(identity)

    def _number_of(self, identity: Identity) -> int:
        if isinstance(identity, int):
            return identity
        self._last_number += 1
        return self._last_number


def have_one_thread(callers: Sequence[Caller]) -> bool:
    """Whether no rank is to expect another thread, so that these calls are meant for each other."""
    if all(caller.on_main_thread for caller in callers):
        return True
    return not any(caller.on_main_thread or caller.has_siblings for caller in callers)


def are_one_store(callers: Sequence[Caller]) -> bool:
    """Whether new stores that were made in different places stand for each other. That is so where
    one rank has made a store just to ask its rank, but not if all have made the same ones."""
    stores = {caller.store for caller in callers}
    if any(isinstance(store, int) for store in stores):
        return False
    if len({frozenset(caller.new_stores) for caller in callers}) == 1:
        return False
    origins = [caller.new_stores[::-1] for caller in callers]
    using = [own.index(caller.store) for own, caller in zip(origins, callers)]
    store_matching.refuse_ambiguous(origins, using)
    return True
