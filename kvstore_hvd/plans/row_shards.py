"""Divides a table's rows among ranks, in turn.

Each round gives every rank one of the next rows, so ids that are sorted by frequency spread
evenly. A hash of the round says who gets the first, so ids with a common stride spread too.
Checkpoints hold rows in this order: it must never change.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Union

import numpy as np

from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.layout import Span

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class RowShard(NamedTuple):
    """The rows of a tensor that one of several ranks holds, in ascending order."""

    whole: Shape
    part: int
    parts: int

    def __repr__(self) -> str:
        """Checkpoints hold a digest of this text, by which they know a layout of ranks."""
        return f"Deal(whole={self.whole}, part={self.part}, parts={self.parts})"

    @property
    def shape(self) -> Shape:
        rounds = self.whole[0] // self.parts
        return rounds + int(self.rows(np.array([rounds]))[0] < self.whole[0]), *self.whole[1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Which rows lie at these places of this part."""
        return places * self.parts + (self.part - self._first_owners(places)) % self.parts

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part, and its place there."""
        places = rows // self.parts
        return (rows + self._first_owners(places)) % self.parts, places

    def cut(self, span: Span) -> list[RowShard]:
        if span != (0, self.size):
            raise ValueError("A table's shard of rows cannot be divided again.")
        return [self]

    def _first_owners(self, rounds: np.ndarray) -> np.ndarray:
        return ((rounds.astype("uint64") * _GOLDEN_RATIO) >> np.uint64(32)).astype("int64")


Region = Union[Box, RowShard]


def copy_shared(
    source: Region, values: np.ndarray, target: Region, out: np.ndarray, first: int = 0
) -> None:
    """Copies what two regions of a tensor have in common. `out` holds `target`, and `values` holds
    some rows of `source`, from its place `first` on."""
    places = np.arange(first, first + len(values))
    rows = source.rows(places) if isinstance(source, RowShard) else source.start[0] + places
    if isinstance(target, RowShard):
        owners, places = target.locate(rows)
        wanted = owners == target.part
    else:
        places = rows - target.start[0]
        wanted = (places >= 0) & (places < len(out))
    given, kept = _one_row(source), _one_row(target)
    if columns := given.meet(kept):
        out[(places[wanted], *columns.within(kept))] = values[(wanted, *columns.within(given))]


def _one_row(region: Region) -> Box:
    if isinstance(region, RowShard):
        return Box.whole(region.whole[1:])
    return Box(region.start[1:], region.shape[1:])
