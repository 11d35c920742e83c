"""The order of an epoch's samples, and each rank's share of it.

A small data set is shuffled as a table. A large one's order is computed place by place, by a
Feistel network, so that no rank needs memory for all the samples. Checkpoints name places in these
orders, so neither may ever change.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

LARGEST_TABLE = 1 << 22
_CHUNK = 1 << 16
_ROUNDS = 6


class EpochOrder(NamedTuple):
    """All samples, in the order of one epoch."""

    length: int
    key: tuple[int, int] | None  # the seed and the epoch; None if they are not shuffled
    by_table: bool = False  # however many they are

    def at(self, places: range) -> Iterator[int]:
        """The samples at these places. Beyond its end, the order begins again."""
        starts = range(0, len(places), _CHUNK)
        parts = (places[start : start + _CHUNK] for start in starts)
        chunks = (np.arange(part.start, part.stop, part.step) % self.length for part in parts)
        if self.key and (self.by_table or self.length <= LARGEST_TABLE):
            table = np.arange(self.length, dtype=np.min_scalar_type(self.length))
            np.random.default_rng(self.key).shuffle(table)
            found = [table[chunk] for chunk in chunks]
            return (sample for chunk in found for sample in chunk.tolist())
        return (sample for chunk in chunks for sample in self._permuted(chunk).tolist())

    def _permuted(self, places: np.ndarray) -> np.ndarray:
        if not self.key:
            return places
        keys = np.random.SeedSequence(self.key).generate_state(_ROUNDS, np.uint64)
        half = np.uint64(((self.length - 1).bit_length() + 1) // 2)
        values, due = places.astype(np.uint64), np.arange(len(places))
        while len(due):  # the network permutes a power of four, so apply it until the value fits
            left, right = values[due] >> half, values[due] % (np.uint64(1) << half)
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
                left, right = right, left ^ (mixed >> (np.uint64(64) - half))
            values[due] = (left << half) | right
            due = due[values[due] >= self.length]
        return values


class EpochSplit(NamedTuple):
    """How ranks take an order's samples in turn, and what they do with an incomplete last turn."""

    ranks: int
    drop_last: bool
    pad: bool

    def places(self, length: int, start: int, rank: int) -> range:
        left = max(length - start, 0)
        if self.drop_last:
            left -= left % self.ranks
        elif self.pad:
            left += -left % self.ranks
        return range(start + rank, start + left, self.ranks)

    def share(self, order: EpochOrder, start: int, skipped: Set[int], rank: int) -> Iterator[int]:
        """One rank's part of the samples from the place `start` on, other than the `skipped`."""
        if not skipped:
            yield from order.at(self.places(order.length, start, rank))
            return
        rest = (one for one in order.at(range(start, order.length)) if one not in skipped)
        while turn := list(itertools.islice(rest, self.ranks)):
            if len(turn) < self.ranks and self.drop_last:
                return
            if len(turn) < self.ranks and self.pad:
                turn += order.at(range(self.ranks - len(turn)))
            yield from turn[rank : rank + 1]
