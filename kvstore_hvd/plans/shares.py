"""How many samples of a batch each rank gets, if the ranks differ in speed, and when that changes.

Times are noisy, and a change has a price: MXNet prepares its operators for the new shapes, and
--split makes a new trial. So shares change only if nearly all recent rounds would have been
faster for it, and each change needs twice as many rounds as the one before.
"""

from __future__ import annotations

import collections
import functools
import heapq
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kvstore_hvd.plans.layout import Span, end_to_end

# A model may treat a lone sample otherwise, and a rank with none could not show that it has
# become faster.
LEAST_SHARE = 2
ROUND_SECONDS = 0.25
LEAST_GAIN = 1.05
FEWEST_ROUNDS, MOST_ROUNDS = 2, 64

Speeds = tuple[float, ...]  # of each rank; only their ratios count


class Work(NamedTuple):
    """What one rank has done, and its own time for that."""

    batches: float = 0
    samples: float = 0
    seconds: float = 0

    def plus(self, other: Work) -> Work:
        return Work(*map(sum, zip(self, other)))


@functools.lru_cache(1024)
def spans_by_speed(total: int, speeds: Speeds) -> Sequence[Span]:
    """The division with which the last rank is done soonest. Equal speeds give `even_spans`."""
    least = min(LEAST_SHARE, total // len(speeds))
    samples_per_speed = (total - least * len(speeds)) / sum(speeds)
    counts = [max(least, int(samples_per_speed * speed)) for speed in speeds]
    # Each remaining sample goes to the rank that would be done with it first.
    ends = sorted(((counts[rank] + 1) / speed, rank) for rank, speed in enumerate(speeds))
    for _ in range(total - sum(counts)):
        _, rank = ends[0]
        counts[rank] += 1
        heapq.heapreplace(ends, ((counts[rank] + 1) / speeds[rank], rank))
    return end_to_end(counts)


def duration(spans: Sequence[Span], speeds: Speeds) -> float:
    return max((stop - start) / speed for (start, stop), speed in zip(spans, speeds))


class Shares:
    """Ranks that give it the same figures get the same spans."""

    def __init__(self, ranks: int) -> None:
        self.speeds: Speeds = (1.0,) * ranks
        self._open_round = [Work()] * ranks
        self._rounds: collections.deque[Speeds] = collections.deque(maxlen=FEWEST_ROUNDS)

    def spans(self, total: int) -> Sequence[Span]:
        return spans_by_speed(total, self.speeds)

    def note(self, everyones: Sequence[Work]) -> bool:
        """Takes each rank's work since the last call. Returns whether the shares have changed."""
        works = self._open_round = list(map(Work.plus, self._open_round, everyones))
        if not all(map(all, works)) or max(work.seconds for work in works) < ROUND_SECONDS:
            return False
        self._open_round = [Work()] * len(works)
        speeds = [work.samples / work.seconds for work in works]
        self._rounds.append(tuple(speed / sum(speeds) for speed in speeds))
        usual_batch = round(sum(work.samples / work.batches for work in works))
        return len(self._rounds) == self._rounds.maxlen and self._change_if_faster(usual_batch)

    def _change_if_faster(self, total: int) -> bool:
        speeds = tuple(map(statistics.median, zip(*self._rounds)))
        old, new = self.spans(total), spans_by_speed(total, speeds)
        gains = sorted(duration(old, seen) / duration(new, seen) for seen in self._rounds)
        if gains[len(gains) // 4] < LEAST_GAIN:
            return False
        self.speeds = speeds
        self._rounds = collections.deque(maxlen=min(2 * len(gains), MOST_ROUNDS))
        return True
