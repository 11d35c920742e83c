"""What a rank tells `kvstore-hvd launch`, which then need not read it from the job's output.

`launch` runs each rank's command under a supervisor (cli/launch/rank.py). That names a pipe in a
variable, and passes on what is written to it: one JSON object a line, with its kind under "event".

One bit goes the other way: the supervisor makes the pipe executable when the job should save and
restart on more hosts. Unlike a signal, that does nothing to a script that does not look for it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import stat

_VARIABLE = "KVSTORE_HVD_EVENTS"
_MOST_CHARACTERS = 300  # a pipe keeps a write whole only up to 4,096 bytes


def send(event: str, text: str = "") -> None:
    """Does nothing under another launcher, or once the supervisor has gone."""
    record = {"event": event, "pid": os.getpid(), "text": text[:_MOST_CHARACTERS]}
    with contextlib.suppress(OSError):
        pipe = os.open(_pipe(), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{json.dumps(record)}\n".encode())
        finally:
            os.close(pipe)


def is_asked_to_grow() -> bool:
    try:
        return bool(_pipe() and os.stat(_pipe()).st_mode & stat.S_IXUSR)
    except OSError:
        return False


@functools.cache
def _pipe() -> str:
    """The variable is removed, so that a job which this rank starts is not taken for the rank."""
    return os.environ.pop(_VARIABLE, "")
