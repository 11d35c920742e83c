"""Says whether the code that is running now runs alike on all ranks.

Only such code can take part in a collective. The script's main thread does. Its other threads and
its child processes keep no order, and a rank's part of some work is its own.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    """A forked child inherits the thread that made it, so this names the process."""

    in_step_in: int | None = None
    is_alone = False


_thread = _Thread()


def begin() -> None:
    _thread.in_step_in = os.getpid()


def in_step() -> bool:
    return _thread.in_step_in == os.getpid()


def is_alone() -> bool:
    """Whether this is inside `alone`. A thread of the script's is neither that nor in step."""
    return _thread.is_alone


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """For work that this rank does by itself."""
    before = _thread.in_step_in, _thread.is_alone
    _thread.in_step_in, _thread.is_alone = None, True
    try:
        yield
    finally:
        _thread.in_step_in, _thread.is_alone = before
