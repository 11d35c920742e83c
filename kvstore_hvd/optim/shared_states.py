"""Keeps a script from changing optimizer states of which a host's ranks share one copy.

Every rank runs the same script, so one that halves a momentum would halve the shared copy once for
each rank. A script, or MXNet's own optimizer, reaches the states only through `updater.states`. So
that attribute is absent while states are shared, and the first look at it gives this rank private
copies for good.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

from mxnet.optimizer import Updater

from kvstore_hvd import hooks, mxcompat

_ATTRIBUTE = "_horovod_states"
_all: weakref.WeakSet[SharedStates] = weakref.WeakSet()


class SharedStates:
    """An updater's dict of states, and the shared ones that belong in it."""

    def __init__(self, updater: Updater, copy: Callable[[Any], Any], hide: bool) -> None:
        self.own: dict[int, Any] = updater.states
        self.shared: dict[int, Any] = {}
        self.has_changed = True  # perhaps on this rank alone, so the others must be told
        self.thread = 0  # the one that steps
        self._copy = copy
        vars(updater).pop(_ATTRIBUTE, None)
        if hide:
            _install()
            del updater.states
            setattr(updater, _ATTRIBUTE, self)
            _all.add(self)

    @mxcompat.untracked()
    def copies(self) -> dict[int, Any]:
        return {key: self._copy(state) for key, state in self.shared.items()}

    def unshare(self) -> dict[int, Any]:
        self.has_changed |= bool(self.shared)
        self.own.update(self.copies())
        self.shared.clear()
        return self.own


def is_known(updater: Updater) -> bool:
    return _ATTRIBUTE in vars(updater)


@hooks.feature("for the first optimizer state in shared memory")
def _install() -> None:
    states = functools.cached_property(lambda updater: getattr(updater, _ATTRIBUTE).unshare())
    states.__set_name__(Updater, "states")
    reason = "Gives a rank its own copy of the shared states when the script looks at them."
    hooks.assign(Updater, "states", states, reason)
    hooks.assign(Updater, "__getstate__", _portable, reason)
    hooks.at_fork("Gives a child the optimizer's states as they are now.", before=_before_fork)


def _portable(updater: Updater) -> dict[str, Any]:
    """A copy of a Block drags its Trainer's updater along."""
    fields = dict(vars(updater))
    if (hidden := fields.pop(_ATTRIBUTE, None)) and "states" not in fields:
        fields["states"] = {**hidden.own, **hidden.copies()}
    return fields


def _before_fork() -> None:
    """A child that saves the states must see them as they are now. The next step shares them
    again. Another thread's fork could come in the middle of a step, and is a pool's new worker."""
    for hidden in list(_all):
        if hidden.thread == threading.get_ident():
            hidden.unshare()
