"""Shows an error once if all ranks have raised it, and else with its rank.

A rank whose script has failed cannot know whether the others will, and they may be waiting for it
in a collective. So it asks them from a thread, for a few seconds. If all have failed, rank 0 shows
each different error, and the job ends in order. Rank 0 alone has the status then, since a launcher
kills the rest when one rank fails.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method
from kvstore_hvd.process import events, log
from kvstore_hvd.split.effects import meetings, other_hosts, roles, streams
from kvstore_hvd.split.tally import tally

_PATIENCE = 5.0  # seconds


class _Failure(NamedTuple):
    """How one rank's script has failed."""

    origin: str  # the same for the same error, whose text may hold the time or the rank's own path
    text: str


def install() -> None:
    @hooks.wrap(threading, "excepthook")
    def in_thread(original: Method, caught: Any) -> None:
        """An error in a thread ends nothing, so a silenced rank has to show it at once."""
        if meetings.is_first() or caught.exc_type is SystemExit:
            original(caught)
        else:
            log.trace(f"kvstore_hvd: In a thread of rank {_rank()}:\n{_text(caught.exc_value)}")


@contextlib.contextmanager
def shown_once() -> Iterator[None]:
    """Around the script."""
    try:
        yield
    except BaseException as error:
        if meetings.group.size == 1 or (isinstance(error, SystemExit) and not error.code):
            raise
        failures = _everyones_failures(error)
        if not failures:
            _fail_alone(error)
            raise
        if not meetings.is_first():
            raise SystemExit(0) from None
        tally.speaks = False  # of a run that has not come to its work
        events.send("all failed")
        if not isinstance(error, SystemExit):
            _hide_our_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
        origins = [failure.origin for failure in failures]
        for rank, failure in enumerate(failures):
            if failure.origin not in origins[:rank] and rank:
                log.ending(f"Rank {rank} has failed in another way:\n{failure.text}")
        if isinstance(error, SystemExit):
            raise
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None


def _fail_alone(error: BaseException) -> None:
    """Python and the job's end will show the error."""
    roles.end()
    streams.restore_stderr()
    if isinstance(error, SystemExit):
        log.ending(f"Rank {_rank()} alone has called sys.exit({error.code!r}).")
    hosts = meetings.group.hosts
    if isinstance(error, FileNotFoundError) and hosts[_rank()] != hosts[0]:
        log.ending(f"Rank {_rank()} on {hosts[_rank()]} misses a file. {other_hosts.REMEDY}")


def _everyones_failures(error: BaseException) -> list[_Failure]:
    """Empty unless all ranks have failed."""
    own = _Failure(_origin(error), _text(error))
    found: list[_Failure] = []

    def ask() -> None:
        with contextlib.suppress(Exception):
            found.extend(meetings.group.gather_objects(own, "another rank's error: "))

    thread = threading.Thread(target=ask, name="kvstore_hvd", daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return found.copy()


def _origin(error: BaseException) -> str:
    """The script's own lines, also of earlier errors: a `finally` may have hidden the first. What
    lies within a library does not count, since rank 0 alone may have gone there."""
    if isinstance(error, KeyboardInterrupt):
        return "anywhere"
    links = []
    for link in _chain(error):
        places = [(one.tb_frame.f_code.co_filename, one.tb_lineno) for one in _frames(link)]
        lines = [line for file, line in places if not roles.is_library(file)]
        if lines or link is error:
            links.append((type(link).__name__, lines))
    return repr(links)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__)).rstrip()


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        for earlier in (link.__cause__, link.__context__):
            if earlier is not None and earlier not in chain:
                chain.append(earlier)
    return chain


def _frames(error: BaseException) -> list[TracebackType]:
    """Those that `python train.py` would show."""
    traces, trace = [], error.__traceback__
    while trace:
        module = str(trace.tb_frame.f_globals.get("__name__"))
        if not module.startswith(("kvstore_hvd.", "contextlib")):
            traces.append(trace)
        trace = trace.tb_next
    return traces


def _hide_our_frames(error: BaseException) -> None:
    for link in _chain(error):
        trace = None
        for kept in reversed(_frames(link)):
            trace = TracebackType(trace, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
        link.__traceback__ = trace


def _rank() -> int:
    return meetings.group.rank
