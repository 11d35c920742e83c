"""BatchNorm over the ranks where the compiled operator cannot run, as on a GPU.

The ranks combine their means and variances. MXNet's own operator then normalises by those as if
they were constants, which leaves out the part of the gradient that flows through them. So the scale
and the shift pass through a function on the tape, whose backward step adds that part.

Every pass over the batch is MXNet's BatchNorm operator, which is ten times as fast as its
reductions and broadcasts, and keeps MKLDNN's layouts. The rest is a few numbers for each channel.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel import functions
from kvstore_hvd.mxcompat.autograd import needs_gradient
from kvstore_hvd.mxcompat.scratch import HostArray


def normalize(
    group: Group, x: NDArray, counted: bool, weights: Sequence[NDArray], settings: Mapping[str, Any]
) -> NDArray:
    """Unless it is `counted`, x is only padding."""
    gamma, beta, running_mean, running_var = weights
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
        batch = BatchStatistics(group, channels, settings["axis"], settings["eps"])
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
        name = functions.backward_name(group)
        backward = functools.partial(batch.backward, name, scale.asnumpy())
        functions.record([channels, gamma, beta], [scale, shift], backward)
    fixed = {**settings, "fix_gamma": False, "use_global_stats": True}
    output = mx.nd.BatchNorm(channels, scale, shift, mean, variance, **fixed)
    return output.astype(x.dtype, copy=False)


class BatchStatistics:
    """A layer normalises with these as constants. What its input's gradient then lacks follows
    from the gradients of the scale and the shift, so `backward` stands behind those on the tape."""

    def __init__(self, group: Group, x: NDArray, axis: int, epsilon: float) -> None:
        self._group, self._axis, self._epsilon = group, axis, epsilon
        self._dtype, self._context = x.dtype, x.context
        self._constants = _constants(x.shape[axis], self._dtype, self._context)
        self._own_epsilon = epsilon or 1e-30
        # Not by train_mode(), whose end would be taken for that of the whole pass.
        was_training = mx.autograd.set_training(True)
        try:
            # The backward pass reads this form of x, which the script cannot change meanwhile.
            self._standardized, *moments = mx.nd.BatchNorm(
                x,
                *self._constants[:4],
                self._own_epsilon,
                fix_gamma=False,
                output_mean_var=True,
                axis=axis,
            )
        finally:
            mx.autograd.set_training(was_training)
        self._own_mean, self._own_inverse_std = map(_on_host, moments)

    def combine(self, count: int) -> tuple[NDArray, NDArray]:
        """The mean and variance, by one sum. The squares were taken around this rank's own mean,
        and are combined in float64, so that a mean far from zero does not swamp the variance."""
        with np.errstate(all="ignore"):
            mean = self._own_mean
            squares = self._own_inverse_std**-2 - self._own_epsilon + mean**2
            own = np.concatenate([count * mean, count * squares, [count]])
            sums = self._group.sum_numbers(own, functions.FORWARD_NAME)
            self.count = int(sums[-1])
            self._mean, squares = sums[:-1].reshape(2, -1) / max(self.count, 1)
            variance = np.maximum(squares - self._mean**2, 0)
            self._inverse_std = (variance + self._epsilon) ** -0.5
            return self._array(self._mean), self._array(variance)

    def backward(self, name: str, scale: np.ndarray, *gradients: NDArray) -> list[NDArray]:
        """From the gradients of the scale and the shift: the rest of the input's, and those two."""
        with np.errstate(all="ignore"):
            own = np.stack([_on_host(gradient) for gradient in gradients]) * scale
            sums = self._group.sum_numbers(own.reshape(-1), name).reshape(2, -1)
            # A line in the input as all ranks standardise it, and so in `_standardized` too.
            slope, offset = -sums * self._inverse_std / max(self.count, 1)
            slope *= self._inverse_std
            offset += slope * (self._own_mean - self._mean)
            slope /= self._own_inverse_std
            operands = self._array(slope), self._array(offset), *self._constants[4:]
        options = {"eps": 1, "axis": self._axis, "fix_gamma": False, "use_global_stats": True}
        return [mx.nd.BatchNorm(self._standardized, *operands, **options), *gradients]

    def _array(self, values: np.ndarray) -> NDArray:
        if not devices.is_host(self._context):
            return mx.nd.array(values, self._context, self._dtype)
        array, memory = HostArray.empty(values.shape, self._dtype, self._context)
        memory[:] = values
        return array


@functools.lru_cache(256)
def _constants(channels: int, dtype: type, context: mx.Context) -> list[NDArray]:
    """A scale and a shift that change nothing; running statistics that nobody reads; and a mean
    and a variance that change nothing beside an epsilon of 1."""
    return [mx.nd.full(channels, value, context, dtype) for value in (1, 0, 0, 0, 0, 0)]


def _on_host(array: NDArray) -> np.ndarray:
    return array.asnumpy().astype("float64")
