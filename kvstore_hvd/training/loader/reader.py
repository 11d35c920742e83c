"""Reads a source of batches, and after a load brings a new one to where the saved one was.

A source's state may lie anywhere: in a list that it shuffles in place, in a closure, or in MXNet's
native code. So we do not save that state. We note the calls that the source has had and the random
numbers that it has drawn, and a resume makes the same calls again. A checksum of the batches of the
last pass shows whether that has worked.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd.randomness.draw_log import GENERATORS, DrawLog, Move
from kvstore_hvd.randomness.state import State
from kvstore_hvd.training.loader import orders

END: Any = object()
# A pass usually opens with `reset`, if the source has one, and then `iter`. A source that has both
# `reset` and an `__iter__` of its own may do anything in either, so it gets only the script's call.
USUAL, RESET, ITER, NEXT = "usual", "reset", "iter", "next"


def has_reset(source: object) -> bool:
    return callable(getattr(source, "reset", None))


def is_data_iter(source: object) -> bool:
    """Whether its passes begin by `reset` alone, since its `__iter__` is just `return self`."""
    code = getattr(getattr(type(source), "__iter__", None), "__code__", None)
    stock = mx.io.DataIter.__iter__.__code__
    return has_reset(source) and code is not None and code.co_code == stock.co_code


class Reader:
    """With a `dataset`, the source is a batch sampler."""

    def __init__(self, source: Any, dataset: object | None) -> None:
        self.checksum = 0  # of this pass's batches
        self._source, self._dataset = source, dataset
        self._iterator: Iterator[Any] | None = None
        self._start: orders.Start | None = None
        self._counts = [0]  # the calls of `next` before the first `begin`, and after each
        self._openings: list[str] = []  # of each `begin`
        self._calls = 0
        self._known = 0  # the calls that the saved run has made, some of them to fetch ahead
        self._logs = [DrawLog(generator) for generator in GENERATORS]
        self._due: dict[str, Any] | None = None  # loaded, and not yet repeated

    @property
    def moves(self) -> list[Move | None]:
        return [log.move for log in self._logs]

    def is_own_iterator(self) -> bool:
        return self._iterator is self._source

    def begin(self, opening: str) -> None:
        self._known = 0
        for log in self._logs:
            log.starts = _before(self._calls, log.starts)
        self._begin(opening)

    def next(self) -> Any:
        with self._call():
            self._counts[-1] += 1
            if self._iterator is None:
                self._iterator = iter(self._source)
            batch = next(self._iterator, END)
        if batch is not END:
            if self._dataset is not None:
                batch = list(batch)
            self.checksum = zlib.crc32(str(orders.digest(batch)).encode(), self.checksum)
        return batch

    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self._source)
        return None

    def saved(self) -> dict[str, Any]:
        own = self._due or {
            "calls": list(self._counts),
            "openings": list(self._openings),
            "order": self._start and _as_array(self._start.order),
            "draws": [{n: _as_array(s) for n, s in log.starts.items()} for log in self._logs],
        }
        return {**own, "untouched": [log.is_untouched for log in self._logs]}

    def resume(self, saved: dict[str, Any]) -> None:
        self._due = saved
        for log, is_untouched in zip(self._logs, saved["untouched"]):
            log.resume(is_untouched)

    def catch_up(self, taken: int | None) -> Iterator[None]:
        """Repeats the saved calls, and in the last pass only `taken`. Yields after each."""
        saved: Any = self._due
        counts = list(saved["calls"])
        openings = list(saved.get("openings", [USUAL] * (len(counts) - 1)))  # older ones lack them
        self._due, self._known = None, len(counts) - 1 + sum(counts)
        if taken is not None:
            counts[-1] = taken
        scripts = State.read()  # the source may draw from MXNet too
        self._prepare(saved, counts, openings)
        for number in range(len(self._counts) - 1, len(counts)):
            if number == len(self._counts):
                self._begin(openings[number - 1])
            while self._counts[-1] < counts[number]:
                self.next()
                yield
        scripts.write()

    def _prepare(self, saved: dict[str, Any], counts: list[int], openings: list[str]) -> None:
        """A source that has had only the first of the saved calls goes on from there."""
        start, last = self._started(), len(self._counts) - 1
        order = start.order if saved["order"] is None else saved["order"].tobytes()
        draws = [{n: state.tobytes() for n, state in one.items()} for one in saved["draws"]]
        is_on_the_way = (
            order == start.order
            and last < len(counts)
            and self._counts[:last] == counts[:last]
            and self._openings == openings[:last]
            and self._counts[last] <= counts[last]
            and [log.starts for log in self._logs] == [_before(self._calls, one) for one in draws]
        )
        if not is_on_the_way:
            if self._calls:
                start.rewind()
            start.arrange(order)
            self._counts, self._calls, self.checksum, self._iterator = [0], 0, 0, None
            self._openings = []
            for log in self._logs:
                log.latest = None
        for log, starts in zip(self._logs, draws):
            log.starts = starts

    def _started(self) -> orders.Start:
        self._start = self._start or orders.Start(self._source, self._dataset)
        return self._start

    def _begin(self, opening: str) -> None:
        with self._call():
            self._counts.append(0)
            self._openings.append(opening)
            self.checksum, self._iterator = 0, None
            if opening in (USUAL, RESET) and self._dataset is None and has_reset(self._source):
                self._source.reset()
            if opening == ITER:
                self._iterator = iter(self._source)
            elif opening != USUAL and isinstance(self._source, Iterator):
                self._iterator = self._source

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        self._started()
        number, self._calls = self._calls, self._calls + 1
        with contextlib.ExitStack() as stack:
            for log in self._logs:
                stack.enter_context(log.call(number, is_repeated=number < self._known))
            yield


def _before(number: int, starts: dict[int, bytes]) -> dict[int, bytes]:
    return {call: state for call, state in starts.items() if call < number}


def _as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "uint8")
