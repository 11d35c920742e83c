"""Gives each rank's samples noise of their own, such as dropout's masks.

Only MXNet's generators change. NumPy's and Python's stay alike on all ranks, so a coin that a block
tosses for the whole batch falls as in one process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import mxnet as mx

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import generators
from kvstore_hvd.mxcompat.c_api import LIB
from kvstore_hvd.randomness.state import State, Stream


class Noise:
    """A stream that branches off the script's, and does so again after each of its seeds."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._stream: Stream | None = None
        wrap(LIB, "MXRandomSeed", "MXRandomSeedContext")(self._seed)

    def _seed(self, original: Method, *arguments: object) -> int:
        """Lets a seed of the script's decide each rank's noise too."""
        self._stream = None
        return original(*arguments)

    @contextlib.contextmanager
    def own(self, context: mx.Context) -> Iterator[None]:
        if self._stream is None:
            self._stream = Stream(State.read().branch(str(self._rank)))
        stream = self._stream
        stream.swap(["mxnet"])
        _seed_if_gpu(context)
        try:
            yield
        finally:
            stream.swap(["mxnet"])
            _seed_if_gpu(context)


@mxcompat.untracked()
def _seed_if_gpu(context: mx.Context) -> None:
    """A GPU's generators cannot be swapped, so they get a seed from the CPU's that are in use."""
    if devices.is_gpu(context):
        seed = int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar())
        rows = generators.read()
        generators.seed(seed, context)
        generators.write(rows)
