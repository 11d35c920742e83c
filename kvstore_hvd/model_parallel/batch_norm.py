"""BatchNorm over the samples of all ranks.

The ranks combine their means and variances (batch_statistics.py). MXNet's own operator then
normalises by those as if they were constants, which is fast, but leaves out the part of the
gradient that flows through the statistics. So the scale and the shift pass through a function on
the tape, whose backward step sums over the ranks and adds that part.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.blocking import reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel import functions
from kvstore_hvd.model_parallel.batch_statistics import BatchStatistics
from kvstore_hvd.model_parallel.block import CommunicatingBlock, group_of, value
from kvstore_hvd.mxcompat.autograd import needs_gradient
from kvstore_hvd.mxcompat.blocks import BlockLike
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.store import Horovod


class SyncBatchNorm(CommunicatingBlock, mx.gluon.nn.BatchNorm):
    """BatchNorm, with its arguments, over the samples of all ranks. Evaluation is local."""

    def __init__(self, *args: Any, kvstore: Horovod | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group = group_of(kvstore)

    def infer_shape(self, x: NDArray, *others: NDArray | None) -> None:
        for parameter in mxcompat.own_parameters(self):
            parameter.shape = (x.shape[mxcompat.operator_settings(self)["axis"]],)

    def _is_exportable(self) -> bool:
        return True

    def _graph(self, operators: Any, x: NDArray) -> NDArray:
        own = self.gamma, self.beta, self.running_mean, self.running_var
        settings = mxcompat.operator_settings(self)
        return operators.BatchNorm(x, *(value(parameter, x) for parameter in own), **settings)

    def _compute_empty(self, x: NDArray, *others: NDArray | None) -> NDArray:
        output = self._compute(functions.padded(x), counted=False)
        return functions.emptied(output, self._empty_output_axes(x))

    def _compute(self, x: NDArray, counted: bool = True) -> NDArray:
        settings = mxcompat.operator_settings(self)
        own = self.gamma, self.beta, self.running_mean, self.running_var
        gamma, beta, running_mean, running_var = (value(parameter, x) for parameter in own)
        uses_batch = mx.autograd.is_training() and not settings["use_global_stats"]
        if uses_batch and len(mxcompat.data_of(self.gamma)) > 1:
            raise ValueError(
                "SyncBatchNorm needs one device a rank: a script runs its devices one after "
                "another, so the first cannot wait for the samples of the rest. Start a rank for "
                "each device, and initialize the model on that device alone."
            )
        if not uses_batch or (self._group.size == 1 and counted):
            return mx.nd.BatchNorm(x, gamma, beta, running_mean, running_var, **settings)

        channels = x.astype(gamma.dtype, copy=False)
        count = x.size // gamma.size if counted else 0
        # On a CPU, MXNet updates the running statistics in the backward pass, if that gets here.
        is_cut_off = (
            gamma.grad is None
            and mx.autograd.is_recording()
            and not any(map(needs_gradient, (gamma, beta, x)))
            and not devices.is_gpu(x.context)
        )
        with mxcompat.untracked():
            batch = BatchStatistics(self._group, channels, settings["axis"], settings["eps"])
            mean, variance = batch.combine(count)
            if batch.count and not is_cut_off:
                for running, found in ((running_mean, mean), (running_var, variance)):
                    # One operator for: running += (1 - momentum) * (found - running)
                    mx.nd.sgd_update(running, found, settings["momentum"] - 1, -1, out=running)
            gamma = gamma.ones_like() if settings["fix_gamma"] else gamma
            scale, shift = gamma.detach(), beta.detach()
        if mx.autograd.is_recording():
            if gamma.grad is None and beta.grad is None:
                # The others need this rank's part of the backward sums, even if it needs none.
                beta = functions.on_tape(beta)
            name = functions.backward_name(self._group)
            backward = functools.partial(batch.backward, name, scale.asnumpy())
            functions.record([channels, gamma, beta], [scale, shift], backward)
        fixed = {**settings, "fix_gamma": False, "use_global_stats": True}
        output = mx.nd.BatchNorm(channels, scale, shift, mean, variance, **fixed)
        return output.astype(x.dtype, copy=False)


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
