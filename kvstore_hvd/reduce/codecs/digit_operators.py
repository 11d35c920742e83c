"""A quantizer's arithmetic by MXNet's operators, for a GPU. native/codecs.cc has the same."""

from __future__ import annotations

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.plans.digits import Digits
from kvstore_hvd.reduce.codecs.error_feedback import all_finite, keep_if, spoil_unless


class DigitOperators:
    """Has the methods of `native.codecs.DigitPasses`."""

    def __init__(self, digits: Digits, flat: NDArray, residual: NDArray) -> None:
        self._digits, self._flat, self._residual = digits, flat, residual
        base, context = len(digits.levels), flat.context
        places, bits = base ** np.arange(digits.rows)[:, None], 2 ** np.arange(8)[:, None]
        # For each place in a byte, what the 256 bytes have there.
        meanings = np.take(digits.levels, np.arange(256) // places % base)
        tables = digits.levels, digits.sums, places[None], meanings, bits[None]
        self._levels, self._sums, self._places, self._meanings, self._bit_places = (
            mx.nd.array(table, context, "float32") for table in tables
        )
        self._bits = mx.nd.array(np.arange(256) // bits % 2, context, "float32")

    def quantize(self, messages: NDArray) -> None:
        unsent, parts = self._unsent(), self._digits.parts
        finite = mx.nd.tile(all_finite(unsent), (parts, 1))
        packed = _pack(self._digits_of(unsent), self._places)
        mx.nd.concat(packed, finite, dim=1).reshape(-1).copyto(messages)

    def tally(self, messages: NDArray, tally: NDArray) -> None:
        total = self._add(messages).reshape((self._digits.rows, 8, -1))
        positions, planes = mx.nd.zeros_like(total), []
        for plane in reversed(range(self._digits.planes)):
            bits = mx.nd.take(self._sums, positions + 2**plane) <= total
            positions += bits * 2**plane
            planes.append(_pack(bits, self._bit_places).reshape(-1))
        mx.nd.concat(*reversed(planes), self._finite(messages), dim=0).copyto(tally)

    def dequantize(self, gathered: NDArray) -> None:
        total = self._read_tallies(gathered) if self._digits.tallied else self._add(gathered)
        total, unsent, finite = total.reshape((1, -1)), self._unsent(), self._finite(gathered)
        unsent -= mx.nd.take(self._levels, self._digits_of(unsent))
        keep_if(finite, unsent, self._residual)
        spoil_unless(finite, total)
        total.reshape(-1)[: self._flat.size].copyto(self._flat)

    def _unsent(self) -> NDArray:
        unsent = self._residual.copy()
        unpadded = unsent[: self._flat.size]
        unpadded += self._flat.astype("float32", copy=False)
        return unsent.reshape((self._digits.parts, self._digits.rows, -1))

    def _digits_of(self, unsent: NDArray) -> NDArray:
        return mx.nd.add_n(*(unsent > bound for bound in self._digits.bounds))

    def _add(self, messages: NDArray) -> NDArray:
        total = mx.nd.zeros((self._digits.rows, self._digits.columns), messages.context)
        for message in messages.reshape((self._digits.ranks, -1)):
            total += mx.nd.take(self._meanings, message[:-1], axis=1)
        return total

    def _read_tallies(self, tallies: NDArray) -> NDArray:
        ranks, count = self._digits.ranks, self._digits.planes
        planes = tallies.reshape((ranks, -1))[:, :-1].reshape((ranks, count, -1))
        bits = (mx.nd.take(self._bits, planes[:, plane], axis=1) for plane in range(count))
        positions = mx.nd.add_n(*(bit * 2**plane for plane, bit in enumerate(bits)))
        in_order = positions.reshape((8, ranks * self._digits.rows, -1)).swapaxes(0, 1)
        return mx.nd.take(self._sums, in_order)

    def _finite(self, received: NDArray) -> NDArray:
        last_bytes = received.reshape((self._digits.ranks, -1))[:, -1:]
        return last_bytes.astype("float32").min().reshape(1)


def _pack(digits: NDArray, places: NDArray) -> NDArray:
    """The second of three axes goes into a byte."""
    return mx.nd.broadcast_mul(digits, places).sum(axis=1)
