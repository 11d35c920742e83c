"""Lets a source of batches draw from the script's generators, and draw the same again later.

A sampler shuffles by NumPy's or Python's global generator, and so does the script between two
batches. To repeat the sampler's draws without the script's, it is enough to know where the
generator stood each time that the script had moved it. That is usually once an epoch, or once in
all.
"""

from __future__ import annotations

import contextlib
import random
import struct
import zlib
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

_NUMPY, _PYTHON = struct.Struct("<2496siid"), struct.Struct("<625I?d")
# A state has 2.5 kB. After so many, the source gets a stream of its own, and the log stops growing.
LONGEST = 256


class Generator(NamedTuple):
    """A library's global generator, with its state as bytes."""

    read: Callable[[], bytes]
    write: Callable[[bytes], None]
    seed: Callable[[int], None]


def _read_numpy() -> bytes:
    state: Any = np.random.get_state()
    return _NUMPY.pack(state[1].tobytes(), *state[2:])


def _write_numpy(state: bytes) -> None:
    words, place, has_gauss, gauss = _NUMPY.unpack(state)
    np.random.set_state(("MT19937", np.frombuffer(words, "uint32"), place, has_gauss, gauss))


def _read_python() -> bytes:
    _, words, gauss = random.getstate()
    return _PYTHON.pack(*words, gauss is not None, gauss or 0)


def _write_python(state: bytes) -> None:
    *words, has_gauss, gauss = _PYTHON.unpack(state)
    random.setstate((3, tuple(words), gauss if has_gauss else None))


GENERATORS = (
    Generator(_read_numpy, _write_numpy, np.random.seed),
    Generator(_read_python, _write_python, random.seed),
)


class Move(NamedTuple):
    """How a call has moved the script's generator."""

    checksum: int  # of the state before
    state: bytes

    def follow(self, generator: Generator) -> None:
        """Ranks that the script has seeded alike stay alike, though only one has made the call."""
        if zlib.crc32(generator.read()) == self.checksum:
            generator.write(self.state)


class DrawLog:
    """What the numbered calls of one source have drawn from one generator."""

    def __init__(self, generator: Generator) -> None:
        self.starts: dict[int, bytes] = {}  # of the calls that did not go on from the last draw
        self.latest: bytes | None = None  # the state after the last draw
        self.move: Move | None = None  # by the last call
        self._generator = generator
        self._left: bytes | None = None  # the script's state, as we last left it

    @property
    def is_untouched(self) -> bool:
        """Whether the script has drawn nothing since the source did."""
        return self._generator.read() == self._left

    def resume(self, is_untouched: bool) -> None:
        """On other ranks a load gives the script other numbers, which is no draw of its own."""
        self._left = self._generator.read() if is_untouched else None

    @contextlib.contextmanager
    def call(self, number: int, is_repeated: bool) -> Iterator[None]:
        scripts = self._generator.read()
        start = self._start(number, is_repeated, scripts)
        if start != scripts:
            self._generator.write(start)
        self.move = None
        try:
            yield
        finally:
            end = self._generator.read()
            if end != start:
                if start != self.latest:
                    self.starts[number] = start
                self.latest = end
            if end != scripts and (is_repeated or start != scripts):
                self._generator.write(scripts)
            elif end != scripts:
                self._left, self.move = end, Move(zlib.crc32(scripts), end)

    def _start(self, number: int, is_repeated: bool, scripts: bytes) -> bytes:
        if number in self.starts:
            return self.starts[number]
        if self.latest and (is_repeated or scripts == self._left or len(self.starts) > LONGEST):
            return self.latest
        if len(self.starts) < LONGEST:
            return scripts
        self._generator.seed(zlib.crc32(scripts))
        return self._generator.read()
