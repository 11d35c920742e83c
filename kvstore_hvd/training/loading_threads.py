"""Makes the random numbers of a DataLoader's threads follow from each batch's place.

MXNet has generators for each thread, which we seed. But all threads share NumPy's and Python's,
and take from them in no fixed order. So a pass loads its first batch while the script waits, with
those seeded too. If it has drawn from them, or the data set holds a generator, so are all its
other batches. Otherwise they are fetched ahead as usual.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from kvstore_hvd import messages, randomness
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.randomness import held
from kvstore_hvd.randomness.draw_log import GENERATORS
from kvstore_hvd.reach import DataReach


class ThreadedPass:
    """One pass's tasks. It stands in for the result of each, since they are fetched in order."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._waiting: collections.deque[tuple[Any, ...]] = collections.deque()
        self._running: collections.deque[Any] = collections.deque()
        self._draws: bool | None = None  # not known before the first batch

    def submit(self, seeds: Sequence[int], place: Sequence[int], call: Sequence[Any]) -> Any:
        self._waiting.append((seeds, place, *call))
        self._fetch_ahead()
        return self

    def get(self, timeout: float) -> object:
        if self._running:
            return self._running.popleft().get(timeout)
        scripts = _states()
        try:
            task = self._waiting.popleft()
            batch, has_drawn = self._pool.apply_async(_load_alone, task).get(timeout)
        finally:
            for generator, state in zip(GENERATORS, scripts):
                generator.write(state)
        if self._draws is None:
            self._draws = has_drawn
            if has_drawn:
                messages.warn(
                    "This data set draws from a generator of NumPy's or Python's, which threads "
                    "share. So that a run can be repeated, its batches are not fetched ahead. "
                    "Leave out thread_pool=True, and worker processes will fetch them."
                )
        self._fetch_ahead()
        return batch

    def _fetch_ahead(self) -> None:
        while self._draws is False and self._waiting:
            self._running.append(self._pool.apply_async(_load_ahead, self._waiting.popleft()))


def _load_alone(seeds: Sequence[int], place: Sequence[int], *call: Any) -> tuple[object, bool]:
    randomness.seed_thread(seeds, place)
    randomness.seed_shared(seeds, place)
    before, own = _states(), DataReach(loaders.used_by(*call)).generators
    with held.branched(own, place):
        return call[0](*call[1:]), bool(own) or _states() != before


def _load_ahead(seeds: Sequence[int], place: Sequence[int], *call: Any) -> object:
    randomness.seed_thread(seeds, place)
    return call[0](*call[1:])


def _states() -> list[bytes]:
    return [generator.read() for generator in GENERATORS]
