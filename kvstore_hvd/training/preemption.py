"""Lets a loop notice, on all ranks at once, that its job is about to be ended."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any

from kvstore_hvd import hooks
from kvstore_hvd.comm import handshake
from kvstore_hvd.native.library import library
from kvstore_hvd.process import events, log
from kvstore_hvd.store import Horovod, internals

SIGNALS = signal.SIGTERM, signal.SIGUSR1


class _Handler:
    """Notes a signal, and passes it on to the handler that the script had set."""

    signalled = False
    reported = False

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _Handler.signalled = True
        if callable(self.earlier):
            self.earlier(number, frame)


def preempted(kvstore: Horovod) -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. All ranks must call it, and get one answer.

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
    count = int(handshake.attend(group, lambda: note, [_Handler.signalled]).sums[0])
    if count and not _Handler.reported:
        _Handler.reported = True
        events.send("preempted")
        if group.rank == 0:
            log.ending(
                f"The job is preempted: {count} of {group.size} ranks had SIGTERM or SIGUSR1."
            )
    return bool(count)


def remove_handlers() -> None:
    """For a forked child, which would otherwise not end when its pool tells it to."""
    for number in SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.earlier or signal.SIG_DFL)
