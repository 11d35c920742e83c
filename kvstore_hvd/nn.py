"""Layers and functions for models that are spread over ranks.

The collectives can be differentiated. An array that is the same on all ranks is *shared*;
one that differs is a rank's *own*. `kvstore=None` gives the one-process form of anything here.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.frontends import graphs
from kvstore_hvd.model_parallel import functions, slice_noise
from kvstore_hvd.model_parallel.batch_norm import SyncBatchNorm, average_running_statistics
from kvstore_hvd.model_parallel.block import group_of
from kvstore_hvd.model_parallel.clipping import clip_global_norm
from kvstore_hvd.model_parallel.table.embedding import ShardedEmbedding
from kvstore_hvd.model_parallel.tensor.attention import MultiHeadAttention
from kvstore_hvd.model_parallel.tensor.dense import ColumnDense, RowDense
from kvstore_hvd.model_parallel.tensor.sliced_parameter import slices
from kvstore_hvd.model_parallel.tensor.vocabulary import (
    SlicedEmbedding,
    SlicedSoftmaxCrossEntropyLoss,
)
from kvstore_hvd.store import Horovod

__all__ = [
    "ColumnDense",
    "MultiHeadAttention",
    "RowDense",
    "ShardedEmbedding",
    "SlicedEmbedding",
    "SlicedSoftmaxCrossEntropyLoss",
    "SyncBatchNorm",
    "add_parts",
    "allgather",
    "allreduce",
    "average_running_statistics",
    "clip_global_norm",
    "gather",
    "scatter",
    "share",
]


def _collective(function: Callable[..., NDArray]) -> Callable[..., NDArray]:
    """Keeps it out of graphs. In that of `export`, the one-process form changes nothing."""

    @functools.wraps(function)
    def call(x: NDArray, kvstore: Horovod | None, *args: Any, **options: Any) -> NDArray:
        if not mxcompat.is_traced(x):
            return function(x, kvstore, *args, **options)
        graphs.check_graph(f"nn.{function.__name__}()", group_of(kvstore).size == 1)
        return x

    return call


@_collective
def share(x: NDArray, kvstore: Horovod | None) -> NDArray:
    """A shared array that each rank is about to use in its own way. Backward, it sums."""
    group = group_of(kvstore)
    slice_noise.note_slice(group, None)
    return mxcompat.like(functions.share(group, mxcompat.legacy(x)), x)


@_collective
def add_parts(x: NDArray, kvstore: Horovod | None) -> NDArray:
    """The sum of own arrays, for ranks that all go on to the same loss."""
    return mxcompat.like(functions.add_parts(group_of(kvstore), mxcompat.legacy(x)), x)


@_collective
def allreduce(x: NDArray, kvstore: Horovod | None) -> NDArray:
    """The sum of own arrays, for ranks that each have their own loss. Backward, it sums too."""
    return mxcompat.like(functions.allreduce(group_of(kvstore), mxcompat.legacy(x)), x)


@_collective
def allgather(x: NDArray, kvstore: Horovod | None) -> NDArray:
    """All ranks' rows, for ranks that each have their own loss. Backward, each rank gets the sum
    of the ranks' gradients for its rows."""
    return mxcompat.like(functions.allgather(group_of(kvstore), x), x)


@_collective
def gather(x: NDArray, kvstore: Horovod | None, axis: int = -1) -> NDArray:
    """Own slices, of any lengths, joined into a shared array."""
    return mxcompat.like(functions.gather(group_of(kvstore), mxcompat.legacy(x), axis), x)


@_collective
def scatter(x: NDArray, kvstore: Horovod | None, axis: int = -1) -> NDArray:
    """This rank's slice of a shared array. The first `length % ranks` ranks get one more."""
    group = group_of(kvstore)
    spans = slices(f"Axis {axis} of the array", x.shape[axis], group.size)
    own = functions.scatter(group, mxcompat.legacy(x), axis, spans)
    slice_noise.note_slice(group, own)
    return mxcompat.like(own, x)
