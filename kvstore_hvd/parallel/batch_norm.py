"""Batch statistics over all ranks."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import compat
from kvstore_hvd.comm import meeting
from kvstore_hvd.comm.collectives import reduce_unchecked
from kvstore_hvd.parallel import functions
from kvstore_hvd.parallel.block import CommunicatingBlock, group_of, value
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.store import Horovod


class SyncBatchNorm(CommunicatingBlock, mx.gluon.nn.BatchNorm):
    """BatchNorm, with its arguments, over the samples of all ranks. Evaluation is local."""

    def __init__(self, *args: Any, kvstore: Horovod | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group = group_of(kvstore)

    def infer_shape(self, x: NDArray, *others: Any) -> None:
        for parameter in self._reg_params.values():
            parameter.shape = (x.shape[self._kwargs["axis"]],)

    def _compute(self, x: NDArray) -> NDArray:
        settings = self._kwargs
        own = self.gamma, self.beta, self.running_mean, self.running_var
        gamma, beta, running_mean, running_var = (value(parameter, x) for parameter in own)
        if self._group.size == 1 or settings["use_global_stats"] or not mx.autograd.is_training():
            return mx.nd.BatchNorm(x, gamma, beta, running_mean, running_var, **settings)

        axis = settings["axis"] % x.ndim
        per_channel = tuple(-1 if index == axis else 1 for index in range(x.ndim))
        channels = x.astype(gamma.dtype, copy=False)
        mean, variance = self._moments(channels, axis, per_channel)
        with compat.untracked():
            for running, found in ((running_mean, mean), (running_var, variance)):
                running += (1 - settings["momentum"]) * (found.detach() - running)
        scale = (variance + settings["eps"]).rsqrt()
        scale = scale if settings["fix_gamma"] else scale * gamma
        centred = mx.nd.broadcast_sub(channels, mean.reshape(per_channel))
        scaled = mx.nd.broadcast_mul(centred, scale.reshape(per_channel))
        return mx.nd.broadcast_add(scaled, beta.reshape(per_channel)).astype(x.dtype, copy=False)

    def _moments(self, x: NDArray, axis: int, per_channel: tuple[int, ...]) -> tuple[NDArray, ...]:
        """One allreduce. The squares are taken around this rank's own mean, and combined in
        float64, so that a mean far from zero does not swamp the variance."""
        mean = x.mean(axis, exclude=True)
        variance = (
            mx.nd.broadcast_sub(x, mean.reshape(per_channel)).square().mean(axis, exclude=True)
        )
        mean, variance = mean.astype("float64"), variance.astype("float64")
        own = mx.nd.stack(mean.ones_like(), mean, variance + mean.square()) * (x.size // mean.size)
        count, total, squares = functions.allreduce(self._group, own).split(3, 0, squeeze_axis=True)
        mean = total / count
        return mean.astype(x.dtype), (squares / count - mean.square()).relu().astype(x.dtype)


@compat.untracked()
def average_running_statistics(net: Any, kvstore: Horovod) -> None:
    """Gives every plain BatchNorm in `net` the mean of the ranks' running statistics."""
    group = group_of(kvstore)
    statistics = {
        name: [compat.legacy(array) for array in parameter._data]
        for name, parameter in net._collect_params_with_prefix().items()
        if name.endswith(("running_mean", "running_var")) and parameter._data
    }
    meeting.meet(group, "average_running_statistics()", **{"the layers": list(statistics)})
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
            means[slice(*span)].copyto(array)
