"""Lets a rank read what rank 0 has written, even if their hosts share no folder.

A rank that does not see rank 0's file gets a private copy of it. A folder is not copied, since it
may hold a whole data set, so a look into one that differs ends the job.
"""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from pathlib import Path

from kvstore_hvd import files
from kvstore_hvd.plans.stalls import name_ranks
from kvstore_hvd.split.effects import meetings, private

REMEDY = (
    "Under --split only rank 0 writes files, downloads and unpacks. Keep the data, and folders "
    "that the script lists, on a file system that all hosts share."
)
_PIECE_BYTES = 1 << 24


def reach(name: str) -> str:
    """Where this rank finds what rank 0 has under that name. For ranks that have just met."""
    group = meetings.group
    expected = meetings.act(lambda: _signature(name))
    is_seen = meetings.is_first() or _signature(name) == expected
    if isinstance(expected, list):
        _check_folder(name, is_seen)
        return name
    place = name if is_seen else private.place_for(name)
    if expected is None:
        private.drop_copy(name)
        return place
    needs_copy = not is_seen and _signature(place) != expected
    if any(group.gather_counts(needs_copy)):
        _pass_on(name if meetings.is_first() else os.devnull, place if needs_copy else os.devnull)
    return place


def _pass_on(source: str, target: str) -> None:
    with open(source, "rb") as reader, open(target, "wb") as writer:
        while piece := meetings.group.broadcast_object(reader.read(_PIECE_BYTES), 0):
            writer.write(piece)


def _check_folder(name: str, is_seen: bool) -> None:
    group = meetings.group
    if blind := [rank for rank, seen in enumerate(group.gather_counts(is_seen)) if not seen]:
        raise RuntimeError(
            f"The script looks into {name}, which is not the same for {name_ranks(blind)} on "
            f"{group.hosts[blind[0]]} as for rank 0 on {group.hosts[0]}. {REMEDY}"
        )


def _signature(name: str) -> object:
    """A folder's names, or a file's size and checksum. None if it is neither."""
    files.look_again(Path(name))
    with contextlib.suppress(OSError):
        mode = os.stat(name).st_mode
        if stat.S_ISDIR(mode):
            return sorted(set(os.listdir(name)) - {"__pycache__"})
        if stat.S_ISREG(mode):
            with open(name, "rb") as file:  # NFS asks the server when a file is opened
                checksum = 0
                while piece := file.read(_PIECE_BYTES):
                    checksum = zlib.crc32(piece, checksum)
                return file.tell(), checksum
    return None
