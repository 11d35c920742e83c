"""The settings of an optimizer and of its schedulers, as the script first stated them. Training
changes some, such as the learning rate, and a resumed script states the first ones again."""

from __future__ import annotations

import inspect
import numbers
import weakref
from collections.abc import Iterator

from mxnet.lr_scheduler import LRScheduler
from mxnet.optimizer import Optimizer

from kvstore_hvd.mxcompat import optimizers

Settings = dict[str, dict[str, object]]  # by the role of the object that holds them

# Tied to this process's numbering of the parameters, or set anew in every step.
_NOT_STATE = {
    *("param_dict", "idx2name", "sym_info", "lr_mult", "wd_mult", "lr_scheduler"),
    *(*optimizers.COUNTS, "rescale_grad", "allow_np_array"),
}
# An attribute of the optimizer would go into its pickles, and count as its state.
_stated: weakref.WeakKeyDictionary[Optimizer, Settings] = weakref.WeakKeyDictionary()


def note(optimizer: Optimizer) -> None:
    if isinstance(optimizer, Optimizer) and optimizer not in _stated:
        _stated[optimizer] = plain_settings(holders(optimizer))


def stated(optimizer: Optimizer) -> Settings | None:
    return _stated.get(optimizer)


def resume(optimizer: Optimizer, first: Settings) -> None:
    """For a run that goes on from a checkpoint, and so began with other settings."""
    _stated[optimizer] = first


def holders(optimizer: Optimizer) -> dict[str, object]:
    """The optimizer, its scheduler, and the schedulers inside that, by their roles."""
    return {"optimizer": optimizer, **dict(_schedulers("scheduler", optimizer.lr_scheduler, ()))}


def attributes(holder: object) -> dict[str, object]:
    found = dict(getattr(holder, "__dict__", {}))
    for kind in type(holder).__mro__:
        for name, member in vars(kind).items():
            if (
                "__slots__" in vars(kind)
                and inspect.ismemberdescriptor(member)
                and hasattr(holder, name)
            ):
                found[name] = getattr(holder, name)
    left_out = _NOT_STATE if isinstance(holder, Optimizer) else ()
    return {name: value for name, value in found.items() if name not in left_out}


def plain_settings(by_role: dict[str, object]) -> Settings:
    """A copy of the attributes that are numbers or text, or lists of those."""
    return {
        role: {
            name: list(value) if isinstance(value, (list, tuple)) else value
            for name, value in attributes(holder).items()
            if all(map(_is_scalar, value if isinstance(value, (list, tuple)) else [value]))
        }
        for role, holder in by_role.items()
    }


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, (str, numbers.Real))


def _schedulers(
    role: str, scheduler: object, outer: tuple[object, ...]
) -> Iterator[tuple[str, object]]:
    if scheduler is None or any(scheduler is one for one in outer):
        return
    yield role, scheduler
    for name, value in attributes(scheduler).items():
        listed = isinstance(value, (list, tuple))
        for index, inner in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(inner, LRScheduler):
                place = f"{role}.{name}[{index}]" if listed else f"{role}.{name}"
                yield from _schedulers(place, inner, (*outer, scheduler))
