"""A checkpoint on disk. Replacing the manifest is the one step that makes a new one current.

manifest.json           what was saved, and where each box of each tensor lies
data-<generation>/      one file of raw values for each rank
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

from kvstore_hvd.comm import meeting
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.sync.states import write_atomically

MANIFEST = "manifest.json"
FORMAT = "kvstore_hvd checkpoint"
VERSION = 1
_GENERATION = re.compile(r"data-[0-9a-f]{32}")
_SHARED = "The folder must be on a file system that all ranks share."


class Part(NamedTuple):
    """What one rank holds of a tensor: the elements of `boxes`, end to end."""

    shape: Shape
    dtype: str
    boxes: list[Box]
    values: Callable[[], np.ndarray]


def write(group: Group, path: Path, description: dict[str, Any], parts: dict[str, Part]) -> None:
    generation = group.broadcast_object(f"data-{uuid.uuid4().hex}", 0)
    offers = group.gather_objects({name: part.boxes for name, part in parts.items()})
    # Of the ranks that hold the same boxes, the first writes them.
    own = {
        name: part
        for name, part in parts.items()
        if not any(offer.get(name) == part.boxes for offer in offers[: group.rank])
    }
    with meeting.failing_together(group):
        if group.rank == 0:
            (path / generation).mkdir(parents=True)
    with meeting.failing_together(group):
        if not (path / generation).is_dir():
            raise FileNotFoundError(f"Rank {group.rank} cannot see {path / generation}. {_SHARED}")
        written = _write_file(path / generation / f"rank{group.rank}.bin", own)
    reports = group.gather_objects((description, *written))
    with meeting.failing_together(group):
        if group.rank == 0:
            _publish(path, generation, reports)


def _write_file(file: Path, parts: dict[str, Part]) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors, checksum = {}, 0
    with file.open("wb") as stream:
        for name, part in parts.items():
            boxes, offset = [], stream.tell()
            dtype = np.dtype(part.dtype).newbyteorder("<")
            for box in part.boxes:
                boxes.append({**box._asdict(), "file": file.name, "offset": offset})
                offset += box.size * dtype.itemsize
            tensors[name] = {"shape": part.shape, "dtype": part.dtype, "boxes": boxes}
            if boxes:
                values = np.ascontiguousarray(part.values(), dtype).reshape(-1)
                stream.write(values.data)
                checksum = zlib.crc32(values.data, checksum)
        stream.flush()
        os.fsync(stream.fileno())
        return {file.name: {"bytes": stream.tell(), "crc32": checksum}}, tensors


def _publish(path: Path, generation: str, reports: list[Any]) -> None:
    content: dict[str, Any] = {
        "generation": generation,
        "files": {},
        "tensors": {},
        "parameters": {},
    }
    for description, files, tensors in reports:
        content = {**description, **content}
        content["files"].update(files)
        for name, facts in description["parameters"].items():
            content["parameters"][name] = {**facts, **content["parameters"].get(name, {})}
        for name, tensor in tensors.items():
            content["tensors"].setdefault(name, {**tensor, "boxes": []})["boxes"] += tensor["boxes"]
    for name, tensor in content["tensors"].items():
        if sum(_box(entry).size for entry in tensor["boxes"]) != Box.whole(tensor["shape"]).size:
            shutil.rmtree(path / generation)
            raise ValueError(
                f"These ranks hold only a part of '{name}'. Pass kvstore=, a store over all the "
                "ranks that hold the model."
            )
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "crc32": _checksum(content),
        "content": content,
    }
    _flush_folder(path / generation)
    write_atomically(path / MANIFEST, json.dumps(manifest).encode())
    _flush_folder(path)
    for entry in path.iterdir():
        if _GENERATION.fullmatch(entry.name) and entry.name != generation:
            shutil.rmtree(entry, ignore_errors=True)


class Saved:
    """An opened checkpoint. Between them, the ranks of `group` check every byte of it."""

    def __init__(self, path: Path, group: Group) -> None:
        self.path = path
        self.content = _read_manifest(path / MANIFEST)
        self.generation, self.tensors = self.content["generation"], self.content["tensors"]
        for index, (name, facts) in enumerate(self.content["files"].items()):
            file = path / self.generation / name
            if not file.is_file():
                raise FileNotFoundError(f"The checkpoint's file {file} is missing. {_SHARED}")
            if (size := file.stat().st_size) != facts["bytes"]:
                raise ValueError(f"{file} is damaged: it has {size} of {facts['bytes']} bytes.")
            if index % group.size == group.rank and _file_checksum(file) != facts["crc32"]:
                raise ValueError(f"{file} is damaged: its checksum does not match the manifest's.")

    def shape(self, name: str) -> Shape:
        return tuple(self.tensors[name]["shape"])

    def read(self, name: str, wanted: Box | None = None) -> np.ndarray:
        wanted = wanted or Box.whole(self.shape(name))
        result = np.empty(wanted.shape, self.tensors[name]["dtype"])
        for box, values in self._stored(name, wanted):
            shared = box.meet(wanted) or box
            result[shared.within(wanted)] = values[shared.within(box)]
        return result

    def _stored(self, name: str, wanted: Box) -> Iterator[tuple[Box, np.ndarray]]:
        dtype = np.dtype(self.tensors[name]["dtype"]).newbyteorder("<")
        for entry in self.tensors[name]["boxes"]:
            box, file = _box(entry), self.path / self.generation / entry["file"]
            if box.meet(wanted):
                yield box, np.memmap(file, dtype, "r", entry["offset"], box.size).reshape(box.shape)


def _read_manifest(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint in {file.parent}: it has no {MANIFEST}.")
    try:
        manifest = json.loads(file.read_bytes())
        known = manifest["format"] == FORMAT and manifest["version"] >= 1
    except (ValueError, KeyError, TypeError):
        known = False
    if known and manifest["version"] > VERSION:
        raise ValueError(
            f"{file} has format version {manifest['version']}, and this release reads up to "
            f"{VERSION}. Upgrade kvstore_hvd."
        )
    if not known or manifest.get("crc32") != _checksum(manifest.get("content")):
        raise ValueError(f"{file} is damaged, or is not a checkpoint's manifest.")
    return manifest["content"]


def _box(entry: dict[str, Any]) -> Box:
    return Box(tuple(entry["start"]), tuple(entry["shape"]))


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _file_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(4 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
