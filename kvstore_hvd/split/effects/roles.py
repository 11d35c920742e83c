"""Says on whose behalf the running code acts, which decides how its effects are carried out.

role        the code                                     its effects
TOGETHER    the script's main thread                     rank 0's, at a meeting of all ranks
UNORDERED   its other threads and forked children, a     rank 0's, at once; the other ranks write
            signal's lone handler, garbage collection    to private copies
OWN         a rank's part of the work, the import of a   each rank's, as without --split
            library, and the plumbing of the process
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

from kvstore_hvd import hooks
from kvstore_hvd.split import lockstep, signals

_STANDARD = sysconfig.get_path("stdlib") + os.sep, "<frozen "
# The modules whose frames lie between a caller and the question.
_HOOKS = "kvstore_hvd.hooks", "kvstore_hvd.split.effects", "kvstore_hvd.split.seeds"
# These act for the script, unlike the rest of the plugin.
_WRITERS = "kvstore_hvd.files", "kvstore_hvd.checkpoint"
# Modules that ask about this process or this host, or that only some ranks may need.
_PLUMBING = tuple(
    f"{name}."
    for name in (
        *("asyncio.unix_events", "ctypes.util", "importlib.metadata", "linecache", "pkgutil"),
        *("kvstore_hvd", "pkg_resources", "platform", "psutil", "threadpoolctl"),
        *("multiprocessing.heap", "multiprocessing.shared_memory", "multiprocessing.synchronize"),
        "multiprocessing.util",
    )
)


class Role(enum.Enum):
    """See the table above."""

    TOGETHER = enum.auto()
    UNORDERED = enum.auto()
    OWN = enum.auto()


class _Thread(threading.local):
    """What the stack does not tell."""

    forced: Role | None = None
    before_collection: Role | None = None
    has_ended = False


_thread = _Thread()
divided_data_sets: set[type] = set()  # the classes of those that the ranks have loaded in shares


def install() -> None:
    gc.callbacks.append(_note_collection)
    hooks.note("gc.callbacks", "The ranks collect garbage at different moments.")
    # This runs after the script's exit handlers, and before the job's.
    atexit.register(end)
    signals.install(lambda: forced(Role.UNORDERED))


def current(for_meeting: bool = True) -> Role:
    """Some code gives the same on all ranks, but may run elsewhere, and so can hold no meeting."""
    if _thread.forced:
        return _thread.forced
    if lockstep.is_alone():
        return Role.OWN
    in_step, is_near = lockstep.in_step() and not _thread.has_ended, True
    for frame, module in callers():
        file = frame.f_code.co_filename
        if is_near and f"{module}.".startswith(_PLUMBING) and not module.startswith(_WRITERS):
            return Role.OWN
        if is_near and module == "logging.handlers":  # they start a new file by the clock
            return Role.UNORDERED
        is_near = is_near and _is_standard(file)
        # A rank may import a library earlier than the others, for its own samples.
        is_import = frame.f_code.co_name == "<module>" and module != "__main__"
        if for_meeting and ((is_import and is_library(file)) or _looks_up_sample(frame)):
            return Role.OWN
        if not in_step and module == "mxnet.gluon.data.dataloader":
            return Role.OWN
    return Role.TOGETHER if in_step else Role.UNORDERED


def is_together() -> bool:
    return current() is Role.TOGETHER


def end() -> None:
    """There will be no more meetings."""
    _thread.has_ended = True


def has_ended() -> bool:
    return _thread.has_ended


def place() -> str:
    """The line of the script that is running."""
    for frame, module in callers():
        file = frame.f_code.co_filename
        if not is_library(file) and not module.startswith("kvstore_hvd."):
            return f"{os.path.basename(file)}, line {frame.f_lineno}"
    return "its exit"


def callers() -> Iterator[tuple[FrameType, str]]:
    """The stack from the inside out, with each frame's module."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_HOOKS):
            yield frame, module
        frame = frame.f_back


def _looks_up_sample(frame: FrameType) -> bool:
    """A data set may have cached a sample only on the rank that has loaded it."""
    is_lookup = frame.f_code.co_name == "__getitem__"
    return is_lookup and isinstance(frame.f_locals.get("self"), tuple(divided_data_sets))


@functools.cache
def is_library(file: str) -> bool:
    return file.startswith(_STANDARD) or "-packages/" in file


@functools.cache
def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages/" not in file


@contextlib.contextmanager
def forced(role: Role) -> Iterator[None]:
    before, _thread.forced = _thread.forced, role
    try:
        yield
    finally:
        _thread.forced = before


def _note_collection(phase: str, _: object) -> None:
    if phase == "start":
        _thread.before_collection, _thread.forced = _thread.forced, Role.UNORDERED
    else:
        _thread.forced = _thread.before_collection
