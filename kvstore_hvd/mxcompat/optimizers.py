"""The counts and rates that an optimizer keeps for its keys, and its quirks in each version."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mxnet.optimizer import Optimizer

from kvstore_hvd.mxcompat.version import MXNET_2

COUNTS = "_index_update_count", "_all_index_update_counts"
# 1.9's Adam adds the weight decay before it clips the gradient, and 2.0's after.
ADAM_CLIPS_DECAY = not MXNET_2
MAJOR = 2 if MXNET_2 else 1
_OLD_NAMES = {"rho": "gamma1", "momentum": "gamma2", "epsilon": "float_stable_eps"}


def setting(optimizer: Optimizer, name: str) -> float:
    """One that RMSProp or AdaGrad had under another name before 2.0."""
    return getattr(optimizer, name if MXNET_2 else _OLD_NAMES[name])


def has_usual_step(optimizer: Optimizer) -> bool:
    """2.0 has a fused step and another, which differ a little. AdaDelta lacks the fused one."""
    return not MXNET_2 or vars(optimizer)["use_fused_step"] != (
        type(optimizer).__name__ == "AdaDelta"
    )


def master_place(optimizer: Optimizer) -> int:
    """Where the float32 copy of a weight is among the arrays of its state."""
    return -1 if not MXNET_2 and type(optimizer).__name__ in ("SGD", "NAG", "LARS") else 0


def overwrites_gradient(optimizer: Optimizer) -> int:
    """Whether a dense gradient is left as it is (0), rescaled (1), or with the weight decay too."""
    name = type(optimizer).__name__
    if name == "AdaDelta" or (MXNET_2 and name == "AdaGrad"):
        return 2 if MXNET_2 and optimizer.clip_gradient is None else 1
    return 0


def select_device(optimizer: Optimizer, device_id: int) -> None:
    """Optimizers count their updates for each device."""
    if MXNET_2:
        optimizer._set_current_device(device_id)
    else:
        optimizer._set_current_context(device_id)


def counts(optimizer: Optimizer) -> dict[Any, int]:
    """Each key's updates so far, on the selected device."""
    return optimizer._index_update_count


def set_counts(optimizer: Optimizer, counts: Mapping[Any, int], devices: Iterable[int]) -> None:
    """Selects the first of the devices."""
    optimizer._all_index_update_counts = {device: dict(counts) for device in devices}
    select_device(optimizer, next(iter(optimizer._all_index_update_counts)))


def count(optimizer: Optimizer, keys: Sequence[int]) -> None:
    optimizer._update_count(keys)


def rates(optimizer: Optimizer, keys: Sequence[int]) -> tuple[list[float], list[float]]:
    """Each key's learning rate and weight decay."""
    return optimizer._get_lrs(keys), optimizer._get_wds(keys)


class Rates(NamedTuple):
    """What one update of one key uses."""

    lr: float
    wd: float
    updates: int
    momentum: float


def count_as_updater(optimizer: Any, dtypes: Mapping[int, object]) -> dict[int, Rates]:
    """Counts an update of these keys by LARS, LAMB or LANS, in the batches that MXNet would make.
    They matter: 1.9's LARS corrects the momentum only in the first after a change of the rate."""
    is_lamb, at_once = type(optimizer).__name__ == "LAMB", max(optimizer.aggregate_num, 1)
    counts_twice = MXNET_2 and is_lamb and at_once == 1 and optimizer.use_fused_step
    if not getattr(optimizer, "use_fused_step", not is_lamb):
        at_once = 1
    found = {}
    for dtype in dict.fromkeys(dtypes.values()):
        keys = [key for key in dtypes if dtypes[key] == dtype]
        size = int(min(at_once, len(keys)))
        for batch in (keys[start : start + size] for start in range(0, len(keys), size)):
            count(optimizer, batch * (1 + counts_twice))
            lrs, wds = rates(optimizer, batch)
            momentum = getattr(optimizer, "momentum", 0)
            if getattr(optimizer, "momentum_correction", False) and optimizer.last_lr:
                momentum *= optimizer.cur_lr / optimizer.last_lr
            for key, lr, wd in zip(batch, lrs, wds):
                found[key] = Rates(lr, wd, counts(optimizer)[key], momentum)
    return found


def corrects_momentum_for_new_rate(optimizer: Any) -> bool:
    """Whether it is 1.9's LARS, and has a schedule or has just been given another rate."""
    if not (getattr(optimizer, "momentum_correction", False) and optimizer.momentum > 0):
        return False
    return optimizer.lr_scheduler is not None or optimizer.cur_lr not in (None, optimizer.lr)


def skips_update(optimizer: Optimizer) -> bool:
    """AdamW only counts an update whose scale is zero or not finite."""
    if type(optimizer).__name__ != "AdamW":
        return False
    scale = as_number(optimizer.rescale_grad)
    return scale == 0 or not math.isfinite(scale)


def as_number(value: Any) -> float:
    """MXNet takes an array of one element for a batch size or a scale."""
    return float(value.asnumpy().item() if hasattr(value, "asnumpy") else value)


def batch_size_of(optimizer: Optimizer) -> float:
    """For a step that is given no batch size, and finds the optimizer scaled for one."""
    scale = as_number(optimizer.rescale_grad)
    return 1 / scale if scale else math.inf


def lars_epsilon(optimizer: Optimizer) -> float:
    return getattr(optimizer, "epsilon" if MXNET_2 else "eps")


def portable(optimizer: Optimizer) -> Optimizer:
    """A copy whose counts a plain Trainer on cpu(0) finds too."""
    other = copy.copy(optimizer)
    other._all_index_update_counts = {**optimizer._all_index_update_counts, 0: counts(optimizer)}
    return other
