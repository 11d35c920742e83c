"""A rank's private folder, for changes that cannot wait for a meeting, such as a thread's.

Rank 0 makes such a change for real. The others make it to a copy here, so their thread can read
back what it wrote. All leave a mark for the path, by which the main thread knows later that it has
to wait for rank 0. These are files, and not a set, so that those of a forked child count too.

Where the others have a copy, rank 0 has a *note* of the file's size before its change. Its thread
may be ahead of theirs, and by the note they see the file as it was, and so take the same turns.

The folder also takes copies of rank 0's files that this host does not see (other_hosts.py).
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import posix
import shutil
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence

from kvstore_hvd.split.effects import meetings, roles
from kvstore_hvd.split.effects.roles import Role


class _Thread(threading.local):
    """Whether the thread is to see the real files alone."""

    ignores_copies = False


_thread = _Thread()
_root = os.path.join(tempfile.gettempdir(), f"kvstore_hvd-{uuid.uuid4().hex}")
_first_root = _root  # rank 0's, which only the ranks of its host see
_NOTE = ".size before"
ABSENT = -1  # as a size


def install() -> None:
    global _first_root
    _first_root = meetings.group.broadcast_object(_root, 0)
    atexit.register(_remove, os.getpid())


def mark(name: str) -> None:
    if not roles.has_ended():
        _make_folder(_root)
        posix.close(posix.open(_mark_of(name), os.O_CREAT, 0o600))


def is_marked(name: str) -> bool:
    return _exists(_root) and _exists(_mark_of(name))


def note_size(name: str) -> None:
    """For rank 0, before a change. The first note stands. It is a link, which appears whole."""
    if not roles.has_ended():
        size = posix.stat(name).st_size if _exists(name) else ABSENT
        with contextlib.suppress(OSError):
            posix.symlink(str(size), place_for(name) + _NOTE)


def noted_size(name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(posix.readlink(_first_root + name + _NOTE))
    return None


def noted_in(folder: str) -> list[str]:
    """Those directly in it."""
    copy = _first_root + folder
    entries = posix.listdir(copy) if _exists(f"{copy}/") else []
    return [f"{folder}/{one.removesuffix(_NOTE)}" for one in entries if one.endswith(_NOTE)]


def noted_under(name: str) -> Iterator[str]:
    """The name itself, and all at any depth below it."""
    if noted_size(name) is not None:
        yield name
    if _exists(f"{_first_root}{name}/"):
        for entry in {one.removesuffix(_NOTE) for one in posix.listdir(_first_root + name)}:
            yield from noted_under(f"{name}/{entry}")


def copy_of(name: str) -> str:
    return _root + name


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
        posix.unlink(_root + name + _NOTE * meetings.is_first())


def drop_outdated(names: Sequence[str]) -> None:
    """A copy that is open for writing stays, since a database would fail without it."""
    for name in names:
        if not is_written(name if meetings.is_first() else _root + name):
            drop_copy(name)


def is_written(path: str) -> bool:
    """Whether this process has the file open for writing."""
    for number in posix.listdir("/proc/self/fd") if _exists(path) else ():
        link = f"/proc/self/fd/{number}"
        with contextlib.suppress(OSError):
            is_same = os.path.samestat(posix.stat(link), posix.stat(path))
            if is_same and posix.lstat(link).st_mode & stat.S_IWUSR:
                return True
    return False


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
