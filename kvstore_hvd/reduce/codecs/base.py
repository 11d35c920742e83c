"""What a codec is. It encodes and decodes, and leaves it to a reducer to carry its messages.

A codec only queues work in MXNet's engine, so Python never waits for it. Every rank decodes the
same bytes in the same order, and gets the same bits. If any rank has a NaN or an infinity, all get
a sum that is not finite, and the codec's state stays as it was.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, ClassVar, NamedTuple, Union

from mxnet.ndarray import NDArray

from kvstore_hvd.errors import MXNetValueError

Shape = tuple[int, ...]


class Sum(NamedTuple):
    """A message that is to be replaced with its sum over the ranks."""

    array: NDArray
    suffix: str = ""  # tells it from the codec's other messages


class Gather(NamedTuple):
    """A message that every rank needs of every rank, end to end in `output`."""

    array: NDArray
    output: NDArray
    suffix: str


class Exchange(NamedTuple):
    """A message with an equal part for each rank, which gets its parts end to end in `output`."""

    array: NDArray
    output: NDArray
    suffix: str


Message = Union[Sum, Gather, Exchange]


class Option(NamedTuple):
    """A number that users may give a codec, and that its constructor takes by name."""

    name: str
    default: float
    expected: str = "a number"
    accepts: Callable[[float], bool] = math.isfinite

    def read(self, kind: str, params: Mapping[str, object]) -> float:
        given = params.get(self.name, self.default)
        with contextlib.suppress(TypeError, ValueError):
            if self.accepts(number := float(given)):  # type: ignore[arg-type]
                return number
        raise MXNetValueError(f"{kind}'s {self.name} must be {self.expected}, not {given!r}.")


class Codec:
    """Sends a buffer as it is, for the exact sum. The other codecs derive from it."""

    options: ClassVar[Sequence[Option]] = ()
    dtypes: ClassVar[Sequence[str]] = ("float16", "float32", "float64")  # others go as they are

    def __init__(self, flat: NDArray, shapes: Sequence[Shape], ranks: int) -> None:
        """`flat` holds tensors of these shapes end to end, on each of so many ranks."""
        self._flat = flat

    def messages(self) -> Iterator[Message]:
        """Turns `flat` into its sum, provided that each message is sent before the next is asked
        for. A suffix always comes with the same arrays."""
        yield Sum(self._flat)

    def memory(self, tensor: int) -> dict[str, NDArray]:
        """What is carried from step to step for one of the tensors."""
        return {}
