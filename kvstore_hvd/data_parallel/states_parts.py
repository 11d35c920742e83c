"""A states file for a model that is spread over ranks, as slices or as stages.

Each rank has the states of its own part only, and ranks may save one by one, to one path or to
several. So the file says whose states it holds, and the parts that are saved to one path at one
step join each other there. MXNet reads the first pickle, and ignores the rest:

    each part's pickle, end to end | index, in JSON | its length, in 8 bytes | mark

A job may be killed between two parts. So the parts of a new save stand behind those of the last
one, and take their place only once they are all there.
"""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from kvstore_hvd import files

_MARK = b"kvstore_hvd parts 1"
_NEW = "unfinished: "


class Part(NamedTuple):
    """The states of one slice or stage, and when they were saved."""

    step: int
    updates: int
    data: bytes


Parts = dict[str, Part]  # by their places
# The path and the place of each part that this process has added to an unfinished save.
awaiting_others: set[tuple[str, str]] = set()


def save(path: str, place: str, part: Part) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        files.write_atomically(path, _pack({place: part}, {}))
        return
    target = Path(os.path.realpath(path))
    with files.locked_on_all_hosts(target.with_name(f".{target.name}.lock")):
        files.look_again(target)
        last, new = unpack(target.read_bytes()) if target.exists() else ({}, {})
        if not new and _belongs(last, place, part):  # it joins that save, or repeats its own part
            last, new = {}, last
        new = {**new, place: part} if _belongs(new, place, part) else {place: part}
        # A stage without weights saves nothing, so some files are never whole.
        is_missed = _is_whole(last) or (place in last and not last.keys() <= new.keys())
        if is_missed and not _is_whole(new):
            awaiting_others.add((str(target), place))
            files.write_atomically(path, _pack(last, new))
        else:
            files.write_atomically(path, _pack(new, {}))


def unpack(data: bytes) -> tuple[Parts, Parts]:
    """The last save, and an unfinished one after it. Both are empty if the file names no places."""
    last: Parts = {}
    new: Parts = {}
    if data.endswith(_MARK):
        end, start = len(data) - len(_MARK) - 8, 0
        length = int.from_bytes(data[end : end + 8], "little")
        for place, step, updates, size in json.loads(data[end - length : end]):
            parts = new if place.startswith(_NEW) else last
            parts[place.removeprefix(_NEW)] = Part(step, updates, data[start : start + size])
            start += size
    return last, new


def _belongs(parts: Parts, place: str, part: Part) -> bool:
    """Parts of different saves must never be loaded together."""
    same_layout = all(_sizes(other) == _sizes(place) for other in parts)
    same_step = all(other.step == part.step for other in parts.values())
    return same_layout and same_step and parts.get(place, part).updates == part.updates


def _is_whole(parts: Parts) -> bool:
    return bool(parts) and len(parts) == math.prod(_sizes(next(iter(parts))))


def _sizes(place: str) -> list[int]:
    """[2, 3] for "stage 0 of 2, slice 1 of 3"."""
    return [int(size) for size in re.findall(r"\d of (\d+)", place)]


def _pack(last: Parts, new: Parts) -> bytes:
    parts = {**last, **{_NEW + place: part for place, part in new.items()}}
    entries = [(place, part.step, part.updates, len(part.data)) for place, part in parts.items()]
    index = json.dumps(entries).encode()
    pickles = (part.data for part in parts.values())
    return b"".join([*pickles, index, len(index).to_bytes(8, "little"), _MARK])
