"""Where a quantizer's digits lie in its messages, and how many bytes those have.

A buffer is cut into equal parts, and each part into rows. A column of a part becomes one byte of
that part's message. With one part, every rank gets every rank's message, so its bytes grow with the
ranks. With a part for each rank, a rank adds up only its own part, and the ranks gather the
results, which are called tallies.

A tally has, for each value of a part, the position of its sum among all the sums that can occur.
For 1bit that is the count of the ranks that have sent +1. For 2bit a count would not do, since a
threshold such as 0.1 rounds in a way that depends on the order of the terms.

    message:  byte[column]                 has the digits of  value[row, column] for all rows
    tally:    byte[plane, row, column]     has bit `plane` of value[row, k * columns / 8 + column]
                                           as its bit k

Each message and each tally ends with a byte that says whether all its values were finite.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

# At 1 Gbit/s, these bytes take about as long as a second collective adds to a bucket's sum.
_LEAST_SAVED_BYTES = 32 << 10


class Digits(NamedTuple):
    """A value's digit is the number of `bounds` that it exceeds, and stands for that level."""

    bounds: tuple[float, ...]
    levels: tuple[float, ...]
    length: int  # of the buffer
    ranks: int
    tallied: bool = False

    @property
    def parts(self) -> int:
        return self.ranks if self.tallied else 1

    @property
    def rows(self) -> int:
        """A byte holds eight bits, or five three-valued digits."""
        return 8 if len(self.levels) == 2 else 5

    @property
    def columns(self) -> int:
        unit = 8 if self.tallied else 1
        return -(-self.length // (self.parts * self.rows * unit)) * unit

    @property
    def sums(self) -> np.ndarray:
        """All that can occur, in ascending order, and then NaN up to a power of two."""
        return _sums(self.levels, self.ranks)

    @property
    def planes(self) -> int:
        return (len(self.sums) - 1).bit_length()

    @property
    def message_bytes(self) -> int:
        return self.columns + 1

    @property
    def tally_bytes(self) -> int:
        return self.planes * self.rows * self.columns // 8 + 1

    @property
    def moved_bytes(self) -> int:
        """What a rank sends in one sum, and also what it receives."""
        return (self.ranks - 1) * (self.message_bytes + self.tallied * self.tally_bytes)

    def cheapest(self) -> Digits:
        """Tallies cost a second collective and a search, so they must save a good deal."""
        tallied = self._replace(tallied=True)
        saved = self.moved_bytes - tallied.moved_bytes
        return tallied if saved >= max(self.moved_bytes / 4, _LEAST_SAVED_BYTES) else self


@functools.lru_cache(maxsize=16)
def _sums(levels: tuple[float, ...], ranks: int) -> np.ndarray:
    sums = np.zeros(1, "float32")
    with np.errstate(all="ignore"):  # a huge threshold overflows here as it does in the real sum
        for _ in range(ranks):
            sums = np.unique(sums[:, None] + np.array(levels, "float32"))
    padding = max(1 << (len(sums) - 1).bit_length(), 2) - len(sums)
    return np.pad(sums, (0, padding), constant_values=np.nan)
