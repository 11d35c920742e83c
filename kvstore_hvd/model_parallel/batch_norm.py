"""BatchNorm over the samples of all ranks.

The layer is MXNet's own operator, with a mark that makes it sum over the ranks
(native/batch_norm.cc). That operator holds up MXNet's engine until all ranks have come to it. So
before a rank queues one, or a graph of them, it hears from the others that they are about to: one
that was still waiting for some earlier result might need this rank's engine for it.

That same message settles how all ranks run the call, since a graph orders its layers differently
from the code that made it. If one rank cannot run the graph, as with an empty batch, all run the
block's code. If one cannot run the operator, as on a GPU, all use batch_statistics.py.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.blocking import reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.frontends.graphs import CommunicatesInGraph
from kvstore_hvd.model_parallel import batch_exchange, batch_statistics, functions
from kvstore_hvd.model_parallel.block import CommunicatingBlock, group_of, value
from kvstore_hvd.mxcompat.blocks import BlockLike
from kvstore_hvd.native.batch_norm import MARK, replace_kernels
from kvstore_hvd.params import short_batches
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.store import Horovod

# What a rank is about to run. For a graph it says how many of these layers that has.
_NO_GRAPH, _OPERATOR, _NO_OPERATOR = 0, -1, -2
_SHORT_BATCH = (
    "a SyncBatchNorm on a batch with fewer samples than ranks (the layer needs every rank, so "
    'leave out such a batch, as by last_batch="discard")'
)


class SyncBatchNorm(CommunicatingBlock, CommunicatesInGraph, mx.gluon.nn.BatchNorm):
    """BatchNorm, with its arguments, over the samples of all ranks. Evaluation is local."""

    def __init__(self, *args: Any, kvstore: Horovod | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group = group_of(kvstore)

    def infer_shape(self, x: NDArray, *others: NDArray | None) -> None:
        for parameter in mxcompat.own_parameters(self):
            parameter.shape = (x.shape[mxcompat.operator_settings(self)["axis"]],)

    def forward(self, x: NDArray, *others: NDArray | None) -> NDArray:
        if not (mxcompat.is_traced(x) and self.joins_graph()):
            return super().forward(x, *others)
        operators = mx.nd if isinstance(x, NDArray) else mx.symbol
        mark = {MARK: batch_exchange.of(self._group).number} if self._spans_ranks() else {}
        return mxcompat.in_gluon_class(self._graph(operators, mxcompat.legacy(x), **mark))

    @classmethod
    def allow_graph(cls, layers: Sequence[SyncBatchNorm], arrays: Sequence[NDArray]) -> bool:
        has_samples = all(array.size for array in arrays)
        spanning = [layer for layer in layers if layer._spans_ranks()]  # noqa: SLF001
        if not mx.autograd.is_training():
            # A backward pass is in training mode by default, and would wait for the other ranks.
            return has_samples and not (spanning and mx.autograd.is_recording())
        for layer in layers:
            layer._check_devices()  # noqa: SLF001
        groups = [layer._group for layer in spanning]  # noqa: SLF001
        if not groups:
            return has_samples
        if any(group.ranks != groups[0].ranks for group in groups):
            return False
        is_able = has_samples and all(map(_has_operator, arrays))
        if set(_announce(groups[0], len(groups) if is_able else _NO_GRAPH)) != {len(groups)}:
            return False
        batch_exchange.of(groups[0]).connect()
        return True

    def _spans_ranks(self) -> bool:
        return self._group.size > 1 and not mxcompat.operator_settings(self)["use_global_stats"]

    def _check_devices(self) -> None:
        uses_batch = not mxcompat.operator_settings(self)["use_global_stats"]
        if uses_batch and len(mxcompat.data_of(self.gamma)) > 1:
            raise ValueError(
                "SyncBatchNorm needs one device a rank: a script runs its devices one after "
                "another, so the first cannot wait for the samples of the rest. Start a rank for "
                "each device, and initialize the model on that device alone."
            )

    def _is_exportable(self) -> bool:
        return True

    def _weights(self, x: NDArray) -> list[NDArray]:
        own = self.gamma, self.beta, self.running_mean, self.running_var
        return [value(parameter, x) for parameter in own]

    def _graph(self, operators: Any, x: NDArray, **changes: object) -> NDArray:
        settings = {**mxcompat.operator_settings(self), **changes}
        return operators.BatchNorm(x, *self._weights(x), **settings)

    def _compute_empty(self, x: NDArray, *others: NDArray | None) -> NDArray:
        output = self._compute(functions.padded(x), counted=False)
        return functions.emptied(output, self._empty_output_axes(x))

    def _compute(self, x: NDArray, counted: bool = True) -> NDArray:
        if mx.autograd.is_training():
            self._check_devices()
        if not (mx.autograd.is_training() and self._spans_ranks()):
            # Padding must not move the running statistics.
            return self._graph(mx.nd, x, **({} if counted else {"use_global_stats": True}))
        if not _agree_on_operator(self._group, x):
            settings = mxcompat.operator_settings(self)
            return batch_statistics.normalize(self._group, x, counted, self._weights(x), settings)
        exchange = batch_exchange.of(self._group)
        exchange.connect()
        return self._graph(mx.nd, x, **{MARK: exchange.number if counted else -exchange.number})


def _has_operator(x: NDArray) -> bool:
    """Two threads would queue their operators in another order on each rank."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and not devices.is_gpu(mxcompat.legacy(x).context) and replace_kernels()


def _agree_on_operator(group: Group, x: NDArray) -> bool:
    """A rank that was about to run a graph gives that up, and speaks again from a block inside."""
    while True:
        plans = _announce(group, _OPERATOR if _has_operator(x) else _NO_OPERATOR)
        if max(plans) < _NO_GRAPH:
            return _NO_OPERATOR not in plans


def _announce(group: Group, plan: int) -> list[float]:
    # A rank that skips its pass is at the step by now, and would never come.
    if short_batches.may_be_in_use(group.ranks):
        handshake.meet(group, _SHORT_BATCH)
    one_hot = np.zeros(group.size)
    one_hot[group.rank] = plan
    return list(group.sum_numbers(one_hot, functions.FORWARD_NAME))


def average_running_statistics(net: Block | BlockLike, kvstore: Horovod) -> None:
    """Gives every plain BatchNorm in `net` the mean of the ranks' running statistics."""
    average_statistics(mxcompat.named_parameters(net), group_of(kvstore))


@mxcompat.untracked()
def average_statistics(parameters: Mapping[str, Parameter], group: Group) -> None:
    statistics = {
        name: [mxcompat.legacy(array) for array in mxcompat.data_of(parameter)]
        for name, parameter in parameters.items()
        if name.endswith(("running_mean", "running_var")) and mxcompat.data_of(parameter)
    }
    handshake.meet(group, "average_running_statistics()", **{"the layers": list(statistics)})
    if not statistics:
        return
    own = [
        mx.nd.add_n(*(array.as_in_context(mx.cpu()).astype("float64") for array in copies))
        / len(copies)
        for copies in statistics.values()
    ]
    means = reduce_unchecked(group, mx.nd.concat(*own, dim=0), "running_statistics", "mean")
    for copies, span in zip(statistics.values(), end_to_end([array.size for array in own])):
        for array in copies:
            means[slice(*span)].astype(array.dtype).copyto(array)
