"""Tells from the ranks' counts of collectives who waits for whom, and puts it in words.

A rank that has started a collective fewer times than another member of its group keeps that
member waiting. This needs no look into MXNet's queue, and holds whatever the others block in.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Ranks = tuple[int, ...]
# A group's ranks, as a range where they are evenly spaced: it is as small for any number of ranks.
Members = Sequence[int]
# A group, and the header or one of the slots that the other collectives are counted in.
Tally = tuple[Members, str]
_MOST_NAMED = 8
HANDSHAKE = "header"
# MXNet's engine starts these collectives, and may do so after the script has ended.
IN_OPERATOR = "a BatchNorm over several ranks"
REMEDY = (
    "All ranks must make this call, and make their collective calls in the same order. "
    "If the ranks hold different numbers of batches, use DistributedSampler or join()."
)


class Phase(enum.IntEnum):
    """How far a rank has come on its way to the end of the job."""

    RUNNING = 0
    ENDED = 1  # the script is over, but collectives may still be queued
    DRAINED = 2
    RELEASED = 3  # rank 0's word that every rank has drained


@dataclass
class Status:
    """What a rank tells rank 0 of its progress, or rank 0 tells all of the job's."""

    counts: dict[Tally, int] = field(default_factory=dict)
    latest: dict[Tally, str] = field(default_factory=dict)  # the name of the last one counted
    place: str = ""
    phase: Phase = Phase.RUNNING
    ended_early: frozenset[int] = frozenset()  # rank 0's word that these have failed the job


class Lag(NamedTuple):
    """A rank that has started fewer collectives than another member of its group."""

    group: Members
    name: str
    rank: int
    started: int

    def is_hopeless(self, phase: Phase) -> bool:
        """Whether the rank, having come to that phase, can never catch up."""
        return phase >= (Phase.DRAINED if self.name == IN_OPERATOR else Phase.ENDED)


def compact(ranks: Ranks) -> Members:
    if len(ranks) < 2:
        return ranks
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    return spaced if tuple(spaced) == ranks else ranks


def find_lags(statuses: Mapping[int, Status]) -> set[Lag]:
    # Hashing a tuple of ranks takes as long as it is, so each object is looked up only once.
    groups: dict[Members, dict[str, dict[int, int]]] = {}
    by_identity: dict[int, dict[str, dict[int, int]]] = {}
    for rank, status in statuses.items():
        for (group, name), count in status.counts.items():
            if id(group) not in by_identity:
                by_identity[id(group)] = groups.setdefault(group, defaultdict(dict))
            by_identity[id(group)][name][rank] = count
    lags = set()
    for group, names in groups.items():
        for name, counts in names.items():
            most = max(counts.values())
            behind = (rank for rank in group if counts.get(rank, 0) < most)
            lags |= {Lag(group, name, rank, counts.get(rank, 0)) for rank in behind}
    return lags


def explain(lags: Iterable[Lag], statuses: Mapping[int, Status], seconds: float) -> str:
    lines = []
    telling: dict[int, Lag] = {}
    for lag in sorted(lags, key=lambda lag: (lag.name != HANDSHAKE, lag.name)):
        telling.setdefault(lag.rank, lag)
    late = sorted(telling)
    for rank in late[:_MOST_NAMED]:
        lag = telling[rank]
        key = lag.group, lag.name
        ahead = [r for r in lag.group if statuses[r].counts.get(key, 0) > lag.started]
        what = statuses[ahead[0]].latest.get(key, lag.name)
        waiting = f"{name_ranks(ahead)} {'is' if len(ahead) == 1 else 'are'} waiting for it."
        if lag.is_hopeless(statuses[rank].phase):
            lines.append(f"Rank {rank} has ended without reaching {what}; {waiting}")
        else:
            lines.append(f"Rank {rank} has not reached {what} after {seconds:g} s; {waiting}")
            if statuses[rank].place:
                lines.append(f"Rank {rank} is at {statuses[rank].place}.")
    if late[_MOST_NAMED:]:
        lines.append(f"Also late: {name_ranks(late[_MOST_NAMED:])}.")
    return "\n".join([*lines, REMEDY])


def name_ranks(ranks: Iterable[int]) -> str:
    *most, last = map(str, ranks)
    if len(most) > 8:
        return f"ranks {', '.join(most[:8])} and {len(most) - 7} more"
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
