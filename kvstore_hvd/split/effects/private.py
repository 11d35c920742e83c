"""A rank's private folder, for changes that cannot wait for a meeting, such as a thread's.

Rank 0 makes such a change for real. The others make it to a copy here, so their thread can read
back what it wrote. All leave a mark for the path, by which the main thread knows later that it has
to wait for rank 0. These are files, and not a set, so that those of a forked child count too.

The folder also takes copies of rank 0's files that this host does not see (other_hosts.py).
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import posix
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator

from kvstore_hvd.split.effects import roles
from kvstore_hvd.split.effects.roles import Role


class _Thread(threading.local):
    """Whether the thread is to see the real files alone."""

    ignores_copies = False


_thread = _Thread()
_root = os.path.join(tempfile.gettempdir(), f"kvstore_hvd-{uuid.uuid4().hex}")


def install() -> None:
    atexit.register(_remove, os.getpid())


def mark(name: str) -> None:
    if not roles.has_ended():
        _make_folder(_root)
        posix.close(posix.open(_mark_of(name), os.O_CREAT, 0o600))


def is_marked(name: str) -> bool:
    return _exists(_root) and _exists(_mark_of(name))


def place_for(name: str) -> str:
    if roles.has_ended():  # nothing would remove a copy
        return os.devnull
    _make_folder(os.path.dirname(_root + name))
    return _root + name


def existing_copy(name: str) -> str | None:
    """A folder here may only be the way to a copy, so the real one comes first."""
    copy = _root + name
    if _thread.ignores_copies or not _exists(copy) or (_exists(f"{copy}/") and _exists(name)):
        return None
    return copy


def original_of(name: str) -> str:
    """The file of which this is a copy. Any other name stays as it is."""
    return name.removeprefix(_root)


def drop_copy(name: str) -> None:
    with contextlib.suppress(OSError):
        posix.unlink(_root + name)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    before, _thread.ignores_copies = _thread.ignores_copies, True
    try:
        yield
    finally:
        _thread.ignores_copies = before


def _mark_of(name: str) -> str:
    return f"{_root}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"


def _exists(path: str) -> bool:
    return "\0" not in path and posix.access(path, os.F_OK)


def _make_folder(path: str) -> None:
    if not _exists(path):
        _make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path, 0o700)


def _remove(owner: int) -> None:
    if os.getpid() == owner:
        with roles.forced(Role.OWN):
            shutil.rmtree(_root, ignore_errors=True)
