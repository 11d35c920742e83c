"""Carries out a change or a look by a path, and knows which paths need care.

A rank looks at most paths by itself. A *watched* one is looked at in a meeting, because

- rank 0 has it open for writing, and may be ahead or behind with that;
- a thread or a child of the script has changed it, which has left a mark (private.py);
- the ranks have named it differently, as by the clock or the pid, and rank 0's name counts;
- or it has been changed, and some ranks are on another host, which may not see that
  (other_hosts.py).
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from kvstore_hvd.split import lockstep
from kvstore_hvd.split.effects import meetings, other_hosts, private, roles
from kvstore_hvd.split.effects.roles import Role

_watched: collections.Counter[str] = collections.Counter()  # a folder stands for all in it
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
    _watched[name] += 1


def unwatch(name: str) -> None:
    _watched[name] -= 1
    if not _watched[name]:
        del _watched[name]


def is_watched(name: str) -> bool:
    if not name:
        return False
    return private.is_marked(name) or any(part in _watched for part in _upwards(name))


def locate(path: Any) -> Any:
    """Where this rank finds the file without asking the others."""
    if meetings.is_first() or not (name := name_of(path)):
        return path
    if copy := private.existing_copy(name):
        return _like(copy, path)
    if _aliases:
        for part in _upwards(name):
            if part in _aliases:
                return _like(_aliases[part] + name[len(part) :], path)
    return path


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


def change_together(what: str, targets: Sequence[Any], action: Callable[[], Any]) -> Any:
    names = list(filter(None, map(name_of, targets)))
    meet(what, names)
    # A file that is still being written may be getting a new name.
    if not meetings.group.one_host or any(name in _watched for name in names[:-1]):
        _watched.update(names[-1:])
    for name in names:
        private.drop_copy(name)
    return meetings.act(action)


def write(what: str, path: Any, writer: Callable[[Any], Any]) -> Any:
    """For a function that writes one whole file by its name."""
    role = roles.current() if name_of(path) else Role.OWN
    if role is Role.TOGETHER:
        return change_together(what, [path], lambda: writer(path))
    return writer(locate(path) if role is Role.OWN else unordered_target(path))


def unordered_target(path: Any) -> Any:
    """Where a change goes that cannot wait for the other ranks."""
    name = name_of(path)
    private.mark(name)
    return path if meetings.is_first() else _like(private.place_for(name), path)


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


def _upwards(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _like(name: str, path: Any) -> Any:
    return os.fsencode(name) if isinstance(path, bytes) else name
