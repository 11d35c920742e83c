"""Chooses the compiled rule that gives an optimizer's result."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater

from kvstore_hvd.mxcompat import optimizers as versions
from kvstore_hvd.mxcompat.optimizers import setting
from kvstore_hvd.native.passes import Kernel, accepts
from kvstore_hvd.optim import replaced
from kvstore_hvd.optim.state import State, arrays_of
from kvstore_hvd.params.param import Param

# Where MXNet 1.9 and 2.0 have different formulas, a rule's name ends in the version.
_NAG, _RMSPROP, _CENTERED, _ADAGRAD, _ADADELTA = (
    f"{name} {versions.MAJOR}"
    for name in ("nag", "rmsprop", "centered rmsprop", "adagrad", "adadelta")
)


def _rmsprop(o: Any) -> tuple[Any, ...] | None:
    kind = (_CENTERED, 3) if o.centered else (_RMSPROP, 1)
    own = setting(o, "rho"), o.epsilon, setting(o, "momentum")
    return None if o.clip_weights else (*kind, *own)


def _lamb(o: Any) -> tuple[Any, ...] | None:
    bounds = o.lower_bound or 0, o.upper_bound or math.inf
    own = o.beta1, o.beta2, o.epsilon, o.bias_correction, *bounds
    return ("lamb", 2, *own) if o.aggregate_num > 1 and bounds[1] > 0 else None


# For a class of MXNet's: the name of a rule in native/rules/, its number of states, its settings.
_RULES: dict[str, Callable[[Any], tuple[Any, ...] | None]] = {
    "SGD": lambda o: ("momentum", 1, o.momentum) if o.momentum > 0 else ("sgd", 0),
    "NAG": lambda o: (_NAG, 1, o.momentum) if o.momentum > 0 else ("sgd", 0),
    "Adam": lambda o: ("adam", 2, o.beta1, o.beta2, o.epsilon, True, versions.ADAM_CLIPS_DECAY),
    "AdamW": lambda o: ("adamw", 2, o.beta1, o.beta2, o.epsilon, o.correct_bias),
    "AdaGrad": lambda o: (_ADAGRAD, 1, setting(o, "epsilon")),
    "AdaDelta": lambda o: (_ADADELTA, 2, o.epsilon, o.rho),
    "RMSProp": _rmsprop,
    "LAMB": _lamb,
}


class Operands(NamedTuple):
    """The arrays of one parameter's state."""

    master: NDArray | None
    states: list[NDArray]


class FusedRule(NamedTuple):
    """An optimizer's formula in one pass over the arrays. Its states are MXNet's own."""

    kernel: Kernel
    states: int
    master_place: int | None  # among a float16 weight's states; None without multi_precision

    @classmethod
    def of(cls, updater: Updater) -> FusedRule | None:
        optimizer = updater.optimizer
        kind, clip = type(optimizer).__name__, optimizer.clip_gradient
        if kind not in _RULES or not type(optimizer).__module__.startswith("mxnet.optimizer"):
            return None
        if replaced.of_updater(updater) or versions.skips_update(optimizer):
            return None
        usual = versions.has_usual_step(optimizer) and (clip is None or clip > 0)
        if not (usual and (chosen := _RULES[kind](optimizer))):
            return None
        name, states, *own = chosen
        common = optimizer.rescale_grad, clip or math.inf, versions.overwrites_gradient(optimizer)
        place = versions.master_place(optimizer) if optimizer.multi_precision else None
        return cls(Kernel(name, *common, tuple(own)), states, place)

    def suits(self, params: Iterable[Param]) -> bool:
        """The compiled LAMB takes the norm of what it is given, which must be the whole tensor.
        And MXNet 2.0's counts twice for the tensors beside a sparse one."""
        return self.kernel.name != "lamb" or not any(
            param.placement.holders or (versions.MAJOR == 2 and param.sparse_grad)
            for param in params
        )

    def takes(self, weight: NDArray) -> bool:
        return accepts(weight) or (self.master_place is not None and accepts(weight, np.float16))

    def operands(self, state: State, weight: NDArray) -> Operands | None:
        """None for a state that does not fit. MXNet then moves it, or refuses it."""
        arrays, has_master = arrays_of(state), weight.dtype == np.float16
        fits = all(accepts(array) and array.shape == weight.shape for array in arrays)
        if not fits or len(arrays) != self.states + has_master:
            return None
        return Operands(arrays.pop(self.master_place or 0) if has_master else None, arrays)
