"""Tells from the ranks' counts of collectives who waits for whom, and puts it in words.

A rank that has started a collective fewer times than another member of its group keeps that
member waiting. This needs no look into MXNet's queue, and holds whatever the others block in.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Ranks = tuple[int, ...]
MEETING = "header"


class Phase(enum.IntEnum):
    RUNNING = 0
    ENDED = 1  # the script is over, but collectives may still be queued
    DRAINED = 2
    RELEASED = 3  # rank 0's word that every rank has drained


@dataclass
class Status:
    counts: dict[tuple[Ranks, str], int] = field(default_factory=dict)
    occasions: dict[Ranks, str] = field(default_factory=dict)
    place: str = ""
    phase: Phase = Phase.RUNNING


class Lag(NamedTuple):
    group: Ranks
    name: str
    rank: int
    started: int


def find_lags(statuses: Mapping[int, Status]) -> set[Lag]:
    furthest: dict[tuple[Ranks, str], int] = {}
    for status in statuses.values():
        for key, count in status.counts.items():
            furthest[key] = max(count, furthest.get(key, 0))
    return {
        Lag(*key, rank, count)
        for key, most in furthest.items()
        for rank in key[0]
        if (count := statuses[rank].counts.get(key, 0)) < most
    }


def explain(lags: Iterable[Lag], statuses: Mapping[int, Status], seconds: float) -> str:
    lines = []
    telling: dict[int, Lag] = {}
    for lag in sorted(lags, key=lambda lag: (lag.name != MEETING, lag)):
        telling.setdefault(lag.rank, lag)
    for rank, lag in sorted(telling.items()):
        key = lag.group, lag.name
        ahead = [r for r in lag.group if statuses[r].counts.get(key, 0) > lag.started]
        what = statuses[ahead[0]].occasions[lag.group] if lag.name == MEETING else lag.name
        waiting = f"{name_ranks(ahead)} {'is' if len(ahead) == 1 else 'are'} waiting for it."
        if statuses[rank].phase > Phase.RUNNING:
            lines.append(f"Rank {rank} has ended without reaching {what}; {waiting}")
        else:
            lines.append(f"Rank {rank} has not reached {what} after {seconds:g} s; {waiting}")
            if statuses[rank].place:
                lines.append(f"Rank {rank} is at {statuses[rank].place}.")
    return "\n".join([*lines, remedy(" ".join(lines))])


def remedy(text: str) -> str:
    if "step " in text:
        return "If the ranks hold different numbers of batches, use DistributedSampler or join()."
    return "All ranks must make this call, and make their collective calls in the same order."


def name_ranks(ranks: Iterable[int]) -> str:
    *most, last = map(str, ranks)
    if len(most) > 8:
        return f"ranks {', '.join(most[:8])} and {len(most) - 7} more"
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
