"""MXNet 2.0's AdamW, for 1.9, which has none."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from kvstore_hvd import hooks
from kvstore_hvd.mxcompat import optimizers as counting


class AdamW(Optimizer):
    """Adam whose weight decay is applied to the weight, and not added to the gradient."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        correct_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.correct_bias = correct_bias

    def create_state(self, index: Any, weight: NDArray) -> tuple[NDArray, ...]:
        return tuple(mx.nd.zeros(weight.shape, weight.context, weight.dtype) for _ in range(2))

    def update(self, index: Any, weight: NDArray, grad: NDArray, state: Any) -> None:
        counting.count(self, [index])
        if self.rescale_grad == 0 or not math.isfinite(self.rescale_grad):
            return
        (lr,), (wd,) = counting.rates(self, [index])
        if self.correct_bias:
            updates = counting.counts(self)[index]
            lr *= math.sqrt(1 - self.beta2**updates) / (1 - self.beta1**updates)
        grad = grad.tostype("default") * self.rescale_grad
        if self.clip_gradient:
            grad = grad.clip(-self.clip_gradient, self.clip_gradient)
        mean, variance = state
        mean[:] = self.beta1 * mean + (1 - self.beta1) * grad
        variance[:] = self.beta2 * variance + (1 - self.beta2) * grad.square()
        dense = weight if weight.stype == "default" else weight.tostype("default")
        (dense - lr * (mean / (variance.sqrt() + self.epsilon) + wd * dense)).copyto(weight)


def register() -> None:
    """Under the names that it has in 2.0, which are also those that states files record."""
    if "adamw" not in mx.optimizer.Optimizer.opt_registry:
        AdamW.__module__ = "mxnet.optimizer"
        reason = "Adds MXNet 2.0's AdamW."
        hooks.assign(mx.optimizer, "AdamW", mx.optimizer.register(AdamW), reason)
        hooks.note("opt_registry['adamw']", reason)
