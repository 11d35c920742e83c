"""A save that goes on while training does. Its thread makes no collective call.

The ranks' threads speak through the names in the folder, since a lock may not reach another host.
Each writes `rank<n>.part`, and then renames it to `rank<n>.bin`, or deletes it if it has failed.
Once no `.part` is left, rank 0 publishes the generation, or deletes it if a file is missing. The
others wait until its draft of the manifest has gone, and then see whether the generation is there.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import zlib
from pathlib import Path
from typing import Any, Callable

from kvstore_hvd import files
from kvstore_hvd.checkpoint import folder, generations, manifest
from kvstore_hvd.checkpoint.folder import TensorPart
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.process import log

_TRAILER_BYTES = 4
# Any data, followed by its own CRC-32, has this CRC-32. So the manifest is known in advance.
_RESIDUE = zlib.crc32(bytes(_TRAILER_BYTES))
_unchecked: list[BackgroundSave] = []


class BackgroundSave:
    """What `checkpoint.save(background=True)` returns."""

    def __init__(self, path: Path, work: Callable[[], None]) -> None:
        self._path = path.absolute()
        self._error: Exception | None = None
        # Not a daemon: Python waits for it at its exit.
        self._thread = threading.Thread(target=self._run, args=[work], name="kvstore_hvd save")
        _unchecked.append(self)
        self._thread.start()

    def wait(self) -> None:
        """Returns once the checkpoint is complete, or raises the reason why it is not."""
        self._thread.join()
        if self in _unchecked:
            _unchecked.remove(self)
        if self._error:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            log.warning(f"The save into {self._path} has failed in the background: {error}")


def finish() -> None:
    """Waits for this process's saves, and raises any error that the script has not been given."""
    for save in list(_unchecked):
        save.wait()


def failures() -> list[BackgroundSave]:
    """Waits for this process's saves, and returns those whose error the script has yet to get."""
    for save in _unchecked:
        save._thread.join()  # noqa: SLF001
    _unchecked[:] = [save for save in _unchecked if save._error]  # noqa: SLF001
    return list(_unchecked)


def forgive(failed: list[BackgroundSave], path: Path) -> None:
    """A later save into the same folder takes the place of those that have failed."""
    for save in failed:
        if save._path == path.absolute():  # noqa: SLF001
            _unchecked.remove(save)


def start(
    group: Group,
    path: Path,
    description: dict[str, Any],
    parts: dict[str, TensorPart],
    keep: int | None,
) -> BackgroundSave:
    path = path.absolute()
    with folder.cleared_up_together(group), contextlib.ExitStack() as draft:
        file = folder.begin(group, path, draft)
        with handshake.failing_together(group):
            own = {name: _copied(part) for name, part in parts.items()}
            file.with_suffix(".part").touch()
            earlier = _names(path) - {file.parent.name}
        content = folder.describe(group, file, description, own, _RESIDUE, _TRAILER_BYTES)
        with handshake.failing_together(group):
            if group.rank == 0:
                folder.refuse_other_trainer(path, content)
        held_draft = draft.pop_all()
    data, draft_file = file.parent, manifest.draft_of(path, file.parent.name)

    def lead() -> None:
        with held_draft:
            try:
                try:
                    _write(file, own)
                finally:
                    others = {f"rank{rank}.part" for rank in range(1, group.size)}
                    _await_removal(data, others)
                for name in sorted(content["files"].keys() - _names(data)):
                    raise OSError(f"The rank that writes {data / name} has failed. See its log.")
                generations.publish(path, content, keep)
            finally:
                if draft_file.exists():  # the data must go first, as the others take it for success
                    with contextlib.suppress(OSError):
                        generations.delete_data(data)

    def follow() -> None:
        _write(file, own)
        _await_removal(path, {draft_file.name, draft_file.with_suffix(".lock").name})
        # Any new generation will do, since another job's may have replaced this one already.
        if not any(map(manifest.GENERATION.fullmatch, _names(path) - earlier)):
            raise OSError(f"Another rank's part of the save into {path} has failed. See its log.")

    return BackgroundSave(path, follow if group.rank else lead)


def _copied(part: TensorPart) -> TensorPart:
    chunks = list(part.values()) if part.boxes else []
    return part._replace(values=lambda: chunks)


def _write(file: Path, parts: dict[str, TensorPart]) -> None:
    unfinished = file.with_suffix(".part")
    try:
        with files.open_private(unfinished, "r+b") as stream:
            stream.write(folder.write_values(stream, parts).to_bytes(_TRAILER_BYTES, "little"))
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.rename(file)
    finally:
        parts.clear()
        unfinished.unlink(missing_ok=True)


def _await_removal(path: Path, names: set[str]) -> None:
    pause = files.POLL_SECONDS
    while names & _names(path):
        time.sleep(pause)
        pause = min(1.1 * pause, 1)  # many ranks must not keep a file server busy


def _names(path: Path) -> set[str]:
    """A listing is fresh even where a host remembers its look-ups of single names."""
    try:
        return set(os.listdir(path))
    except FileNotFoundError:
        return set()
