"""What the lossy codecs share: a residual, which a NaN or an infinity never reaches."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.operators import uncast
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.reduce.codecs.base import Codec, Shape

# Far enough below float32's limit that no product with a residual overflows by its fault.
LARGEST_RESIDUAL = 1e30


class ErrorFeedback(Codec):
    """Keeps, in float32, what has not been sent yet, and adds it to the next gradient."""

    def __init__(self, flat: NDArray, shapes: Sequence[Shape], ranks: int, length: int) -> None:
        super().__init__(flat, shapes, ranks)
        self._spans = end_to_end([math.prod(shape) for shape in shapes])
        self._residual = mx.nd.zeros(length, flat.context, "float32")
        self._shapes = shapes

    def memory(self, tensor: int) -> dict[str, NDArray]:
        start, stop = self._spans[tensor]
        return {"residual": self._residual[start:stop].reshape(self._shapes[tensor])}


def all_finite(array: NDArray) -> NDArray:
    """1 or 0, in an array, so that Python need not wait for it."""
    return uncast("all_finite")(array)


def keep_if(finite: NDArray, unsent: NDArray, residual: NDArray) -> None:
    kept = residual.reshape((1, -1))
    chosen = mx.nd.where(finite, unsent.reshape((1, -1)), kept)
    mx.nd.clip(chosen, -LARGEST_RESIDUAL, LARGEST_RESIDUAL, out=kept)


def spoil_unless(finite: NDArray, matrix: NDArray) -> None:
    one_or_nan = (finite / finite).reshape((1, 1))
    mx.nd.broadcast_mul(matrix, one_or_nan, out=matrix)
