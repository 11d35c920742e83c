"""The header: one tiny sum, under one name, that opens everything ranks do together.

Because every call shares that name, ranks that are in different calls still hear each other, and
learn at once that they differ. Usually the sum of their digests shows that they agree, and that is
all. If not, they exchange notes, and there are three ways to go on:

- a rank has a *request*, such as "I have loaded new weights": all serve it, then try again;
- a rank has run out of data and *follows*: it is told what the others are doing;
- the ranks disagree: all raise the same error.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.stalls import HANDSHAKE, name_ranks, remedy

Facts = dict[str, Any]
Numbers = Sequence[float]
_NUMBERS = 7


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
        if service in _serve(group, notes):
            return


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
    group.collective_log.latest_call[group.ranks] = note.what if note else "the end of join()"
    digest = zlib.crc32(repr(note[:4]).encode()) if note else 0
    header = [digest, not note, *numbers, *(0,) * (_NUMBERS - len(numbers))]
    totals = group.sum_numbers(header, HANDSHAKE, meanwhile)
    digests, followers, sums = totals.item(0), totals.item(1), totals[2:][: len(numbers) or None]
    if followers == group.size or (not followers and digests == digest * group.size):
        return sums, None
    return sums, {r: n for r, n in enumerate(group.gather_objects(note)) if n}


def _serve(group: Group, notes: dict[int, Note]) -> list[str]:
    """Returns the services that have run."""
    urgent = [note for note in notes.values() if note.service and not note.waits]
    services = sorted({note.service for note in urgent or notes.values() if note.service})
    for service in services:
        requests = {rank: note for rank, note in notes.items() if note.service == service}
        method = group.services.get(service, lambda: None)()
        if method is None:
            raise RuntimeError(_different_calls(group, notes))
        method({rank: note.facts for rank, note in requests.items()})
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
    advice = dict.fromkeys(remedy(what) for what in ranks_in)
    return f"The ranks are in different calls: {places}.\n" + "\n".join(advice)
