"""Files that other processes, perhaps on other hosts, read or write at the same time.

A shared file system promises less than a local one. A client of NFS or FUSE remembers for up to a
minute that a name was missing. `flock` may reach only the processes of one host. And on SMB, a
locked file cannot be read or written through another descriptor, so exclusive locks get
files of their own.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Union, cast

from kvstore_hvd import hooks

StrPath = Union[str, os.PathLike[str]]

POLL_SECONDS = 0.02
_URL = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]+:/")  # a Path has only one of the two slashes left
_ABANDONED_SECONDS = 15
_private: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
_opening = threading.RLock()  # a fork waits for it, so no file is open and yet unknown


def open_private(path: Path, mode: str) -> BinaryIO:
    """A binary file that no forked child keeps open. A worker that starts during a save would
    otherwise hold its lock, and its room on the disk long after it has been deleted."""
    watch_forks()
    with _opening:
        _private.add(file := cast(BinaryIO, path.open(mode)))
    return file


def _let_go_in_child() -> None:
    _opening.release()
    for file in _private:
        if not file.closed:
            # Closing the file would write its buffer a second time.
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


@hooks.feature("for a rank, or the first store or save")
def watch_forks() -> None:
    hooks.at_fork(
        "Keeps the files of a save out of a child.",
        before=_opening.acquire,
        after_in_parent=_opening.release,
        after_in_child=_let_go_in_child,
    )


def local_path(path: StrPath) -> Path:
    """What the user means by a path that no shell has seen."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"'{os.fspath(path)}' is a URL, and only paths of the file system are supported. "
            "Mount the storage and give its path, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(path))


def look_again(path: Path) -> None:
    """Makes this host forget what it remembers of a name that another host may have written."""
    path = path.absolute()
    if not path.parent.exists():
        look_again(path.parent)
    with contextlib.suppress(OSError):
        os.scandir(path.parent).close()  # NFS checks its memory of a folder when that is opened
    with contextlib.suppress(OSError):
        # FUSE asks again before it makes a name. This makes none, as a folder cannot be linked.
        os.link(path.parent, path)


def read_bytes(path: StrPath) -> bytes:
    look_again(file := local_path(path))
    return file.read_bytes()


def write_atomically(path: StrPath, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)


@contextlib.contextmanager
def open_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Readers see the old file or a whole new one, however many ranks write it at once.

    As with a plain write, a link is followed, and the file keeps its permissions.
    """
    path = local_path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:  # a pipe or a device must not be replaced by a file
            yield file
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with replacing(target, open_private(draft, "wb")) as draft_file:
            yield draft_file
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing(target: Path, draft: BinaryIO) -> Iterator[BinaryIO]:
    """Closes `draft` after the block, and unless that fails, puts it in the place of `target`."""
    with draft:
        with contextlib.suppress(OSError):  # the target may be new, or its disk have no modes
            os.fchmod(draft.fileno(), stat.S_IMODE(target.stat().st_mode))
        yield draft
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(target)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Makes a lock file, and deletes it afterwards. Other hosts may not see that it is locked."""
    while True:
        with open_private(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, path):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would keep it past the close
                return


@contextlib.contextmanager
def locked_on_all_hosts(path: Path) -> Iterator[None]:
    """The lock is held while the file exists. Its holder touches it every second, so a file that
    stays as it is has been left by a killed process."""
    last_touch, since = None, time.monotonic()
    while True:
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
        with contextlib.suppress(FileNotFoundError):
            look_again(path)
            if (touched := path.stat().st_mtime_ns) != last_touch:
                last_touch, since = touched, time.monotonic()
            elif time.monotonic() - since > _ABANDONED_SECONDS:
                path.unlink()
        time.sleep(POLL_SECONDS)
    released = threading.Event()

    def keep_touching() -> None:
        while not released.wait(1):
            with contextlib.suppress(OSError):
                os.utime(path)

    threading.Thread(target=keep_touching, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)


def _is_at(file: BinaryIO, path: Path) -> bool:
    """Whether the open file still has that name."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
