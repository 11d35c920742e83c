"""Counts a sample as done when the script gets its batch, and not when it is drawn.

A loader draws batches ahead for its workers. A batch sampler may draw samples ahead too, such as a
pool that it sorts by length. So while a batch sampler makes a batch, the DistributedSamplers that
it draws from stay where they are, and only report here. They move once that batch is handed over.

If the batch sampler then holds no sample back, a pass can simply begin at that place. Otherwise the
position names the last such place, and the batches since. A resumed pass begins there, makes those
batches again and drops them. Should they come out differently, it leaves out their samples.
"""

from __future__ import annotations

import collections
import contextlib
import random
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvstore_hvd.training.positions import Ahead, Position

_END: Any = object()
_thread = threading.local()


class Move(NamedTuple):
    """A sampler's new position, and the version of the one that its pass began at."""

    position: Position
    version: int


class Source(Protocol):
    """A DistributedSampler."""

    def _deliver(self, move: Move) -> None: ...

    def _dropped_at(self, position: Position) -> None: ...


class Draws:
    """What one pass of a batch sampler has drawn from one sampler."""

    def __init__(self, position: Position, version: int) -> None:
        self.version = version
        self.base = position  # the last place at which nothing was held back
        self.latest = position
        self.has_ended = False
        self.leftover: tuple[int, ...] = ()  # what the batch sampler keeps for the next epoch


class Batches(Iterator[Any]):
    """One pass over a batch sampler."""

    _generators: Any  # as they were before the first draw since the last `_reset`

    def __init__(self, batch_sampler: Iterable[Any]) -> None:
        self.draws: dict[Any, Draws] = {}
        self.undelivered: collections.deque[dict[Any, Move]] = collections.deque()
        self._batch_sampler = batch_sampler
        self._iterator: Iterator[Any] | None = None
        self._replay: tuple[Ahead, Any] | None = None  # with the generators to go on with after it
        self._may_replay = True
        self._delivered: dict[Any, Move] = {}
        self._reset()

    def __next__(self) -> Any:
        batch, checksum = self._draw(0)
        if self._replay:
            batch = self._catch_up(checksum, *self._replay)
        self.undelivered.append({one: self._move(one, batch is _END) for one in self.draws})
        if batch is _END:
            raise StopIteration
        return batch

    def deliver(self) -> None:
        """The script has got the oldest batch, or has learnt that there is no other."""
        if self.undelivered:
            self._delivered = self.undelivered.popleft()
            for sampler, move in self._delivered.items():
                sampler._deliver(move)  # noqa: SLF001

    def delivered(self) -> Iterator[Any]:
        """For a loader that fetches nothing ahead."""
        try:
            for batch in self:
                self.deliver()
                yield batch
            self.deliver()
        finally:
            self.close()

    def close(self) -> None:
        """The script has let go of the iterator."""
        self._iterator = None
        for sampler, move in self._delivered.items():
            sampler._dropped_at(move.position)  # noqa: SLF001

    def begin(self, sampler: Source, at: Position, version: int) -> Position:
        """A sampler starts a pass. Returns the place to start at."""
        if at.ahead and not self._may_replay:
            at = at.settled()
        if at.ahead and not self._replay:
            self._replay = at.ahead, _generators()
            _set_generators(at.ahead.generators)
        at = base = at._replace(ahead=None)
        if earlier := self.draws.get(sampler):  # what is held back of the last pass rolls over
            held = self._held - collections.Counter(earlier.base.carried)
            base = at._replace(carried=tuple(held.elements()) if self._knows_samples() else ())
            self._reset(base.carried)
        self.draws[sampler] = Draws(base, version)
        return at

    def drew(self, sampler: Source, before: Position, move: Move, sample: int) -> None:
        if sampler not in self.draws:  # the batch sampler has kept its iterator from another pass
            self.draws[sampler] = Draws(before, move.version)
        self.draws[sampler].latest = move.position
        self._generators = self._generators or _generators()
        self._held[sample] += 1
        self._surplus += 1

    def _reset(self, held: tuple[int, ...] = ()) -> None:
        self._held, self._surplus = collections.Counter(held), len(held)
        self._done: list[int] = []
        self._batches = self._checksum = 0
        self._generators = None
        self._has_foreign = False  # whether a batch has had other items than the drawn samples

    def _knows_samples(self) -> bool:
        return len(self.draws) == 1 and not self._has_foreign

    def _draw(self, checksum: int) -> tuple[Any, int]:
        """The next batch, and that checksum continued by it."""
        with _reporting_to(self):
            if self._iterator is None:
                self._iterator = iter(self._batch_sampler)
            batch = next(self._iterator, _END)
        if batch is _END or not self.draws:
            return batch, checksum
        items = list(batch) if isinstance(batch, Collection) else []
        for item in items:
            if isinstance(item, (int, np.integer)) and item in self._held:
                self._done.append(int(item))
                self._held[int(item)] -= 1
                if not self._held[int(item)]:
                    del self._held[int(item)]
            else:
                self._has_foreign = True
        self._surplus -= len(items)
        if not (items and self._held) or (self._has_foreign and self._surplus <= 0):
            self._reset()
            for draws in self.draws.values():
                draws.base = draws.latest
            return batch, checksum
        text = repr(items).encode()
        self._batches, self._checksum = self._batches + 1, zlib.crc32(text, self._checksum)
        return batch, zlib.crc32(text, checksum)

    def _catch_up(self, checksum: int, saved: Ahead, generators: Any) -> Any:
        """Drops the batches that the stopped run had, of which the first has just been drawn."""
        for _ in range(saved.batches - 1):
            _, checksum = self._draw(checksum)
        _set_generators(generators)
        self._replay, self._may_replay = None, False
        if checksum != saved.checksum:
            self._iterator = None
            self.draws.clear()
            self._reset()
        return self._draw(0)[0]

    def _move(self, sampler: Source, at_end: bool) -> Move:
        draws = self.draws[sampler]
        if at_end and draws.has_ended:
            return Move(Position(draws.latest.epoch + 1, carried=draws.leftover), draws.version)
        length = len(self._done) if self._knows_samples() else 0
        ahead = Ahead(self._batches, self._checksum, self._generators, self._done, length)
        position = draws.base._replace(begun=True, ahead=ahead if self._batches else None)
        return Move(position, draws.version)


class Counted:
    """Stands in for a loader's batch sampler."""

    def __init__(self, batch_sampler: Any, prefetched: bool) -> None:
        self._batch_sampler, self._prefetched = batch_sampler, prefetched

    def __iter__(self) -> Iterator[Any]:
        batches = Batches(self._batch_sampler)
        return batches if self._prefetched else batches.delivered()

    def __len__(self) -> int:
        return len(self._batch_sampler)


def drawing() -> Batches | None:
    """The pass for which this thread is making a batch."""
    return getattr(_thread, "batches", None)


@contextlib.contextmanager
def _reporting_to(batches: Batches) -> Iterator[None]:
    outer, _thread.batches = drawing(), batches
    try:
        yield
    finally:
        _thread.batches = outer


def _generators() -> Any:
    return np.random.get_state(), random.getstate()


def _set_generators(states: Any) -> None:
    if states:
        np.random.set_state(states[0])
        random.setstate(states[1])
