"""Finds the methods of an optimizer, or of its updater, that a script has replaced.

A compiled rule or a divided update stands in for MXNet's code, and is right only while that code is
what would run. A script can replace it at any time, so every step looks.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd.optim import adamw


def of_optimizer(optimizer: Optimizer) -> list[str]:
    """On the object, or on a class of MXNet's. A subclass's own methods do not count."""
    kind: type = type(optimizer)
    own = vars(optimizer)
    return [
        name
        for owner, name in _methods(kind)
        if name in own or not _is_mxnets(vars(owner).get(name), owner, name)
    ]


def of_updater(updater: Updater) -> list[str]:
    """Those of its optimizer too."""
    if not isinstance(updater, Updater):
        raise TypeError(
            f"The Trainer's updater is a {type(updater).__name__}, whose states could not be "
            "saved. Make it a subclass of mx.optimizer.Updater."
        )
    names = of_optimizer(updater.optimizer)
    if not _is_mxnets(type(updater).__call__, Updater, "__call__"):
        names.append("Updater.__call__")
    return names


@functools.cache
def _methods(kind: type) -> list[tuple[type, str]]:
    """Each method that an update may call, with each class of MXNet's on which it could be put."""
    owners = [one for one in kind.__mro__ if one.__module__.startswith("mxnet.optimizer")]
    names = {
        name
        for owner in owners
        for name, member in vars(owner).items()
        if callable(member) and not name.startswith(("__", "set_", "register", "create_optimizer"))
    }
    return [(owner, name) for name in sorted(names) for owner in owners]


def _is_mxnets(member: Any, owner: type, name: str) -> bool:
    return member is None or _was_written_there(member, owner, name)


@functools.lru_cache(maxsize=1024)
def _was_written_there(member: Any, owner: type, name: str) -> bool:
    """A wrapper may have copied the original's names, but it has its own module's globals."""
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return False
    module = function.__globals__.get("__name__", "")
    is_ours = module == adamw.__name__ or module.startswith("mxnet.optimizer")
    return is_ours and function.__qualname__ == f"{owner.__name__}.{name}"
