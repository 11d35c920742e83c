"""Finds the methods of an optimizer, or of its updater, that a script has replaced.

A compiled rule or a divided update stands in for MXNet's code, and is right only while that code is
what would run. A script can replace it at any time, so every step looks.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import hooks
from kvstore_hvd.optim import adamw

_NOT_IN_AN_UPDATE = "__", "set_", "register", "create_optimizer"


def of_optimizer(optimizer: Optimizer) -> list[str]:
    """On the object, or on a class of MXNet's. A subclass's own methods do not count."""
    kind: type = type(optimizer)
    classes = _classes(kind)
    if classes.members != classes.last_seen:
        classes.read()
    if classes.methods.isdisjoint(vars(optimizer)):
        return list(classes.replaced)
    return sorted({*classes.replaced, *classes.methods.intersection(vars(optimizer))})


def of_updater(updater: Updater) -> list[str]:
    """Those of its optimizer too."""
    if not isinstance(updater, Updater):
        raise TypeError(
            f"The Trainer's updater is a {type(updater).__name__}, whose states could not be "
            "saved. Make it a subclass of mx.optimizer.Updater."
        )
    names = of_optimizer(updater.optimizer)
    if not _is_mxnets(hooks.unwrapped(type(updater).__call__), Updater, "__call__"):
        names.append("Updater.__call__")
    return names


class _Classes:
    """Those of MXNet's that an optimizer derives from. They are read again only after a change."""

    def __init__(self, kind: type) -> None:
        self._owners = [one for one in kind.__mro__ if one.__module__.startswith("mxnet.optimizer")]
        self.members = [vars(owner) for owner in self._owners]  # these views follow the classes
        self.read()

    def read(self) -> None:
        self.last_seen: list[Any] = list(map(dict, self.members))
        found = [
            (member, owner, name)
            for owner in self._owners
            for name, member in vars(owner).items()
            if callable(member) and not name.startswith(_NOT_IN_AN_UPDATE)
        ]
        self.methods = {name for _, _, name in found}
        self.replaced = sorted({one[2] for one in found if not _is_mxnets(*one)})


_classes = functools.cache(_Classes)


def _is_mxnets(member: Any, owner: type, name: str) -> bool:
    """A wrapper may have copied the original's names, but it has its own module's globals."""
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return False
    module = function.__globals__.get("__name__", "")
    is_ours = module == adamw.__name__ or module.startswith("mxnet.optimizer")
    return is_ours and function.__qualname__ == f"{owner.__name__}.{name}"
