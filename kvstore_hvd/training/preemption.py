"""Lets a loop notice, on all ranks at once, that its job is about to be ended."""

from __future__ import annotations

import functools
import signal
import threading
import time
from types import FrameType
from typing import Any

from kvstore_hvd import hooks
from kvstore_hvd.comm import handshake
from kvstore_hvd.native.library import library
from kvstore_hvd.process import events, log
from kvstore_hvd.store import Horovod, internals

SIGNALS = signal.SIGTERM, signal.SIGUSR1
# Until a job that has grown has trained for so long, `launch` blames a failure on the new hosts.
_SETTLING_SECONDS = 300


class _Handler:
    """Notes a signal, and passes it on to the handler that the script had set."""

    signalled = False
    reported = False

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _Handler.signalled = True
        events.send("signalled")
        if callable(self.earlier):
            self.earlier(number, frame)


def preempted(kvstore: Horovod) -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1, or `launch` has more hosts for the job.

    All ranks must call it, and get one answer. If that is true, the script should save and exit.
    The first call installs the handlers, after which those signals no longer end the process.
    """
    if not isinstance(kvstore, Horovod):
        raise TypeError(f"preempted takes the Horovod store, not {type(kvstore).__name__}.")
    # Each time, since the script may have set a handler of its own since.
    for number in SIGNALS:
        if not isinstance(earlier := signal.getsignal(number), _Handler):
            if threading.current_thread() is not threading.main_thread():
                raise RuntimeError("Only the main thread can catch signals. Call preempted there.")
            signal.signal(number, _Handler(earlier))
            hooks.note(signal.Signals(number).name, "Lets preempted() end the job after a save.")
            library().kvstore_hvd_spare_children()
    note = handshake.Note("preempted()", {})
    group = internals(kvstore).model_group
    reasons = [_Handler.signalled, events.is_asked_to_grow()]
    count, asked = map(int, handshake.attend(group, lambda: note, reasons).sums)
    first_call = _send_once("listening", str(group.size))
    if time.monotonic() - first_call > _SETTLING_SECONDS:
        _send_once("settled")
    if asked:
        _send_once("stopping to grow")
    if count and not _Handler.reported:
        _Handler.reported = True
        events.send("preempted")
        if group.rank == 0:
            log.ending(
                f"The job is preempted: {count} of {group.size} ranks had SIGTERM or SIGUSR1."
            )
    return bool(count or asked)


@functools.cache
def _send_once(event: str, text: str = "") -> float:
    """Returns when it was sent."""
    events.send(event, text)
    return time.monotonic()


def remove_handlers() -> None:
    """For a forked child, which would otherwise not end when its pool tells it to."""
    for number in SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)
