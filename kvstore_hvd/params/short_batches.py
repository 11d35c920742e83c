"""Remembers the batches that had fewer samples than ranks, and so left some rank without a pass.

That rank still holds the gradients which the others have overwritten since. So such a batch is a
*mark* in time, and a gradient from before a mark gives way to any rank's from after it. A script
may fetch ahead, so for some batches each sum is a mark too.

A DistributedLoader tells all its ranks each batch's size, so they have the same marks without a
message. A batch that another thread takes is no mark, since that may be further ahead on one rank.
"""

from __future__ import annotations

import collections
import itertools
import threading

from kvstore_hvd.plans.stalls import Ranks

_AHEAD = 8  # by so many batches a script may fetch ahead, from all its loaders together
_MARKS = 64


class _Record:
    """Of one set of ranks."""

    def __init__(self) -> None:
        self.latest = self.batches_since = 0
        self.marks: collections.deque[int] = collections.deque(maxlen=_MARKS)


_clock = itertools.count(1)
_records: dict[Ranks, _Record] = {}
idle_without_mark: set[Ranks] = set()  # among these, another thread has taken an empty part
# Only the sums of one thread among the same ranks come in one order on all of those.
_summed_at: dict[tuple[int, Ranks], int] = {}


def now() -> int:
    """Orders other events among the marks."""
    return next(_clock)


def note_batch(ranks: Ranks, is_short: bool, is_idle: bool) -> bool:
    """Returns whether it is a mark, as does `note_sum`."""
    if threading.current_thread() is not threading.main_thread():
        if is_idle:
            idle_without_mark.add(ranks)
        return False
    if is_short:
        record = _records.setdefault(ranks, _Record())
        record.latest, record.batches_since = now(), 0
        record.marks.append(record.latest)
    elif ranks in _records:
        _records[ranks].batches_since += 1
    return is_short


def note_sum(ranks: Ranks) -> bool:
    time = _summed_at[threading.get_ident(), ranks] = now()
    if is_mark := may_be_in_use(ranks):
        _records[ranks].marks.append(time)
    return is_mark


def last_sum(ranks: Ranks) -> int:
    """The time of the latest one by any Trainer or Module."""
    return _summed_at.get((threading.get_ident(), ranks), 0)


def is_latest_short(ranks: Ranks, since: int) -> bool:
    """Whether the latest batch is a short one, and has come after that time."""
    record = _records.get(ranks)
    return bool(record and not record.batches_since and record.latest > since)


def marks_since(ranks: Ranks, time: int) -> int:
    marks = _records[ranks].marks if ranks in _records else None
    return sum(mark > time for mark in marks) if marks and marks[-1] > time else 0


def may_be_in_use(ranks: Ranks) -> bool:
    return ranks in _records and _records[ranks].batches_since < _AHEAD
