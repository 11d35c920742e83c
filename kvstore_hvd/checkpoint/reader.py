"""Opens a checkpoint on disk, checks it, and reads any region of its tensors."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvstore_hvd import files, messages
from kvstore_hvd.checkpoint import generations, manifest
from kvstore_hvd.checkpoint.folder import CHUNK, SHARED
from kvstore_hvd.checkpoint.manifest import region
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.row_shards import Region, RowShard, copy_shared


@contextlib.contextmanager
def opened(group: Group, path: Path) -> Iterator[Reader]:
    """The newest sound checkpoint in the folder. It is the same on all ranks, even while another
    job saves there."""
    with contextlib.ExitStack() as stack:
        try:
            saved = _open(group, path, stack)
        except manifest.NewerFormatError:
            raise
        except (ValueError, OSError) as damage:
            saved = _open_earlier(group, path, stack, damage)
        yield saved


def _open(group: Group, path: Path, stack: contextlib.ExitStack) -> Reader:
    with handshake.failing_together(group):
        held = stack.enter_context(generations.hold_current(path)) if group.rank == 0 else {}
    content = group.broadcast_object(held, 0)
    with handshake.failing_together(group):
        files.look_again(data := manifest.data_folder(path, content))
        saved = Reader(path, content if data.is_dir() else manifest.read(path), group)
    handshake.meet(group, "checkpoint.load()", **{"the checkpoint": saved.generation})
    return saved


def _open_earlier(
    group: Group, path: Path, stack: contextlib.ExitStack, damage: Exception
) -> Reader:
    with handshake.failing_together(group):
        kept = manifest.kept(path) if group.rank == 0 else []
    for name in group.broadcast_object([content["generation"] for content in kept], 0):
        try:
            saved = _open(group, path / name, stack)
        except (ValueError, OSError):
            generations.note_damaged(name)
            continue
        messages.warn(f"{damage} The newest sound checkpoint is loaded instead: {path / name}")
        return saved
    raise damage


class Reader:
    """An opened checkpoint. Between them, the ranks of `group` check every byte of it."""

    def __init__(self, path: Path, content: dict[str, Any], group: Group) -> None:
        self.path, self.content = path, content
        self._folder = manifest.data_folder(path, content)
        self.generation, self.tensors = self.content["generation"], self.content["tensors"]
        for index, (name, facts) in enumerate(self.content["files"].items()):
            files.look_again(file := self._folder / name)
            if not file.is_file():
                raise FileNotFoundError(f"The checkpoint's file {file} is missing. {SHARED}")
            with file.open("rb") as stream:  # NFS gives the true size only of an open file
                size = os.fstat(stream.fileno()).st_size
            if size != facts["bytes"]:
                raise ValueError(f"{file} is damaged: it has {size} of {facts['bytes']} bytes.")
            if index % group.size == group.rank and _file_checksum(file) != facts["crc32"]:
                raise ValueError(f"{file} is damaged: its checksum does not match the manifest's.")

    def shape(self, name: str) -> Shape:
        return tuple(self.tensors[name]["shape"])

    def read(
        self, name: str, wanted: Region | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        wanted = wanted or Box.whole(self.shape(name))
        dtype = np.dtype(self.tensors[name]["dtype"])
        result = np.empty(wanted.shape, dtype) if out is None else out
        if out is None and not self._holds(name, wanted):
            raise ValueError(
                f"The ranks that saved {self.path} each had their own part of {name}. Load it "
                "with the same sharding."
            )
        for entry in self.tensors[name]["boxes"]:
            box, file = region(entry), self._folder / entry["file"]
            place = file, dtype.newbyteorder("<"), entry["offset"], box
            if isinstance(box, Box) and isinstance(wanted, Box):
                if shared := box.meet(wanted):
                    result[shared.within(wanted)] = _map(*place)[shared.within(box)]
            elif not _are_apart(box, wanted):
                step = CHUNK * box.shape[0] // box.size + 1
                # Mapped anew each time, or all that was read would count as this rank's memory.
                for start in range(0, box.shape[0], step):
                    copy_shared(box, _map(*place)[start : start + step], wanted, result, start)
        return result

    def _holds(self, name: str, wanted: Region) -> bool:
        boxes = [region(entry) for entry in self.tensors[name]["boxes"]]
        if sum(box.size for box in boxes) == Box.whole(self.shape(name)).size or wanted in boxes:
            return True
        shared = [b.meet(wanted) for b in boxes if isinstance(b, Box) and isinstance(wanted, Box)]
        return sum(box.size for box in shared if box) == wanted.size


def _map(file: Path, dtype: np.dtype, offset: int, box: Region) -> np.ndarray:
    return np.memmap(file, dtype, "r", offset, box.size).reshape(box.shape)


def _are_apart(one: Region, other: Region) -> bool:
    alike = isinstance(one, RowShard) and isinstance(other, RowShard) and one.parts == other.parts
    return alike and one != other


def _file_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(4 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
