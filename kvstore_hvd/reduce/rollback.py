"""Puts back what a codec carries from step to step, where a sum must leave no trace in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.reduce.buckets import Bucket
from kvstore_hvd.reduce.codecs.error_feedback import all_finite


class Rollback:
    """A codec sees only its own bucket or matrix. But a batch that overflows in one tensor has huge
    values in others, which must not stay in their residuals when the script skips that batch."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._saved = [array.copy() for array in self._memory()]

    def unless_finite(self, sums: Iterable[NDArray]) -> None:
        finite = mx.nd.ones(1, mx.cpu())
        for array in sums:
            values = array if array.stype == "default" else array.data
            if values.size:
                finite *= all_finite(values).as_in_context(mx.cpu())
        for array, before in zip(self._memory(), self._saved):
            now = array.reshape((1, -1))
            flag = finite.as_in_context(array.context)
            mx.nd.where(flag, now, before.reshape((1, -1))).copyto(now)

    def _memory(self) -> list[NDArray]:
        """A bucket may get a new codec in its sum, so the arrays are looked up each time."""
        return [array for bucket in self._buckets for *_, array in bucket.memory()]
