"""Carries out a change or a look by a path, and knows which paths need care.

A rank looks at most paths by itself. A *watched* one is looked at in a meeting, because

- rank 0 has it open for writing, and may be ahead or behind with that;
- a thread or a child of the script has changed it, which has left a mark (private.py);
- the ranks have named it differently, as by the clock or the pid, and rank 0's name counts;
- or it has been changed, and some ranks are on another host, which may not see that
  (other_hosts.py).

In the first two cases the file is *changing*, so each read of it needs a meeting as well.
"""

from __future__ import annotations

import collections
import contextlib
import os
import posix
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from kvstore_hvd.split import lockstep
from kvstore_hvd.split.effects import meetings, other_hosts, private, roles
from kvstore_hvd.split.effects.roles import Role

# In both, a folder stands for all that is in it.
_writers: collections.Counter[str] = collections.Counter()  # by rank 0's name
_watched: set[str] = set()  # for the last two reasons
_aliases: dict[str, str] = {}  # rank 0's name for each of ours that differs


def name_of(path: Any) -> str:
    """The absolute path. It is empty for all that is not the script's file, such as a device."""
    try:
        name = os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):
        return ""
    is_device = f"{name}/".startswith(("/dev/", "/proc/", "/sys/"))
    return "" if is_device and not name.startswith("/dev/shm/") else name


def watch(name: str) -> None:
    _watched.add(name)


def begin_writing(name: str) -> Callable[[], None]:
    """Returns what to call once the file is closed."""
    name = _first_name(name)
    _writers[name] += 1

    def end() -> None:
        _writers[name] -= 1
        if not _writers[name]:
            del _writers[name]

    return end


def is_changing(name: str) -> bool:
    if not name:
        return False
    name = _first_name(name)
    return private.is_marked(name) or any(part in _writers for part in _upwards(name))


def is_watched(name: str) -> bool:
    return is_changing(name) or any(part in _watched for part in _upwards(name))


def locate(path: Any) -> Any:
    """Where this rank finds the file without asking the others."""
    if meetings.is_first() or not (name := name_of(path)):
        return path
    first_name = _first_name(name)
    found = private.existing_copy(first_name) or _before_first_rank(first_name)
    return path if found == name else _like(found, path)


def share_marks(folder: Any) -> None:
    """For a thread that has listed the folder. It may skip what rank 0's has written already."""
    if not meetings.is_first():
        for name in private.noted_in(_first_name(name_of(folder))):
            private.mark(name)


def meet(what: str, names: Sequence[str]) -> Sequence[str]:
    """Returns rank 0's names."""
    everyones = meetings.meet(what, names)
    if everyones is None:
        for name in names:
            _aliases.pop(name, None)
        return names
    for rank, theirs in enumerate(everyones):
        for their_name, first_name in zip(theirs, everyones[0]):
            for their_part, first_part in zip(_upwards(their_name), _upwards(first_name)):
                if their_part != first_part:
                    _watched.update([their_part, first_part])
                    if rank == meetings.group.rank:
                        _aliases[their_part] = first_part
    return everyones[0]


def change_together(
    what: str, targets: Sequence[Any], action: Callable[[], Any], opens: bool = False
) -> Any:
    """An action that `opens` a file changes it only later."""
    names = list(filter(None, map(name_of, targets)))
    first_names = meet(what, names)
    if not meetings.group.one_host:
        _watched.update(names[-1:])
    # A file that is still being written, or its folder, may be getting a new name.
    if len(names) == 2 and any(first_names[0] in _upwards(name) for name in _writers):
        begin_writing(names[1])
    for name in first_names:
        if opens or not private.is_marked(name):
            private.drop_copy(name)
    return Changes(first_names).after(action)


class Changes:
    """Drops the private copies of those files in some folders that rank 0 changes from now on."""

    def __init__(self, folders: Sequence[str] = ("",)) -> None:
        noted = (
            name for one in folders if meetings.is_first() for name in private.noted_under(one)
        )
        self._before = {name: _version(name) for name in noted}

    def after(self, action: Callable[[], Any]) -> Any:
        """Like `meetings.act`."""

        def act_and_compare() -> tuple[Any, list[str]]:
            result = action()
            changed = [name for name, old in self._before.items() if _version(name) != old]
            private.drop_outdated(changed)  # before another rank can read their notes
            return result, changed

        result, changed = meetings.act(act_and_compare)
        private.drop_outdated(changed)
        for name in changed:
            self._before.pop(name, None)
        return result


def write(what: str, path: Any, writer: Callable[[Any], Any]) -> Any:
    """For a function that writes one whole file by its name."""
    role = roles.current() if name_of(path) else Role.OWN
    if role is Role.TOGETHER:
        return change_together(what, [path], lambda: writer(path))
    return writer(locate(path) if role is Role.OWN else unordered_target(path))


def unordered_target(path: Any) -> Any:
    """Where a change goes that cannot wait for the other ranks."""
    name = _first_name(name_of(path))
    private.mark(name)
    if meetings.is_first():
        private.note_size(name)
        return path
    return _like(private.place_for(name), path)


def read(what: str, path: Any, reader: Callable[[Any], Any]) -> Any:
    if is_watched(name_of(path)) and roles.is_together():
        return read_together(what, path, reader)
    return reader(locate(path))


def read_together(what: str, path: Any, reader: Callable[[Any], Any]) -> Any:
    """Each rank reads, when rank 0 has done all that comes before and nothing that comes after."""
    name = name_of(path)
    (first_name,) = meet(what, [name])
    with lockstep.alone(), private.ignored():
        try:
            found = first_name if meetings.group.one_host else other_hosts.reach(first_name)
            return reader(path if found == name else _like(found, path))
        finally:
            meetings.group.wait_for_all()


def _before_first_rank(name: str) -> str:
    """A thread must not find a file that its twin on rank 0 has made: it would skip its own write,
    or read half of that one. It gets the name of the copy that it has yet to make."""
    if lockstep.in_step() or private.is_marked(name) or roles.current() is not Role.UNORDERED:
        return name
    # In this order, since rank 0 makes the note before the file.
    exists, size = posix.access(name, os.F_OK), private.noted_size(name)
    if not exists or (size == private.ABSENT and not posix.access(f"{name}/", os.F_OK)):
        return private.copy_of(name)
    if size is not None:
        private.mark(name)
    return name


def _version(name: str) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        found = posix.stat(name)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _first_name(name: str) -> str:
    """What rank 0 calls the file."""
    for part in _upwards(name):
        if part in _aliases:
            return _aliases[part] + name[len(part) :]
    return name


def _upwards(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _like(name: str, path: Any) -> Any:
    return os.fsencode(name) if isinstance(path, bytes) else name
