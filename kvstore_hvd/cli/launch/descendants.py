"""`launch` adopts the orphans among its descendants, so that it can find and end them all."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Collection

import psutil

_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def reap_orphans(own: Collection[int | None]) -> None:
    """They would pile up as zombies. The status of one of our `own` children is left to its Popen,
    and any orphan behind it to the next call."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in own:
                return
            os.waitpid(ended.si_pid, 0)


def kill() -> None:
    """One may fork while they are killed."""
    for _ in range(10):
        if not (left := psutil.Process().children(recursive=True)):
            return
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, 0.5)
