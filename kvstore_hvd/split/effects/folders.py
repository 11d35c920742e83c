"""Calls that change the file system or look at it by name, such as `mkdir`, `stat` and `glob`."""

from __future__ import annotations

import contextlib
import os
import shutil
import tarfile
import tempfile
import zipfile
from typing import Any

from kvstore_hvd.hooks import Method
from kvstore_hvd.split.effects import meetings, paths, private, roles
from kvstore_hvd.split.effects.replacing import replace
from kvstore_hvd.split.effects.roles import Role

_KEYWORDS = "path", "name", "src", "dst", "old", "new"
# The first kind is made to a private copy as well. The second says nothing of a file's content.
_MOVES = "mkdir", "makedirs", "remove", "unlink", "rmdir", "rename", "replace"
_SETTINGS = "chmod", "chown", "link", "mkfifo", "removedirs", "setxattr", "symlink", "truncate"


def install() -> None:
    replace(os, *_MOVES)(_move)
    replace(shutil, "rmtree")(_move)
    replace(os, *_SETTINGS, "utime")(_set)
    replace(os, "renames")(as_a_whole)
    replace(tempfile, "mkdtemp")(as_a_whole)
    copies = "copy", "copy2", "copyfile", "copymode", "copystat", "copytree", "move"
    replace(shutil, *copies, "make_archive", "unpack_archive")(as_a_whole)
    for archive in (tarfile.TarFile, zipfile.ZipFile):
        replace(archive, "extractall")(as_a_whole)
    replace(os, "stat", "lstat", "access", "readlink")(_describe)
    replace(os, "listdir", "scandir")(_list)

    @replace(os, "chdir")
    def enter(original: Method, path: Any) -> None:
        """The folder may have rank 0's name."""
        paths.read("os.chdir()", path, original)


def as_a_whole(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 makes the many changes of this call in one meeting."""
    if not roles.is_together():
        return original(*args, **kwargs)
    what = f"{original.__name__}()"
    result = paths.change_together(what, _paths_in(args, kwargs), lambda: original(*args, **kwargs))
    if not meetings.group.one_host and isinstance(result, str):
        paths.watch(paths.name_of(result))
    return result


def _move(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Only rank 0 changes the file system."""
    if roles.current() is not Role.UNORDERED:
        return _set(original, *args, **kwargs)
    is_relative = any(kwargs[key] is not None for key in kwargs if key.endswith("dir_fd"))
    given = [] if is_relative else filter(paths.name_of, _paths_in(args, kwargs))
    targets = [paths.unordered_target(path) for path in given]
    if meetings.is_first():
        return original(*args, **kwargs)
    if targets and os.devnull not in map(os.fsdecode, targets):
        # This rank has copies only of what it has written in this way.
        with roles.forced(Role.OWN), contextlib.suppress(OSError):
            original(*targets)
    return None


def _set(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Only rank 0 changes the file system."""
    role = roles.current()
    if role is Role.TOGETHER:
        return as_a_whole(original, *args, **kwargs)
    if role is Role.OWN:
        return original(*map(_located, args), **kwargs)
    return original(*args, **kwargs) if meetings.is_first() else None


def _describe(original: Method, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks get one answer about a file that may be changing, or that a host may not see."""
    if kwargs.get("dir_fd") is not None:
        return original(path, *args, **kwargs)
    name = paths.name_of(path)
    may_differ = paths.is_watched(name) or (name and not meetings.group.one_host)
    if may_differ and roles.is_together():
        paths.meet(f"os.{original.__name__}()", [name])
        return meetings.act(lambda: original(path, *args, **kwargs))
    return original(paths.locate(path), *args, **kwargs)


def _list(original: Method, /, path: Any = None) -> Any:
    """A thread of rank 0's may have been writing to the folder."""
    folder = "." if path is None else path
    role = roles.current() if paths.name_of(folder) else Role.OWN
    if role is Role.TOGETHER:
        return paths.read_together("a listing of a folder", folder, original)
    listing = original(paths.locate(path))
    if role is Role.UNORDERED:
        paths.share_marks(folder)
    return listing


def _located(value: Any) -> Any:
    with private.ignored():
        return paths.locate(value)


def _paths_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    values = *args[:2], *(kwargs[key] for key in _KEYWORDS if key in kwargs)
    return [value for value in values if isinstance(value, (str, bytes, os.PathLike))]
