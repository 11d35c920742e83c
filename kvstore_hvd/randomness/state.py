"""The global generators of MXNet, NumPy and Python, taken as one."""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.mxcompat import generators
from kvstore_hvd.mxcompat.generators import WORDS

LIBRARIES = ("mxnet", "numpy", "python")


class State(NamedTuple):
    """A copy of what the generators hold."""

    mxnet: np.ndarray
    numpy: Any
    python: Any

    @classmethod
    def read(cls) -> State:
        return cls(generators.read(), np.random.get_state(), random.getstate())

    def write(self) -> None:
        generators.write(self.mxnet)
        np.random.set_state(self.numpy)
        random.setstate(self.python)

    def digests(self, salt: str = "") -> list[int]:
        """A number for each library, which is the same on ranks whose generators are."""
        _, words, *rest = self.numpy
        numpy = words.tobytes() + pickle.dumps(rest)  # an array's pickle differs between versions
        parts = self.mxnet.tobytes(), numpy, pickle.dumps(self.python)
        return [zlib.crc32(part, zlib.crc32(salt.encode())) for part in parts]

    def branch(self, salt: str) -> State:
        """New generators, whose numbers follow from this state and the salt, and repeat none."""
        for_mxnet, for_numpy, for_python = self.digests(salt)
        seeds = np.random.SeedSequence(for_mxnet).generate_state(len(self.mxnet))
        numpy = np.random.RandomState(for_numpy).get_state()
        return State(_seeded(seeds), numpy, random.Random(for_python).getstate())

    def pack(self) -> dict[str, Any]:
        """A small model uses few of MXNet's generators, and the rest follow from their seeds."""
        seeds = self.mxnet[:, 0].copy()
        (used,) = _is_used(self.mxnet).nonzero()
        version, words, gauss = self.python
        return {
            "mxnet": (seeds, used, self.mxnet[used]),
            "numpy": self.numpy,
            "python": (version, np.array(words, "uint32"), gauss),
        }

    @classmethod
    def unpack(cls, packed: dict[str, Any]) -> State:
        seeds, used, their_rows = packed["mxnet"]
        rows = _seeded(seeds)
        rows[used] = their_rows
        version, words, gauss = packed["python"]
        return cls(rows, packed["numpy"], (version, tuple(words.tolist()), gauss))


class Stream:
    """Generators that wait beside the global ones, and take their place for a while."""

    def __init__(self, state: State) -> None:
        self._mxnet = generators.Spare(state.mxnet)
        self._numpy, self._python = state.numpy, state.python

    def read(self) -> State:
        return State(self._mxnet.read(), self._numpy, self._python)

    def swap(self, libraries: Collection[str] = LIBRARIES) -> None:
        """Changes places with the global generators. A second call changes back."""
        if "mxnet" in libraries:
            self._mxnet.swap()
        if "numpy" in libraries:
            waiting, self._numpy = self._numpy, np.random.get_state()
            np.random.set_state(waiting)
        if "python" in libraries:
            waiting, self._python = self._python, random.getstate()
            random.setstate(waiting)


def position() -> object:
    """A value that changes with every draw from the global generators, and is quick to read."""
    return generators.read_first(), pickle.dumps(np.random.get_state()), random.getstate()


def _seeded(seeds: np.ndarray) -> np.ndarray:
    """The Mersenne Twister's states right after seeding."""
    words = np.full((WORDS + 1, len(seeds)), WORDS, "uint32")
    words[0] = seeds
    for n in range(1, WORDS):
        words[n] = _following(words[n - 1], n)
    return words.T


def _is_used(rows: np.ndarray) -> np.ndarray:
    """A generator's first draw replaces all its words, so a few of them tell."""
    used = rows[:, WORDS] != WORDS
    for n in (1, WORDS // 2, WORDS - 1):
        used |= rows[:, n] != _following(rows[:, n - 1], n)
    return used


def _following(word: np.ndarray, n: int) -> np.ndarray:
    """The word number `n` of a seeded generator, from the one before it."""
    return 1812433253 * (word ^ word >> 30) + n
