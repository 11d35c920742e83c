"""Has all ranks handle a request to stop, such as Ctrl-C or SIGTERM, at one line of the script.

A signal reaches each rank at another line. A flag that its handler sets would end their loops at
different steps, and a save might catch the weights in a trial, or wait for a gradient that never
comes. So the handler is put off until the ranks next meet, and all have had the signal. It runs
by itself only if that takes too long, or on a second Ctrl-C.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Callable

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method

_PUT_OFF = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_PATIENCE = 10.0  # seconds

Scope = Callable[[], AbstractContextManager[object]]
_waiting: dict[int, _Waiting] = {}


def install(out_of_step: Scope) -> None:
    """`out_of_step` surrounds a handler that runs by itself."""

    @hooks.wrap(signal, "signal")
    def set_handler(original: Method, signalnum: int, handler: Any) -> Any:
        """A signal reaches each rank at another line."""
        wrapped = _Handler(handler, out_of_step) if callable(handler) else handler
        return _unwrapped(original(signalnum, wrapped))

    @hooks.wrap(signal, "getsignal")
    def get_handler(original: Method, signalnum: int) -> Any:
        """The script gets back the handler that it has set."""
        return _unwrapped(original(signalnum))

    if callable(handler := signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, handler)


def waiting() -> list[float]:
    """For the ranks to sum when they meet."""
    return [number in _waiting for number in _PUT_OFF]


def deliver(counts: Iterable[float], ranks: int) -> None:
    for number, count in zip(_PUT_OFF, counts):
        if count == ranks and (found := _waiting.pop(number, None)):
            found.timer.cancel()
            found.handler(number, sys._getframe())


class _Waiting:
    """A signal whose handler has not run yet."""

    def __init__(self, number: int, handler: Method) -> None:
        self.handler, self.is_overdue = handler, False
        self.timer = threading.Timer(_PATIENCE, self._repeat, [number])
        self.timer.daemon = True

    def _repeat(self, number: int) -> None:
        self.is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)


class _Handler:
    """Stands for one of the script's."""

    _rank_process = os.getpid()

    def __init__(self, handler: Method, out_of_step: Scope) -> None:
        self.handler, self._out_of_step = handler, out_of_step

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in _PUT_OFF and os.getpid() == self._rank_process:
            if number not in _waiting:
                _waiting[number] = _Waiting(number, self.handler)
                _waiting[number].timer.start()
                return
            # A scheduler's signal may come twice: directly, and from the launcher.
            if not _waiting[number].is_overdue and number != signal.SIGINT:
                return
            _waiting.pop(number).timer.cancel()
        with self._out_of_step():
            self.handler(number, frame)


def _unwrapped(handler: object) -> object:
    return handler.handler if isinstance(handler, _Handler) else handler
