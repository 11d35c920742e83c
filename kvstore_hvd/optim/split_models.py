"""Refuses an optimizer whose result would change because this rank has only a part of the model.

A stage of a Pipeline updates only some tensors, so nothing may pass from one tensor's update to the
next. A rank with a slice or a shard updates only some elements, so nothing may pass between those.
We know which of MXNet's optimizers keep to that. A subclass is tried out, on copies.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd.mxcompat import optimizers as counting
from kvstore_hvd.optim import optimizers, replaced
from kvstore_hvd.params.param import Param

_IN_PIPELINE = (
    "In a Pipeline each rank has only some tensors, so it would not train as one process."
)


class _NoTrialError(ValueError):
    """The optimizer cannot be copied, or it fails on made-up values."""


class SplitCheck:
    """Looks at each update of one Trainer. For a model that is not split it does nothing."""

    def __init__(self) -> None:
        self._params: Sequence[Param] = ()
        self._staged: list[Param] = []
        self._cut: list[Param] = []
        self._seen: set[Param] = set()
        self._tried: Optimizer | None = None
        self._updates_before = 0
        self._lags = False

    def before(self, updater: Updater, params: Sequence[Param]) -> None:
        optimizer = updater.optimizer
        self._updates_before = optimizer.num_update
        if params is not self._params:
            self._params = params
            self._note([param for param in params if param not in self._seen])
        if not (self._staged or self._cut):
            return
        if names := replaced.of_updater(updater):
            raise ValueError(
                f"The script has replaced {names[0]} of {type(optimizer).__name__}, and this rank "
                "has only a part of the model. Put that code in a subclass of the optimizer, which "
                "can be checked for whether it needs the rest."
            )
        if self._staged:
            _check_known_in_pipeline(optimizer)
        if optimizer is not self._tried and not optimizers.built_in_name(optimizer):
            _try_out(optimizer, self._staged, self._cut)
            self._tried = optimizer

    def after(self, optimizer: Optimizer) -> None:
        """A schedule reads the highest count of any tensor. A stage knows that only for as long as
        its own highest count has risen in every step."""
        if optimizer.num_update == self._updates_before:
            # A pass reaches all stages. So if one that trains has no new gradient, none has.
            trains = any(one.grad_req != "null" for one in optimizer.param_dict.values())
            self._lags |= bool(self._params) or not trains
        elif self._lags and self._staged and optimizer.lr_scheduler is not None:
            raise ValueError(
                "This stage of the Pipeline has sat out some steps, so its lr_scheduler is behind "
                "the other stages'. Freeze it by lr_mult=0, or use set_learning_rate in place of "
                "the scheduler."
            )

    def _note(self, new: Sequence[Param]) -> None:
        self._seen.update(new)
        for param in new:
            placement = param.placement
            if placement.pipeline and placement.pipeline.size > 1:
                self._staged.append(param)
            if placement.holders:
                self._cut.append(param)


def _check_known_in_pipeline(optimizer: Optimizer) -> None:
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if "Nadam" in kinds:
        raise ValueError(
            f"MXNet's Nadam advances its momentum schedule for each tensor. {_IN_PIPELINE} "
            "Use Adam."
        )
    if "LBSGD" in kinds and optimizer.lr_scheduler is not None:
        raise ValueError(
            f"LBSGD gives its first tensor the rate of the step before. {_IN_PIPELINE} "
            "Use set_learning_rate in place of the scheduler."
        )
    if counting.corrects_momentum_for_new_rate(optimizer):
        raise ValueError(
            "When the rate changes, MXNet 1.9's LARS corrects the momentum of its first four "
            f"tensors alone. {_IN_PIPELINE} Pass momentum_correction=False."
        )


def mixes_tensors(optimizer: Optimizer, params: Sequence[Param]) -> bool:
    """Whether a subclass's update of one tensor is seen to depend on another, and not on chance."""
    samples = _samples(params)
    try:
        if not _mixes(optimizer, samples):
            return False
        return not _differ(_trial(optimizer, samples[:1]), _trial(optimizer, samples[:1]))
    except _NoTrialError:  # so it may
        return True


def _mixes(optimizer: Optimizer, samples: Sequence[Param]) -> bool:
    if not samples:
        return False
    other = samples[1] if len(samples) > 1 else samples[0]
    return _differ(_trial(optimizer, samples[:1]), _trial(optimizer, [other, samples[0]]))


def _try_out(optimizer: Optimizer, staged: Sequence[Param], cut: Sequence[Param]) -> None:
    name = type(optimizer).__name__
    if optimizers.is_random(optimizer):
        return
    if _mixes(optimizer, _samples(staged)):
        raise ValueError(
            f"{name}'s update of one tensor depends on the others, or on chance. {_IN_PIPELINE} "
            "Keep its state in what create_state returns."
        )
    for param in _samples(cut)[:1]:
        if _differ(_trial(optimizer, [param]), _trial(optimizer, [param], rest=1000)):
            raise ValueError(
                f"{name}'s update of one element depends on the others, as through a norm, but "
                f"this rank has only a part of '{param.label}'. Use an element-wise optimizer, or "
                "MXNet's own LARS, LAMB or fused LANS."
            )


def _samples(params: Sequence[Param]) -> list[Param]:
    """Small matrices first, since an optimizer may treat vectors more simply."""
    shapes = {param: param.weight().shape for param in params if param.weight().size > 1}
    return sorted(shapes, key=lambda param: (len(shapes[param]) < 2, math.prod(shapes[param])))


def _trial(optimizer: Optimizer, params: Sequence[Param], rest: float = 1) -> np.ndarray:
    """The first element of the last tensor, after two updates of made-up values in which all other
    elements are `rest` times as large. A table is cut only between rows, so there it is a row."""
    keys = [param.key for param in params]
    if len(set(keys)) < len(keys):  # the stage has one tensor, which also stands for another
        keys[0] += 1
    kept = params[-1].weight().shape[1] if params[-1].sparse_grad else 1

    def made_up(param: Param, seed: int, scale: float) -> mx.nd.NDArray:
        weight = param.weight()
        shape = (min(weight.shape[0], 8), weight.shape[1]) if param.sparse_grad else weight.shape
        values = np.random.default_rng(seed).uniform(0.001, 0.002, math.prod(shape))
        values[kept:] *= scale
        return mx.nd.array(values.reshape(shape), weight.context, "float32")

    try:
        # Locks and files cannot be copied, and hold nothing that an update depends on.
        shared = [v for v in vars(optimizer).values() if type(v).__module__ in ("_thread", "_io")]
        trial = copy.deepcopy(optimizer, {id(value): value for value in shared})
        trial.param_dict = {keys[0]: optimizer.param_dict[params[0].key], **optimizer.param_dict}
        trial.rescale_grad = 1
        updater = mx.optimizer.get_updater(trial)
        weights = [made_up(param, 0, rest) for param in params]
        for step in (1, 2):
            updater(keys, [made_up(param, step, rest**step) for param in params], weights)
        return weights[-1].asnumpy().ravel()[:kept]
    except Exception as error:  # the script's own code may raise anything
        raise _NoTrialError(
            f"This rank has only a part of the model, so a copy of {type(optimizer).__name__} must "
            f"show on made-up values that it does not need the rest. That has failed with "
            f"{error!r}. Make it work under copy.deepcopy, or use one of MXNet's own optimizers."
        ) from error


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    return not np.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
