"""The standard streams, which are rank 0's. What C code writes counts, so descriptors are moved."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from kvstore_hvd import hooks
from kvstore_hvd.process import launcher, log
from kvstore_hvd.split.effects import meetings
from kvstore_hvd.split.effects.relays import relayed

_RANK_VARIABLES = "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"


def install() -> None:
    is_terminal = meetings.group.broadcast_object(os.isatty(0), 0)
    if sys.stdin:
        buffer = relayed("<stdin>", sys.stdin.buffer, is_terminal=is_terminal)
        stdin = io.TextIOWrapper(buffer, sys.stdin.encoding, sys.stdin.errors, "\n")
        hooks.assign(sys, "stdin", stdin, "All ranks read rank 0's input.")
    if not meetings.is_first():
        faulthandler.enable(_silence(), all_threads=False)


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Around the job's start, in which MXNet 2 prints a line. Only the launcher knows the rank."""
    number = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0")
    if number != "0" and launcher.announced_size()[1] > 1:
        _silence()
    try:
        yield
    except BaseException:
        restore_stderr()
        raise


def _silence() -> TextIO:
    """Returns the real stderr."""
    if not log.last_resort:
        log.last_resort = open(os.dup(2), "w", 1, errors="backslashreplace")  # noqa: SIM115
    with open(os.devnull, "wb") as nothing:
        _redirect(1, nothing.fileno())
        _redirect(2, nothing.fileno())
    hooks.note("stdout, stderr", "Only rank 0 is heard, until another rank fails.")
    return log.last_resort


def restore_stderr() -> None:
    if log.last_resort:
        _redirect(2, log.last_resort.fileno())


def _redirect(fd: int, target: int) -> None:
    stream = sys.__stdout__ if fd == 1 else sys.__stderr__
    if stream and not stream.closed:
        stream.flush()
    os.dup2(target, fd)
