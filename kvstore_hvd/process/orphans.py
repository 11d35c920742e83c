"""Ends a rank whose launcher has gone.

Under MPI, `horovodrun` turns into a shell that runs `mpirun`. A signal ends that shell alone, and
`mpirun` and its ranks would go on.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import time

import psutil

from kvstore_hvd.process import exits, launcher

GRACE = 7.0  # the seconds that an orphan has to save
_PAUSE = 0.5


@functools.cache
def shell() -> psutil.Process | None:
    """horovodrun's shell. It can be found only while it lives, so the import looks for it."""
    if not launcher.is_rank():
        return None
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            command = " ".join(ancestor.cmdline())
            if command.startswith(
                ("/bin/sh -c mpirun --allow-run-as-root ", "/bin/sh -c mpirun -l ")
            ):
                return ancestor
    return None


@functools.cache
def watch() -> None:
    if found := shell():
        threading.Thread(target=_end_after, args=[found], name="kvstore_hvd", daemon=True).start()


def _end_after(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PAUSE)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    exits.abort(
        f"horovodrun ended {GRACE:g} s ago, which ends the job. "
        "`kvstore-hvd launch` gives a job all the time that it needs to save."
    )
