"""What a step's header says of a model and its optimizer: all that the ranks must agree on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mxnet.optimizer import Optimizer

from kvstore_hvd.comm.handshake import Digested, Facts
from kvstore_hvd.optim import optimizers
from kvstore_hvd.params.param import Param


def of_optimizer(optimizer: Optimizer) -> tuple[Facts, Facts]:
    """What must be the same on all ranks, and what a subclass has added, which might not."""
    own, added = optimizers.settings(optimizer)
    # A schedule need not be defined at update 0.
    rate = optimizer.learning_rate if optimizer.num_update else optimizer.lr
    counted = {"the learning rate": rate, "the optimizer's update count": optimizer.num_update}
    return {**counted, **own}, added


def of_copies(optimizer: Optimizer, params: Sequence[Param]) -> Facts:
    """What ranks must agree on if each updates its own copy of these parameters."""
    multipliers = {
        f"(lr_mult, wd_mult) of copy {place}": param.trainable and param.multipliers()
        for place, param in enumerate(params)
    }
    return {**of_optimizer(optimizer)[0], **multipliers}


def settings_to_follow(optimizer: Optimizer) -> Facts:
    """The attributes that a rank without data takes from those that have some."""
    own = optimizers.settings(optimizer)[0]
    return {k: v for k, v in own.items() if k not in ("the optimizer", "lr_mult", "wd_mult")}


class ParameterFacts:
    """The parameters' shapes, types and multipliers, which are described only when they change."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._multipliers: list[tuple[float, ...]] = []
        self._sources: object = None
        self._facts = Digested({})

    def current(self, sources: object) -> Digested:
        """`sources` is another object whenever any arrays have been replaced."""
        multipliers = [param.multipliers() for param in self._params]
        if sources is not self._sources or multipliers != self._multipliers:
            names = [f"parameter {param.key}, '{param.label}'," for param in self._params]
            facts: Facts = dict(zip(names, map(_kind, self._params)))
            facts.update(zip((f"(lr_mult, wd_mult) of {name}" for name in names), multipliers))
            self._facts, self._multipliers, self._sources = Digested(facts), multipliers, sources
        return self._facts


def _kind(param: Param) -> str:
    if not param.ready:
        return "deferred"
    weight, gradients = param.arrays()[0], param.state.gradients
    use = "frozen" if not gradients else "added to" if gradients[0].adds else "trained"
    shape = param.placement.whole_shape if param.sums_itself else weight.shape
    return f"{use} ({np.dtype(weight.dtype).name}, {shape}, {weight.context.device_type})"
