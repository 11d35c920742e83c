"""Makes the ranks act on the world outside as one process: one log, one set of files.

Rank 0 alone acts. It makes each change to the file system at a meeting, while the other ranks wait
at the same line of the script, and they get its result or its error (meetings.py). Between two
meetings the files stand still, so every rank reads them by itself and sees the same. The exception
is a file that is open for writing, which is read at a meeting too (paths.py).
"""

from __future__ import annotations

import tempfile

from kvstore_hvd.comm.group import Group
from kvstore_hvd.split.effects import (
    commands,
    databases,
    downloads,
    endings,
    folders,
    meetings,
    native_files,
    opening,
    private,
    replacing,
    roles,
    streams,
)


def install(group: Group) -> None:
    tempfile.gettempdir()  # its first call writes a trial file, which is each rank's own business
    meetings.install(group)
    private.install()
    roles.install()
    opening.install()
    folders.install()
    native_files.install()
    databases.install()
    commands.install()
    downloads.install()
    streams.install()
    endings.install()
    replacing.reach_copies()
