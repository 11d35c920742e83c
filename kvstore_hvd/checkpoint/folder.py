"""A checkpoint on disk. Replacing the manifest is the one step that makes a new one current.

manifest.json           what was saved, and where each box of each tensor lies
data-<generation>/      one file of raw values for each rank
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

import numpy as np

from kvstore_hvd import files
from kvstore_hvd.checkpoint import generations, manifest
from kvstore_hvd.checkpoint.manifest import region, trained_names
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.row_shards import Region

SHARED = "The folder must be on a file system that all ranks share."
CHUNK = 1 << 20  # elements of a table that pass through memory at a time
_OWN_FACTS = "updates", "multipliers", "has_state"


class TensorPart(NamedTuple):
    """What one rank holds of a tensor: the elements of `boxes`, end to end."""

    shape: Shape
    dtype: str
    boxes: Sequence[Region]
    values: Callable[[], Iterable[np.ndarray]]

    def chunks(self) -> Iterable[np.ndarray]:
        """The values, which are not read if this rank holds none of them."""
        return self.values() if self.boxes else ()


def write(
    group: Group,
    path: Path,
    description: dict[str, Any],
    parts: dict[str, TensorPart],
    keep: int | None,
) -> None:
    with cleared_up_together(group), contextlib.ExitStack() as stack:
        file = begin(group, path, stack)
        with handshake.failing_together(group), file.open("wb") as stream:
            checksum = write_values(stream, parts)
        content = describe(group, file, description, parts, checksum)
        with handshake.failing_together(group):
            if group.rank == 0:
                refuse_other_trainer(path, content)
                generations.publish(path, content, keep)
    group.wait_for_all()  # rank 0 has deleted its lock file by now


@contextlib.contextmanager
def cleared_up_together(group: Group) -> Iterator[None]:
    """After a failure, no rank goes on before rank 0 has cleared up."""
    try:
        yield
    except Exception:
        group.wait_for_all()
        raise


def begin(group: Group, path: Path, stack: contextlib.ExitStack) -> Path:
    """Makes a generation, which lasts as a draft until `stack` ends. Returns this rank's file."""
    with handshake.failing_together(group):
        generation = stack.enter_context(generations.begin(path)) if group.rank == 0 else ""
    data = path / group.broadcast_object(generation, 0)
    with handshake.failing_together(group):
        files.look_again(data)
        if not data.is_dir():
            raise FileNotFoundError(f"Rank {group.rank} cannot see {data}. {SHARED}")
    return data / f"rank{group.rank}.bin"


def write_values(stream: BinaryIO, parts: dict[str, TensorPart]) -> int:
    """Returns their checksum, once they are on the disk."""
    checksum = 0
    for part in parts.values():
        for chunk in part.chunks():
            values = np.ascontiguousarray(chunk, np.dtype(part.dtype).newbyteorder("<")).reshape(-1)
            stream.write(values.data)
            checksum = zlib.crc32(values.data, checksum)
    stream.flush()
    os.fsync(stream.fileno())
    return checksum


def describe(
    group: Group,
    file: Path,
    description: dict[str, Any],
    parts: dict[str, TensorPart],
    checksum: int,
    trailer: int = 0,
) -> dict[str, Any]:
    """The manifest's content for all ranks' files. Each ends in `trailer` more bytes."""
    tensors, offset = {}, 0
    for name, part in parts.items():
        boxes = []
        for box in part.boxes:
            boxes.append({**box._asdict(), "file": file.name, "offset": offset})
            offset += box.size * np.dtype(part.dtype).itemsize
        tensors[name] = {"shape": part.shape, "dtype": part.dtype, "boxes": boxes}
    sizes = {file.name: {"bytes": offset + trailer, "crc32": checksum}}
    return _merge(file.parent.name, group.gather_objects((description, sizes, tensors)))


def refuse_other_trainer(path: Path, content: dict[str, Any]) -> None:
    """A script that saves its Trainers one by one into one folder would keep only the last."""
    previous = manifest.find(path)
    if previous and previous["parameters"].keys() == content["parameters"].keys():
        lost = trained_names(previous) - trained_names(content)
        lost = {name for name in lost if content["parameters"][name].get("in_other_trainer")}
        if lost and trained_names(content):
            raise ValueError(
                f"This save would replace the checkpoint of another Trainer in {path}, and lose "
                f"the optimizer state of '{min(lost)}'. To keep both, pass a list of Trainers. "
                "If the other is no longer needed, delete it, or save into another folder."
            )


def _merge(generation: str, reports: list[Any]) -> dict[str, Any]:
    content: dict[str, Any] = {
        "generation": generation,
        "files": {},
        "tensors": {},
        "parameters": {},
        "ranks": [],
    }
    for description, sizes, tensors in reports:
        for of_each_rank in description.keys() & {"random", "worker_seeds"}:
            content.setdefault(of_each_rank, []).extend(description[of_each_rank])
        record = description.pop("own")
        content = {**description, **record["trainers"], **content}
        content["files"].update(sizes)
        for name, facts in description["parameters"].items():
            content["parameters"][name] = {**facts, **content["parameters"].get(name, {})}
        record["trainers"] = _differences(record["trainers"], content)
        if description["extra"] is not None:  # a rank that gives none gets rank 0's
            record |= _differences({"extra": description["extra"]}, content)
        record["parameters"] = {}
        for name, facts in description["parameters"].items():
            compared = {key: facts[key] for key in facts if key.endswith(_OWN_FACTS)}
            if own := _differences(compared, content["parameters"][name]):
                record["parameters"][name] = own
        content["ranks"].append(record)
        for name, tensor in tensors.items():
            content["tensors"].setdefault(name, {**tensor, "boxes": []})["boxes"] += tensor["boxes"]
    for name, tensor in content["tensors"].items():
        if name.startswith(("own/", "gradient/")):
            continue
        if sum(region(entry).size for entry in tensor["boxes"]) != Box.whole(tensor["shape"]).size:
            raise ValueError(
                f"These ranks hold only a part of '{name}'. Pass kvstore=, a store over all the "
                "ranks that hold the model."
            )
    return content


def _differences(own: dict[str, Any], common: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in own.items() if repr(value) != repr(common[key])}
