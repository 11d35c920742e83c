"""The private side of dynamic loss scaling."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Callable

import mxnet as mx
from mxnet.gluon import Trainer
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.arrays import in_gluon_class, legacy
from kvstore_hvd.mxcompat.operators import uncast
from kvstore_hvd.mxcompat.trainers import loss_scaler
from kvstore_hvd.mxcompat.version import MXNET_2

_PACKAGE = "mxnet.amp" if MXNET_2 else "mxnet.contrib.amp"
LossScaler = importlib.import_module(f"{_PACKAGE}.loss_scaler").LossScaler

gradient_scale: Callable[[Trainer], float] = attrgetter("_scale")


def set_gradient_scale(trainer: Trainer, scale: float) -> None:
    trainer._scale = scale


def expect_scaled_loss(trainer: Trainer) -> float:
    """Does to the Trainer what `amp.scale_loss` does, and returns the scale."""
    scale = loss_scaler(trainer).loss_scale
    trainer._scale = vars(trainer)["_amp_original_scale"] / scale
    return scale


def all_finite(gradients: Sequence[NDArray]) -> bool:
    arrays = [one if one.stype == "default" else one.data for one in map(legacy, gradients)]
    flags = [uncast("all_finite")(array) for array in arrays if array.size]
    return all(flag.asscalar() for flag in flags)


def stand_in(overflow: bool) -> list[SimpleNamespace]:
    """Parameters for `has_overflow`, which give that answer."""
    return [SimpleNamespace(_grad=[in_gluon_class(mx.nd.array([math.inf if overflow else 0]))])]


# What a loss scaler changes by itself.
RUNNING_FIELDS = frozenset(("_loss_scale", "_next_loss_scale", "_unskipped", "_has_overflow"))
