"""The header: one tiny sum, under one name, that opens everything ranks do together.

Because every call shares that name, ranks that are in different calls still hear each other, and
learn at once that they differ. Usually the sum of their digests shows that they agree, and that is
all. If not, they exchange notes, and there are three ways to go on:

- a rank has a *request*, such as "I have loaded new weights": all serve it, then try again;
- a rank has run out of data and *follows*: it is told what the others are doing;
- the ranks disagree: all raise the same error.

channels.py says how the headers of several threads find their partners.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from kvstore_hvd.comm.channels import Caller, Identity, are_one_store, have_one_thread
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.stalls import HANDSHAKE, REMEDY, name_ranks
from kvstore_hvd.process import threads

Facts = dict[str, Any]
Numbers = Sequence[float]
_FOLLOWING = "the end of join()"
_NUMBERS = 9


class Digested(Facts):
    """Many facts that seldom change, as one. A header reads only their digest."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._digest = str(zlib.crc32(repr(facts).encode()))

    def __repr__(self) -> str:
        return self._digest


class Note(NamedTuple):
    """Which call a rank is in, and what must be the same there on all ranks."""

    what: str
    facts: Facts
    service: str | None = None  # makes the note a request, with `facts` as its content
    hints: Facts | None = None  # like facts, but a script might mean them to differ
    order: Any = None  # what a follower needs to take part; None if it cannot
    waits: bool = False  # marks a request that is served only once no rank has one of another kind
    store: Identity | None = None  # filled in on arrival, unless it is the reader's own


class Outcome(NamedTuple):
    """What a handshake has settled."""

    sums: np.ndarray
    note: Note
    leader: int | None = None  # the first rank with data, if any rank follows
    doubt: str | None = None  # how the ranks' hints differ


def meet(group: Group, what: str, **facts: object) -> None:
    """Returns once all ranks are here with the same facts."""
    attend(group, lambda: Note(what, facts))


def attend(
    group: Group,
    note: Callable[[], Note],
    numbers: Numbers | Callable[[], Numbers] = (),
    meanwhile: Callable[[], None] | None = None,
) -> Outcome:
    """Like `meet`, and sums `numbers`. Functions are asked anew after each request served."""
    while True:
        own = note()
        sums, notes = _exchange(group, own, numbers() if callable(numbers) else numbers, meanwhile)
        if notes is None:
            return Outcome(sums, own)
        if not _serve(group, notes):
            return _settle(group, sums, notes)


def follow(group: Group) -> Outcome | None:
    """Takes part in the others' next handshake. None once all ranks follow."""
    while True:
        sums, notes = _exchange(group, None, ())
        if not notes:
            return None
        if not _serve(group, notes):
            return _settle(group, sums, notes)


def offer(group: Group, service: str, method: Callable[[dict[int, Facts]], None]) -> None:
    """`method` will run on all ranks together, with the request of each rank that made one."""
    for gone in [name for name, reference in group.services.items() if reference() is None]:
        del group.services[gone]
    group.services[service] = weakref.WeakMethod(method)


def request(group: Group, what: str, service: str, content: Facts, waits: bool = False) -> None:
    """Has all ranks run a service, in whichever handshake they come to next. If it `waits`, ranks
    that are busy with other requests first get as far as this one, or as a collective call."""
    note = Note(what, content, service, waits=waits)
    while True:
        notes = _exchange(group, note, ())[1] or dict.fromkeys(range(group.size), note)
        if (service, None) in _serve(group, notes):
            return


def unique_number(group: Group, kind: str) -> int:
    """The same on all ranks, and given once among all their stores. Threads may ask in any order,
    so rank 0 counts."""
    channels = group.channel.family
    with channels.changed:
        number = group.with_channel(channels.own).next_number(kind) if group.rank == 0 else 0
    return int(attend(group, lambda: Note(f"the set-up of a {kind}", {}), [number]).sums[0])


def one_thread_at_a_time(group: Group) -> contextlib.AbstractContextManager[object]:
    """Held through a call on the store. A helper may be doing what its holder waits for."""
    group.collective_log.check_process()
    return contextlib.nullcontext() if threads.is_helper() else group.channel.lock


@contextlib.contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block fails on any rank, raises the first one's error on all. Handshake first."""
    problem = None
    try:
        yield
    except BaseException as error:  # even an interrupt: the others would wait for this rank
        problem = error
    for rank, found in enumerate(group.gather_objects(problem)):
        if found is not None:
            raise problem if problem and rank == group.rank else found


def _exchange(
    group: Group,
    note: Note | None,
    numbers: Numbers,
    meanwhile: Callable[[], None] | None = None,
) -> tuple[np.ndarray, dict[int, Note] | None]:
    """The sums, and the notes of the ranks that have one unless all have the same."""
    padding = [0] * (_NUMBERS - len(numbers))  # all headers have one length
    own = [not note, *numbers, *padding]
    length, channel = len(numbers) or None, group.channel
    if group.size == 1:
        return np.array(own[1:][:length], "float64"), None
    with one_thread_at_a_time(group):
        found = None
        while found is None:
            if not channel.family.take_turn(channel):
                found = _send(group, f"{HANDSHAKE}{channel.suffix or '@0'}", note, own, meanwhile)
                continue
            try:
                found = _send(group, HANDSHAKE, note, own, meanwhile)
            finally:
                channel.family.end_turn()
    return found[0][:length], found[1]


