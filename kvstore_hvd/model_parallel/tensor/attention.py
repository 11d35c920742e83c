"""Multi-head attention, with each rank computing some of the heads."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from numpy.typing import DTypeLike

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.model_parallel import functions
from kvstore_hvd.model_parallel.block import CommunicatingBlock, group_of
from kvstore_hvd.model_parallel.tensor.dense import ColumnDense, RowDense, leave_sharing_to_caller
from kvstore_hvd.model_parallel.tensor.sliced_parameter import slices
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.store import Horovod


class MultiHeadAttention(CommunicatingBlock):
    """Called as `(x, memory=None, mask=None)`, by position, on arrays of (batch, time, units).

    `mask` is (batch, time, memory's time), or broadcasts to that, and is 0 where a query must not
    look. The parameters are those of four Dense layers: query, key, value and output. `dropout` is
    the share of the attention weights that a training pass drops.
    """

    _dropout = 0.0  # of one that was pickled without the setting

    def __init__(
        self,
        units: int,
        heads: int,
        causal: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike = "float32",
        weight_initializer: Init = None,
        *,
        kvstore: Horovod | None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if heads < 1 or units % heads:
            raise ValueError(
                f"units must be a multiple of heads, but they are {units} and {heads}."
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout!r}.")
        self._group, self._causal, self._head_size = group_of(kvstore), causal, units // heads
        spans = slices("MultiHeadAttention, by its heads,", heads, self._group.size)
        self._dropout, self._own_heads = dropout, range(*spans[self._group.rank])
        options: dict[str, Any] = {
            "use_bias": use_bias,
            "flatten": False,
            "dtype": dtype,
            "weight_initializer": weight_initializer,
            "in_units": units,
            "kvstore": kvstore,
            "multiple_of": self._head_size,
        }
        self.query, self.key, self.value = (ColumnDense(units, **options) for _ in range(3))
        self.output = RowDense(units, **options)
        for projection in (self.query, self.key, self.value):
            leave_sharing_to_caller(projection)

    def _compute(
        self, x: NDArray, memory: NDArray | None = None, mask: NDArray | None = None
    ) -> NDArray:
        if x.ndim != 3:
            raise ValueError(f"Attention takes (batch, time, units), not {x.shape}.")
        x = functions.share(self._group, x)
        memory = x if memory is None else functions.share(self._group, memory)
        queries = self._heads(self.query, x) / math.sqrt(self._head_size)
        scores = mx.nd.batch_dot(queries, self._heads(self.key, memory), transpose_b=True)
        batch, times = x.shape[0], scores.shape[1:]
        if self._causal or mask is not None:
            by_sample = scores.reshape((batch, -1, *times))
            scores = mx.nd.broadcast_add(by_sample, self._penalty(scores, mask)).reshape(
                scores.shape
            )
        weights = scores.softmax()
        if self._dropout and mx.autograd.is_training():
            weights = weights * self._dropout_mask(weights)
        mixed = mx.nd.batch_dot(weights, self._heads(self.value, memory))
        mixed = mixed.reshape((batch, -1, times[0], self._head_size)).transpose((0, 2, 1, 3))
        return _call(self.output, mixed.reshape((batch, times[0], -1)))

    def _heads(self, projection: ColumnDense, x: NDArray) -> NDArray:
        batch, time, _ = x.shape
        heads = _call(projection, x).reshape((batch, time, -1, self._head_size))
        return heads.transpose((0, 2, 1, 3)).reshape((-1, time, self._head_size))

    @mxcompat.untracked()
    def _dropout_mask(self, weights: NDArray) -> NDArray:
        """The same however the heads are sliced."""
        shape = (len(weights) // len(self._own_heads), *weights.shape[1:])
        streams = randomness.for_parts(self._own_heads)
        kept = np.stack([one.random(shape, np.float32) >= self._dropout for one in streams], 1)
        mask = mx.nd.array(kept.view("uint8").reshape(weights.shape), weights.context, "uint8")
        return mask.astype(weights.dtype) / (1 - self._dropout)

    @mxcompat.untracked()
    def _penalty(self, scores: NDArray, mask: NDArray | None) -> NDArray:
        _, queries, keys = scores.shape
        allowed = mx.nd.ones((1, queries, keys), scores.context)
        if self._causal:  # the last query belongs to the last key
            latest = mx.nd.arange(keys - queries, keys, ctx=scores.context).reshape((1, -1, 1))
            allowed = latest >= mx.nd.arange(keys, ctx=scores.context).reshape((1, 1, -1))
        if mask is not None:
            allowed = mx.nd.broadcast_mul(allowed, mask.detach().astype("float32") != 0)
        return _penalize(allowed, scores.dtype)

    def _graph(
        self, operators: Any, x: NDArray, memory: NDArray | None = None, mask: NDArray | None = None
    ) -> NDArray:
        """The same without reading a shape, so that the graph takes any batch and time."""
        reshape, memory = operators.reshape, x if memory is None else memory

        def heads(projection: ColumnDense, y: NDArray) -> NDArray:
            y = reshape(_call(projection, y), (0, 0, -1, self._head_size))
            return reshape(operators.transpose(y, (0, 2, 1, 3)), (-3, -2))

        def by_sample(y: NDArray) -> NDArray:
            return reshape(y, (-4, -1, len(self._own_heads), -2))

        def from_end(y: NDArray, shape: tuple[int, ...]) -> NDArray:
            column = operators.cast(operators.slice_axis(y, 2, 0, 1), "float32")
            return reshape(operators.flip(operators.contrib.arange_like(column, axis=1), 0), shape)

        queries = heads(self.query, x) / math.sqrt(self._head_size)
        scores = operators.batch_dot(queries, heads(self.key, memory), transpose_b=True)
        if self._causal or mask is not None:
            ahead = operators.broadcast_sub(from_end(x, (1, -1, 1)), from_end(memory, (1, 1, -1)))
            allowed = ahead <= 0 if self._causal else operators.ones_like(ahead)
            if mask is not None:
                allowed = operators.broadcast_mul(allowed, operators.cast(mask, "float32") != 0)
            penalty = _penalize(allowed, self.query.weight.dtype, operators)
            scores = reshape(operators.broadcast_add(by_sample(scores), penalty), (-3, -2))
        weights = operators.softmax(scores)
        weights = operators.Dropout(weights, self._dropout) if self._dropout else weights
        mixed = by_sample(operators.batch_dot(weights, heads(self.value, memory)))
        return _call(self.output, reshape(operators.transpose(mixed, (0, 2, 1, 3)), (0, 0, -1)))


def _penalize(allowed: NDArray, dtype: DTypeLike, operators: Any = mx.nd) -> NDArray:
    lowest = -3e4 if np.dtype(dtype) == np.float16 else -1e30
    return operators.expand_dims(operators.cast((1 - allowed) * lowest, dtype), 1)


def _call(block: CommunicatingBlock, x: NDArray) -> NDArray:
    return mxcompat.legacy(block(mxcompat.in_gluon_class(x)))
