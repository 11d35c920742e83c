"""The life of the `data-` folders in a checkpoint, which several jobs may use at once.

Before a save makes its folder, it locks `.data-<hex>.lock`, and makes a draft of its manifest,
`.data-<hex>.part`. Renaming the draft makes that generation current, once and never again. So a
generation is garbage if the manifest names it neither as current nor as kept, no living save has
its draft, and no reader holds a lock on its first file. Nobody waits for another's save or load.

A lock may be invisible on other hosts. So a generation's name begins with a digest of the host
that makes it, and other hosts take its save for dead only once it has long written nothing.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvstore_hvd import files
from kvstore_hvd.checkpoint import manifest
from kvstore_hvd.checkpoint.manifest import draft_of

_UNFINISHED = re.compile(rf"\.({manifest.GENERATION.pattern})\.(part|lock)")
_DEAD_AFTER_SECONDS = 600
_FIRST_FILE = "rank0.bin"
_damaged: set[str] = set()


def note_damaged(generation: str) -> None:
    """A load has found it so, and no save may keep it in place of a sound one."""
    _damaged.add(generation)


@contextlib.contextmanager
def begin(path: Path) -> Iterator[str]:
    """Makes a new generation. Unless the block publishes it, the disk is left as it was."""
    manifest.refuse_foreign(path)
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        _sweep(path)  # first, since what a killed save has left may fill the disk
        generation = _own_prefix(path) + uuid.uuid4().hex[8:]
        with _owning(path, generation):
            draft_of(path, generation).touch()
            (path / generation).mkdir()
            yield generation
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):
                folder.rmdir()


def publish(path: Path, content: dict[str, Any], keep: int | None) -> None:
    generation, previous = content["generation"], manifest.find(path)
    manifest.refuse_foreign(path)
    last = previous or next(iter(manifest.kept(path)), {})
    if (keep := int(keep or last.get("keep", 1))) > 1:
        content["keep"] = keep
        if previous:  # it may have been saved with keep=1
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                _copy_manifest(path, previous)
        earlier = manifest.kept(path)
        content["number"] = max((one.get("number", 0) for one in earlier), default=0) + 1
        sound = [one["generation"] for one in earlier if one["generation"] not in _damaged]
        content["kept"] = sound[: keep - 1]
        _copy_manifest(path, content)
    _flush_folder(path / generation)
    with files.replacing(
        path / manifest.NAME, files.open_private(draft_of(path, generation), "r+b")
    ) as draft:
        draft.write(manifest.encode(content))
    _flush_folder(path)
    _sweep(path, previous["generation"] if previous else None)


@contextlib.contextmanager
def hold_current(path: Path) -> Iterator[dict[str, Any]]:
    """The content of the manifest, whose data no save will delete until the block ends."""
    while True:
        content = manifest.read(path)
        first = manifest.data_folder(path, content) / _FIRST_FILE
        with contextlib.ExitStack() as stack:
            files.look_again(first)
            with contextlib.suppress(FileNotFoundError):  # replaced just now, or damaged
                file = stack.enter_context(first.open("rb"))
                fcntl.flock(file, fcntl.LOCK_SH)
            if manifest.read(path)["generation"] == content["generation"]:
                yield content
                return


def delete_data(folder: Path) -> None:
    for file in list(folder.iterdir()):
        if manifest.DATA_FILE.fullmatch(file.name):
            file.unlink(missing_ok=True)
    folder.rmdir()


def _own_prefix(path: Path) -> str:
    """The same for all processes that are sure to see each other's locks in this folder."""
    mount = f"{socket.gethostname()} {path.stat().st_dev}"
    return f"data-{zlib.crc32(mount.encode()):08x}"


@contextlib.contextmanager
def _owning(path: Path, generation: str, wait: bool = True) -> Iterator[None]:
    """Holds a generation's lock. Unless it has been published by the end, it is then deleted."""
    lock = path / f".{generation}.lock"
    try:
        with files.locked(lock, wait):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    # Fails if the draft has become the manifest, and else makes sure it never will.
                    draft_of(path, generation).unlink()
                    delete_data(path / generation)
    finally:
        if wait:  # the save's own lock file must also go if locking it has failed
            with contextlib.suppress(OSError):
                lock.unlink()


def _copy_manifest(path: Path, content: dict[str, Any]) -> None:
    with (path / content["generation"] / manifest.NAME).open("xb") as file:
        file.write(manifest.encode(content))
        file.flush()
        os.fsync(file.fileno())


def _sweep(path: Path, replaced: str | None = None) -> None:
    """Whatever is in use, or cannot be deleted, is left for a later save."""
    for entry in sorted(path.iterdir()):
        with contextlib.suppress(OSError):
            if found := _UNFINISHED.fullmatch(entry.name):
                if found[1].startswith(_own_prefix(path)) or _is_idle(entry, path / found[1]):
                    with _owning(path, found[1], wait=False):
                        pass
            elif entry.name == replaced or manifest.is_generation(entry):
                _retire(path, entry.name)


def _is_idle(marker: Path, folder: Path) -> bool:
    latest = max(file.stat().st_mtime for file in (marker, *folder.glob("*")))
    return time.time() - latest > _DEAD_AFTER_SECONDS


def _retire(path: Path, generation: str) -> None:
    folder = path / generation
    # In this order: a draft can turn into the manifest between the two looks.
    if draft_of(path, generation).exists() or folder.is_symlink():
        return
    current = manifest.find(path)
    if current and generation not in (current["generation"], *current.get("kept", ())):
        # This fails while a reader has it. One that comes later finds that it has been replaced.
        with contextlib.suppress(FileNotFoundError), (folder / _FIRST_FILE).open("r+b") as first:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        delete_data(folder)


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB cannot flush a folder
            raise
    finally:
        os.close(descriptor)
