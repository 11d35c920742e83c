"""The file that describes a checkpoint, and how to tell it from a user's file of the same name."""

from __future__ import annotations

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from kvstore_hvd import files
from kvstore_hvd.plans.boxes import Box
from kvstore_hvd.plans.row_shards import Region, RowShard

NAME = "manifest.json"
FORMAT = "kvstore_hvd checkpoint"
VERSION = 5
GENERATION = re.compile(r"data-[0-9a-f]{32}")
DATA_FILE = re.compile(r"rank\d+\.(bin|part)|manifest\.json")


class NewerFormatError(ValueError):
    """A checkpoint that is sound, so that no older one may be taken in its place."""


def encode(content: dict[str, Any]) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, "crc32": _checksum(content)}
    return json.dumps({**manifest, "content": content}).encode()


def read(path: Path) -> dict[str, Any]:
    """The content of the manifest in the folder `path`."""
    files.look_again(file := path / NAME)
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint in {path}: it has no {NAME}.")
    try:
        manifest = json.loads(file.read_bytes())
        known = manifest["format"] == FORMAT and manifest["version"] >= 1
    except (ValueError, KeyError, TypeError):
        known = False
    if known and manifest["version"] > VERSION:
        raise NewerFormatError(
            f"{file} has format version {manifest['version']}, and this release reads up to "
            f"{VERSION}. Upgrade kvstore_hvd."
        )
    if not known or manifest.get("crc32") != _checksum(manifest.get("content")):
        raise ValueError(f"{file} is damaged, or is not a checkpoint's manifest.")
    return manifest["content"]


def find(path: Path) -> dict[str, Any] | None:
    """Like `read`, but None where there is no sound manifest."""
    try:
        return read(path)
    except (FileNotFoundError, ValueError):
        return None


def kept(path: Path) -> list[dict[str, Any]]:
    """The content of each published generation that has its own manifest, the newest first."""
    folders = [
        entry
        for entry in path.glob("data-*")
        if GENERATION.fullmatch(entry.name) and not draft_of(path, entry.name).exists()
    ]
    found = filter(None, map(find, folders))
    return sorted(found, key=lambda content: content.get("number", 0), reverse=True)


def draft_of(path: Path, generation: str) -> Path:
    return path / f".{generation}.part"


def is_ours(path: Path) -> bool:
    """Also true of a damaged one: a script must not take it for no checkpoint and start over."""
    files.look_again(path / NAME)
    if not (path / NAME).is_file():
        return not os.path.lexists(path / NAME) and bool(kept(path))
    data = (path / NAME).read_bytes()
    try:
        found = json.loads(data)
    except ValueError:
        return data.startswith(f'{{"format": "{FORMAT}"'.encode()) or any(
            is_generation(entry) and not draft_of(path, entry.name).exists()
            for entry in path.iterdir()
        )
    return isinstance(found, dict) and (
        found.get("format") == FORMAT or found.keys() >= {"version", "crc32", "content"}
    )


def refuse_foreign(path: Path) -> None:
    if not is_ours(path) and os.path.lexists(path / NAME):
        raise FileExistsError(
            f"{path / NAME} is not a checkpoint's manifest, and a save would replace it. "
            "Give the checkpoint a folder of its own."
        )


def is_generation(folder: Path) -> bool:
    """Whether a save has written this folder, and all that is in it."""
    names = os.listdir(folder) if GENERATION.fullmatch(folder.name) and folder.is_dir() else []
    return bool(names) and all(map(DATA_FILE.fullmatch, names))


def data_folder(path: Path, content: dict[str, Any]) -> Path:
    """A generation that is kept has its own copy of the manifest, and opens by its own path."""
    return path if path.resolve().name == content["generation"] else path / content["generation"]


def region(entry: dict[str, Any]) -> Region:
    if "parts" in entry:
        return RowShard(tuple(entry["whole"]), entry["part"], entry["parts"])
    return Box(tuple(entry["start"]), tuple(entry["shape"]))


def trained_names(content: dict[str, Any], prefix: str = "") -> set[str]:
    """The parameters that a saved Trainer is known to have held."""
    flag, state = f"{prefix}in_trainer", f"{prefix}state"
    return {
        name for name, facts in content["parameters"].items() if facts.get(flag, state in facts)
    }


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