def _send(
    group: Group,
    name: str,
    note: Note | None,
    own: Sequence[float],
    meanwhile: Callable[[], None] | None,
) -> tuple[np.ndarray, dict[int, Note] | None] | None:
    """One header. None if it has met another thread's, and the store has been diverted."""
    channel, thread = group.channel, group.channel.calling_thread()
    handover = channel.handover(thread)
    group.collective_log.latest_call[group.ranks, name] = note.what if note else _FOLLOWING
    digest = zlib.crc32(repr((channel.identity, handover, note and note[:4])).encode())
    header = [digest, thread is not threading.main_thread(), *own]
    totals = group.sum_numbers(header, name, meanwhile)
    is_threaded, sums = bool(totals.item(1)), totals[3:]
    if totals.item(0) == digest * group.size:
        if channel.suffix is None:
            channel.family.number(channel)
        channel.note_call(thread, is_threaded)
        return sums, None

    everyones = group.gather_objects((channel.caller(thread, handover), note), f"{name}: ")
    callers = [caller for caller, _ in everyones]
    notes = {rank: found for rank, (_, found) in enumerate(everyones) if found}
    is_one_store = len({caller.store for caller in callers}) == 1
    if not is_one_store and not have_one_thread(callers):
        channel.family.divert(callers)
        return None
    is_one_call = len({found.what for found in notes.values()}) <= 1
    if is_one_store or (is_one_call and are_one_store(callers)):
        channel.family.number(channel)
        channel.note_call(thread, is_threaded)
        _check_handovers(group, callers)
        return sums, notes
    for rank, found in notes.items():
        if callers[rank].store != channel.identity:
            notes[rank] = found._replace(store=callers[rank].store)
        # A rank that follows may be about to take part in a step of that store.
        if other := channel.family.members.get(callers[rank].store):
            other.is_threaded |= is_threaded
    has_request = any(found.service for found in notes.values())
    if is_one_call and not has_request and len({callers[rank].store for rank in notes}) > 1:
        raise RuntimeError(
            f"The ranks are in {notes[min(notes)].what} on different stores. All must make their "
            "collective calls on the same stores, in the same order."
        )
    return sums, notes


def _check_handovers(group: Group, callers: Sequence[Caller]) -> None:
    for rank, caller in zip(group.ranks, callers):
        if caller.handover != callers[0].handover:
            one, other = (c.handover or "its last thread" for c in (callers[0], caller))
            raise RuntimeError(
                f"Two threads use one store, and their calls have met: rank {group.ranks[0]} calls "
                f"from {one}, and rank {rank} from {other}. Give each thread a store of its own."
            )


def _serve(group: Group, notes: dict[int, Note]) -> list[tuple[str, Identity | None]]:
    """Returns the services that have run, each with its store."""
    asking = [note for note in notes.values() if note.service]
    urgent = [note for note in asking if not note.waits]
    wanted = dict.fromkeys((note.service or "", note.store) for note in urgent or asking)
    services = sorted(wanted, key=lambda pair: pair[0])
    for service, store in services:
        channel = group.channel if store is None else group.channel.family.members.get(store)
        method = channel.services.get(service, lambda: None)() if channel else None
        if method is None:
            raise RuntimeError(_different_calls(group, notes))
        method({r: n.facts for r, n in notes.items() if (n.service, n.store) == (service, store)})
    return services


def _settle(group: Group, sums: np.ndarray, notes: dict[int, Note]) -> Outcome:
    leader = min(notes)
    first, doubt = notes[leader], None
    if any(note.what != first.what for note in notes.values()):
        raise RuntimeError(_different_calls(group, notes))
    for rank, note in notes.items():
        ranks = group.ranks[leader], group.ranks[rank]
        check_same(first.what, ranks[0], first.facts, ranks[1], note.facts)
        doubt = doubt or _difference(ranks[0], first.hints or {}, ranks[1], note.hints or {})
    if len(notes) == group.size:
        return Outcome(sums, first, None, doubt)
    if first.order is None:
        finished = [group.ranks[rank] for rank in range(group.size) if rank not in notes]
        raise RuntimeError(
            f"Inside join(), {name_ranks(finished)} ran out of data and cannot take part in "
            f"{first.what}. Move that call after the join() block."
        )
    return Outcome(sums, first, leader, doubt)


def check_same(what: str, rank: int, facts: Facts, other_rank: int, other_facts: Facts) -> None:
    if difference := _difference(rank, facts, other_rank, other_facts):
        raise ValueError(
            f"The ranks disagree in {what}: {difference}. It must be the same on all ranks."
        )


def _difference(rank: int, facts: Facts, other_rank: int, other_facts: Facts) -> str | None:
    for name in {**facts, **other_facts}:
        one, other = facts.get(name, "absent"), other_facts.get(name, "absent")
        if isinstance(one, Digested) and isinstance(other, Digested):
            if inner := _difference(rank, one, other_rank, other):
                return inner
        elif one != other and repr(one) != repr(other):  # NaN differs from itself
            return f"{name} is {one} on rank {rank} and {other} on rank {other_rank}"
    return None


def _different_calls(group: Group, notes: dict[int, Note]) -> str:
    ranks_in: dict[str, list[int]] = {}
    for rank, note in notes.items():
        ranks_in.setdefault(note.what, []).append(group.ranks[rank])
    places = "; ".join(f"{name_ranks(ranks)} in {what}" for what, ranks in ranks_in.items())
    return f"The ranks are in different calls: {places}.\n{REMEDY}"
