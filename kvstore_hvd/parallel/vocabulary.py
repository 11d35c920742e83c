"""An embedding and a loss whose ranks each hold a range of the vocabulary."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import compat
from kvstore_hvd.comm.collectives import reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.parallel import functions
from kvstore_hvd.parallel.block import CommunicatingBlock, group_of, value
from kvstore_hvd.parallel.sliced_parameter import SlicedParameter
from kvstore_hvd.plans.layout import Span, end_to_end
from kvstore_hvd.store import Horovod


class SlicedEmbedding(CommunicatingBlock):
    """Embedding, with each rank holding a slice of the rows. Every rank gets the whole output."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: Any = "float32",
        weight_initializer: Any = None,
        *,
        kvstore: Horovod | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._group = group_of(kvstore)
        options = {"shape": (input_dim, output_dim), "init": weight_initializer, "dtype": dtype}
        compat.add_parameter(self, "weight", SlicedParameter, group=self._group, axis=0, **options)

    def _compute(self, words: NDArray) -> NDArray:
        table = value(self.weight, words)
        places, is_own = _locate(self._group, words, self.weight.spans, table.dtype)
        rows = mx.nd.Embedding(places, table, *table.shape, dtype=table.dtype)
        return functions.add_parts(self._group, mx.nd.broadcast_mul(rows, is_own.expand_dims(-1)))


class SlicedSoftmaxCrossEntropyLoss(CommunicatingBlock):
    """SoftmaxCrossEntropyLoss for logits whose last axis is sliced, as a ColumnDense leaves it.

    Three numbers a label cross the ranks, in place of the logits.
    """

    def __init__(self, *, kvstore: Horovod | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._group = group_of(kvstore)

    def _compute(
        self, logits: NDArray, labels: NDArray, sample_weight: NDArray | None = None
    ) -> NDArray:
        group, shape = self._group, logits.shape[:-1]
        if labels.size * logits.shape[-1] != logits.size:
            raise ValueError(
                f"Logits {logits.shape} need class numbers of shape {shape} as labels."
            )
        rows = logits.reshape((-1, logits.shape[-1]))
        spans = end_to_end(group.gather_counts(rows.shape[1]))
        places, is_own = _locate(group, labels.reshape(-1), spans, rows.dtype)
        with compat.untracked():  # the shift cancels out
            largest = reduce_unchecked(group, rows.max(1, keepdims=True), "largest logit", "max")
        rows = mx.nd.broadcast_sub(rows, largest)
        own = mx.nd.stack(rows.exp().sum(1), mx.nd.pick(rows, places) * is_own)
        total, labelled = functions.add_parts(group, own).split(2, axis=0)
        loss = (total.log() - labelled).reshape((*shape, 1))
        if sample_weight is not None:
            loss = mx.nd.broadcast_mul(loss, sample_weight)
        return loss.mean(axis=0, exclude=True)


@compat.untracked()
def _locate(group: Group, words: NDArray, spans: list[Span], dtype: Any) -> tuple[NDArray, NDArray]:
    """Each word's place in this rank's range, and 1 where it lies in it. Like MXNet's own layers,
    this takes a word outside the vocabulary for the nearest one."""
    functions.check_shared(group, words)
    start, stop = spans[group.rank]
    shifted = words.detach().astype("float64").clip(0, spans[-1][1] - 1) - start
    places = shifted.clip(0, stop - start - 1)
    return places, (places == shifted).astype(dtype)
