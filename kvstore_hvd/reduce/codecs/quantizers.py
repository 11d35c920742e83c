"""MXNet's 2bit and 1bit rules, which differ only in how a value becomes a digit."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.native import codecs as native
from kvstore_hvd.plans.digits import Digits
from kvstore_hvd.reduce.codecs.base import Exchange, Gather, Message, Option, Shape
from kvstore_hvd.reduce.codecs.digit_operators import DigitOperators
from kvstore_hvd.reduce.codecs.error_feedback import LARGEST_RESIDUAL, ErrorFeedback


class Quantizer(ErrorFeedback):
    """Sends one digit for each value. plans/digits.py describes the messages."""

    def __init__(
        self,
        flat: NDArray,
        shapes: Sequence[Shape],
        ranks: int,
        bounds: tuple[float, ...],
        levels: tuple[float, ...],
    ) -> None:
        digits = Digits(bounds, levels, flat.size, ranks).cheapest()
        super().__init__(flat, shapes, ranks, digits.parts * digits.rows * digits.columns)
        self._arithmetic = (
            native.DigitPasses(digits, flat, self._residual, LARGEST_RESIDUAL)
            if native.accepts(flat)
            else DigitOperators(digits, flat, self._residual)
        )
        empty = functools.partial(mx.nd.empty, ctx=flat.context, dtype="uint8")
        self._tallied = digits.tallied
        self._packed = empty(digits.message_bytes * digits.parts)
        self._received = empty(digits.message_bytes * ranks)
        if digits.tallied:
            self._tally = empty(digits.tally_bytes)
            self._tallies = empty(digits.tally_bytes * ranks)

    def messages(self) -> Iterator[Message]:
        self._arithmetic.quantize(self._packed)
        if self._tallied:
            yield Exchange(self._packed, self._received, ".packed")
            self._arithmetic.tally(self._received, self._tally)
            yield Gather(self._tally, self._tallies, ".tally")
            self._arithmetic.dequantize(self._tallies)
        else:
            yield Gather(self._packed, self._received, ".packed")
            self._arithmetic.dequantize(self._received)


class TwoBit(Quantizer):
    """Sends the threshold, zero, or minus the threshold."""

    options = (Option("threshold", 0.5, "a number above 0", lambda value: 0 < value < math.inf),)

    def __init__(
        self, flat: NDArray, shapes: Sequence[Shape], ranks: int, threshold: float
    ) -> None:
        # A value that equals the threshold is sent.
        just_below = float(np.nextafter(np.float32(threshold), np.float32(0)))
        super().__init__(flat, shapes, ranks, (-threshold, just_below), (-threshold, 0, threshold))


class OneBit(Quantizer):
    """Sends 1 for a value above the threshold, and otherwise -1."""

    options = (Option("threshold", 0.5),)

    def __init__(
        self, flat: NDArray, shapes: Sequence[Shape], ranks: int, threshold: float
    ) -> None:
        super().__init__(flat, shapes, ranks, (threshold,), (-1, 1))
