"""Open files. Rank 0 writes to the file, and the other ranks to nameless scratch files.

Those take a seek, a memory map or a lock as the real one does. A write is no meeting, so a log may
differ among the ranks, as by its times. Opening and closing are meetings, and so is each read of a
file that may be changing, whose bytes come from rank 0.
"""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import functools
import io
import os
import posix
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from kvstore_hvd.hooks import Method
from kvstore_hvd.split.effects import meetings, paths, private, roles
from kvstore_hvd.split.effects.replacing import replace
from kvstore_hvd.split.effects.roles import Role

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_STDIN = 0, "/dev/stdin"
_READ_BYTES, _MOST_BYTES = 1 << 20, 1 << 26


class _Shared(NamedTuple):
    """A descriptor that all ranks have opened together."""

    inode: int  # the number may have been closed behind our back, and given to another file
    when_closed: Callable[[], None] | None
    may_be_mapped: bool


_shared: dict[int, _Shared] = {}


def install() -> None:
    @replace(os, "open")
    def open_descriptor(_: Method, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        """Only rank 0 opens a file for writing."""
        return _open(path, flags, *args, **kwargs)

    @replace(os, "close")
    def close(original: Method, fd: int) -> None:
        """No rank goes on before rank 0 has written the file."""
        with _closing(fd):
            original(fd)

    @replace(os, "fstat")
    def fstat(original: Method, fd: int) -> Any:
        """A scratch file does not describe the real one."""
        if _is_shared(fd) and roles.is_together():
            return meetings.call("os.fstat()", lambda: original(fd))
        return original(fd)

    replace(builtins, "open")(_open_file)


def _open_file(
    original: Method,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """Only rank 0 opens a file for writing."""
    settings = mode, buffering, encoding, errors, newline, closefd
    opener = opener or functools.partial(_open, mode=0o666)
    if isinstance(file, int):
        may_be_shared = _is_shared(file) or file in _STDIN
    else:
        is_written = not set(str(mode)) <= set("rbtU")
        may_be_shared = is_written or file in _STDIN or paths.is_changing(paths.name_of(file))
    if not may_be_shared or not roles.is_together():
        return original(file, *settings, opener)

    original(os.devnull, mode.replace("x", "w"), *settings[1:-1]).close()  # checks the arguments
    file = file if isinstance(file, int) else os.fspath(file)
    raw = _SharedFile(file, mode.replace("t", "").replace("U", ""), closefd, opener)
    if buffering == 0:
        return raw
    size = buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE
    buffer: Any
    if "+" in mode:
        buffer = io.BufferedRandom(raw, size)
    elif "r" in mode:
        buffer = io.BufferedReader(raw, _READ_BYTES)
    else:
        buffer = io.BufferedWriter(raw, size)
    if "b" in mode:
        return buffer
    text = io.TextIOWrapper(buffer, encoding, errors, newline, buffering == 1 or raw.isatty())
    vars(text)["mode"] = mode
    return text


def _open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    def real(target: Any) -> int:
        return posix.open(target, flags, mode, dir_fd=dir_fd)

    name = paths.name_of(path)
    if not flags & _WRITING:
        if dir_fd is None and paths.is_watched(name) and roles.is_together():
            fd = paths.read_together("open()", path, real)
            return _share(fd) if paths.is_changing(name) else fd
        return real(path if dir_fd is not None else paths.locate(path))
    role = roles.current() if name else Role.OWN
    if role is Role.TOGETHER:
        return _open_together(path, flags, real)
    if role is Role.OWN:
        return real(paths.locate(path))
    if meetings.is_first():
        return real(paths.unordered_target(path))
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return _scratch()
    source, target = paths.locate(path), paths.unordered_target(path)
    if not flags & os.O_TRUNC and target != os.devnull:
        with roles.forced(Role.OWN), contextlib.suppress(OSError):
            shutil.copyfile(source, target)
            # Rank 0 may have appended already.
            if (size := private.noted_size(private.original_of(paths.name_of(target)))) is not None:
                os.truncate(target, max(size, 0))
    return posix.open(target, (flags | os.O_CREAT) & ~os.O_EXCL, mode)


def _open_together(path: Any, flags: int, real: Method) -> int:
    opened = []

    def open_and_measure() -> int:
        opened.append(real(path))
        return posix.fstat(opened[0]).st_size

    size = paths.change_together("open()", [path], open_and_measure, opens=True)
    fd = opened[0] if opened else _scratch()
    if not opened:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_SETFL, flags & os.O_APPEND)
    if size and flags & os.O_RDWR and not flags & os.O_APPEND:
        paths.read_together("open()", path, functools.partial(_fill, fd))
    if flags & os.O_TMPFILE == os.O_TMPFILE:  # the path is only its folder
        return _share(fd)
    return _share(fd, paths.begin_writing(paths.name_of(path)), bool(flags & os.O_RDWR))


def _fill(fd: int, path: Any) -> None:
    """NumPy reads a file by its descriptor, or maps it."""
    if not meetings.is_first():
        shutil.copyfile(path, f"/proc/self/fd/{fd}")


def _scratch() -> int:
    with roles.forced(Role.OWN):
        fd, name = tempfile.mkstemp()
    posix.unlink(name)
    return fd


def _share(
    fd: int, when_closed: Callable[[], None] | None = None, may_be_mapped: bool = False
) -> int:
    _shared[fd] = _Shared(posix.fstat(fd).st_ino, when_closed, may_be_mapped)
    return fd


def _is_shared(fd: int) -> bool:
    return fd in _shared and _shared[fd].inode == posix.fstat(fd).st_ino


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[None]:
    """An error may be one rank's alone, so a file that it closes stays watched instead."""
    shared = _shared.pop(fd) if _is_shared(fd) else None
    yield
    if shared and sys.exc_info()[0] is None and roles.is_together():
        # A memory map outlives the descriptor, and goes on changing the file.
        is_mapped = shared.may_be_mapped and _is_mapped(shared.inode)
        differ = meetings.meet("the closing of a file", is_mapped)
        if shared.when_closed and not (is_mapped or differ):
            shared.when_closed()


def _is_mapped(inode: int) -> bool:
    with io.FileIO("/proc/self/maps") as maps:
        return f" {inode} ".encode() in maps.readall()


class _SharedFile(io.FileIO):
    """The raw file beneath a buffer."""

    def close(self) -> None:
        with _closing(-1 if self.closed or not self.closefd else self.fileno()):
            super().close()

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return self.readall()
        read = functools.partial(super().read, min(size, _MOST_BYTES))
        is_shared = _is_shared(self.fileno()) or self.name in _STDIN
        if not is_shared or not roles.is_together():
            return read()
        data, position = meetings.call(
            "a read of a file", lambda: (read(), self.tell() if self.seekable() else None)
        )
        if position is not None and self.seekable():
            self.seek(position)
        return data

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_MOST_BYTES), b""))

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
