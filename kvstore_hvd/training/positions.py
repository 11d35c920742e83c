"""How far a sampler has come, and what that means on another number of ranks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvstore_hvd.plans.epochs import EpochOrder, EpochSplit


class Ahead(NamedTuple):
    """The batches that the script has had, from a batch sampler that holds further samples back."""

    batches: int
    checksum: int
    generators: Any  # NumPy's and Python's, as they were before the first of those batches
    samples: Sequence[int]  # those of the batches are the first `length`, as the list grows on
    length: int


class Position(NamedTuple):
    """One rank's place in its share of an epoch."""

    epoch: int = 0
    # What the ranks divide is the epoch's order from `start` on, without the `skipped` samples.
    # Only a resume on other ranks sets these two.
    start: int = 0
    skipped: frozenset[int] = frozenset()
    by_table: bool = False  # format versions 1 to 3 knew no other order
    taken: int = 0  # of this rank's share, which are done with
    omitted: frozenset[int] = frozenset()  # those after them that are done with too
    carried: tuple[int, ...] = ()  # from the last epoch, and due before the share
    ahead: Ahead | None = None  # what has happened since the position that the other fields give
    begun: bool = False  # whether the pass has been started in this process

    def settled(self) -> Position:
        """The same place, for when the batches that led there cannot be made again."""
        done = frozenset(self.ahead.samples[: self.ahead.length] if self.ahead else ())
        carried = tuple(sample for sample in self.carried if sample not in done)
        omitted = self.omitted | done.difference(self.carried)
        return self._replace(omitted=omitted, carried=carried, ahead=None)


def to_plain(position: Position) -> dict[str, Any]:
    plain: dict[str, Any] = position._asdict()
    plain |= {name: sorted(plain[name]) for name in ("skipped", "omitted")}
    plain["carried"] = list(position.carried)
    if ahead := position.ahead:
        plain["ahead"] = ahead._replace(samples=ahead.samples[: ahead.length])._asdict()
    del plain["begun"]
    return plain


def from_plain(plain: Mapping[str, Any]) -> Position:
    return Position(**plain)._replace(
        skipped=frozenset(plain["skipped"]),
        omitted=frozenset(plain["omitted"]),
        carried=tuple(plain["carried"]),
        ahead=plain["ahead"] and Ahead(**plain["ahead"]),
    )


def join(positions: Sequence[Position], order: EpochOrder, division: EpochSplit) -> Position:
    """All ranks' positions in one epoch, as that of a pass which has yet to be divided."""
    positions = [position.settled() for position in positions]
    first = positions[0]
    turns = 0 if first.skipped else min(position.taken for position in positions)
    skipped = set(first.skipped)
    for rank, position in enumerate(positions):
        if position.taken > turns:
            share = division.share(order, first.start, first.skipped, rank)
            skipped.update(itertools.islice(share, turns, position.taken))
        skipped |= position.omitted
    in_turn = itertools.zip_longest(*(position.carried for position in positions))
    carried = tuple(sample for turn in in_turn for sample in turn if sample is not None)
    start = first.start + turns * division.ranks
    return Position(first.epoch, start, frozenset(skipped), first.by_table, carried=carried)


def divide(joined: Position, division: EpochSplit, rank: int) -> Position:
    carried = joined.carried
    places = division._replace(drop_last=False).places(len(carried), 0, rank)
    return joined._replace(carried=tuple(carried[place % len(carried)] for place in places))
