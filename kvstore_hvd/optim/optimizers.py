"""How far each optimizer can be divided among ranks without changing its result."""

from __future__ import annotations

import copy
import enum
import functools
from typing import Any

import cloudpickle
import mxnet as mx
import numpy as np
from mxnet.optimizer import Optimizer

from kvstore_hvd.mxcompat import optimizers as counting
from kvstore_hvd.optim import replaced
from kvstore_hvd.params.param import Param

_ELEMENTWISE = {
    *("SGD", "ccSGD", "Signum", "FTML", "DCASGD", "NAG", "Adam", "AdaGrad", "RMSProp"),
    *("AdaDelta", "Ftrl", "Adamax", "AdamW", "AdaBelief"),
}
_PER_TENSOR = {"LARS", "LAMB", "LANS", "GroupAdaGrad", "Nadam", "Test"}
_BOOKKEEPING = {
    *("num_update", *counting.COUNTS),
    *("lr_scheduler", "param_dict", "rescale_grad", "sym_info", "allow_np_array"),
}
_PLAIN = (int, float, str, bool, type(None), np.number)


class Division(enum.Enum):
    """What an optimizer lets the ranks divide among them."""

    SLICES = enum.auto()
    # Whole tensors. Some built-in optimizers change their own attributes on every call, so the
    # ranks that do not own a tensor make the same call on a stand-in of one element.
    TENSORS_AND_STAND_INS = enum.auto()
    # Whole tensors, for code that might not accept a stand-in.
    TENSORS = enum.auto()
    TENSORS_UNCOUNTED = enum.auto()  # the same, for an optimizer that does not count its updates
    NONE = enum.auto()


def is_random(optimizer: Optimizer | None) -> bool:
    return isinstance(optimizer, mx.optimizer.SGLD)


def is_lazy(optimizer: Optimizer) -> bool:
    """Whether it is sure to leave alone the rows that a sparse gradient lacks."""
    # Only MXNet's fused operators are lazy, and those for a float32 master copy are not.
    if optimizer.multi_precision or not getattr(optimizer, "use_fused_step", True):
        return False
    name = built_in_name(optimizer)
    return name == "AdaGrad" or (name in ("SGD", "Adam") and vars(optimizer)["lazy_update"])


def settings(optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """MXNet's own attributes, and those that a subclass adds, which may have any purpose."""
    kind: type = type(optimizer)
    known = _built_in_attributes(kind)
    own: dict[str, Any] = {"the optimizer": type(optimizer).__name__}
    added: dict[str, Any] = {}
    for name, value in vars(optimizer).items():
        if name in _BOOKKEEPING:
            continue
        if name in ("lr_mult", "wd_mult"):
            # Module keeps these by name, and automatic prefixes may differ between the ranks.
            own[name] = sorted(value.values()) if value else []
        elif isinstance(value, _PLAIN) or is_plain(value):  # every step asks, so this saves calls
            (own if name in known else added)[name] = value
    return own, added


def is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(is_plain, value))
    return isinstance(value, _PLAIN)


@functools.cache
def _built_in_attributes(kind: type) -> frozenset[str]:
    base = next(one for one in kind.__mro__ if one.__module__.startswith("mxnet.optimizer"))
    return frozenset(vars(base()))


def built_in_name(optimizer: Optimizer) -> str:
    """Empty for a subclass, or with a method of the script's, either of which can do anything."""
    kind = type(optimizer)
    is_stock = kind.__module__.startswith("mxnet.optimizer")
    return kind.__name__ if is_stock and not replaced.of_optimizer(optimizer) else ""


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    if getattr(optimizer, "warmup_strategy", None) == "lars":  # of LBSGD
        return True
    return any(kind.__name__ in _PER_TENSOR - {"Nadam", "Test"} for kind in type(optimizer).__mro__)


def division(optimizer: Optimizer, sample: Param) -> Division:
    if built_in_name(optimizer) in _ELEMENTWISE:
        return Division.SLICES
    if built_in_name(optimizer) in _PER_TENSOR:
        return Division.TENSORS_AND_STAND_INS
    return Division.NONE if is_random(optimizer) else _try_out(optimizer, sample)


def own_numbers(optimizer: Optimizer) -> dict[str, Any]:
    own = vars(optimizer).items()
    return {k: v for k, v in own if k not in _BOOKKEEPING and isinstance(v, (int, float))}


def _try_out(optimizer: Optimizer, sample: Param) -> Division:
    """Runs a copy on copies. One that keeps state in itself must see every tensor."""

    def attributes() -> bytes:
        return cloudpickle.dumps({k: v for k, v in vars(trial).items() if k not in _BOOKKEEPING})

    try:
        trial = copy.deepcopy(optimizer)
        trial.param_dict = optimizer.param_dict
        counting.set_counts(trial, {}, [0])
        before = attributes()
    except TypeError:  # it holds a file, a lock or the like
        return Division.NONE
    weight = sample.weight().copy()
    mx.optimizer.get_updater(trial)([sample.key], [mx.nd.ones_like(weight)], [weight])
    if attributes() != before:
        return Division.NONE
    counts = sample.key in counting.counts(trial)
    return Division.TENSORS if counts else Division.TENSORS_UNCOUNTED
