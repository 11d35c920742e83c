"""Where this rank's time goes, as clock.cc measures it: totals, and events for a trace."""

from __future__ import annotations

import collections
import ctypes
import itertools
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np
from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd.native.library import handle, library

WAITING, SUMS, UPDATES, NO_ACCOUNT = range(4)
MOST_EVENTS = 500_000

tracing = False
# The track and the name of each kind of event, numbered in this order.
_labels = {
    ("waiting", "waiting for other ranks"): WAITING,
    ("passes", "sum"): SUMS,
    ("passes", "update"): UPDATES,
}


class Seconds(NamedTuple):
    """The totals so far."""

    wait_seconds: float
    sum_seconds: float
    update_seconds: float


class Event(NamedTuple):
    """A bar in the trace, in the seconds of `time.monotonic`."""

    track: str
    name: str
    begin: float
    end: float


class Span:
    """Lasts from when one array is ready until another is. None stands for the present moment."""

    def __init__(
        self, track: str, name: str, ready: NDArray | None = None, account: int = NO_ACCOUNT
    ) -> None:
        label = _labels.setdefault((track, name), len(_labels)) if tracing else 0
        self._span = ctypes.c_void_p()
        begin = library().kvstore_hvd_begin
        check_call(begin(label, account, handle(ready), ctypes.byref(self._span)))

    def end(self, ready: NDArray | None) -> None:
        """Must be called at most once."""
        check_call(library().kvstore_hvd_end(self._span, handle(ready)))


class Moment(NamedTuple):
    """Both are NaN for one that has not come."""

    time: float
    stalled: float  # all the seconds so far in which operators have waited for other ranks


class Stamp:
    """Notes the moment at which an array is ready. None stands for the present moment."""

    def __init__(self, ready: NDArray | None) -> None:
        self._stamp = ctypes.c_void_p()
        check_call(library().kvstore_hvd_stamp(handle(ready), ctypes.byref(self._stamp)))
        weakref.finalize(self, library().kvstore_hvd_drop_stamp, self._stamp).atexit = False

    def read(self) -> Moment:
        moment = (ctypes.c_double * 2)()
        library().kvstore_hvd_read_stamp(self._stamp, moment)
        return Moment(*moment)


class _Thread(threading.local):
    """Each thread's latest waits for other ranks, the newest first."""

    def __init__(self) -> None:
        self.waits: collections.deque[tuple[float, float]] = collections.deque(maxlen=1024)


_thread = _Thread()


def note_wait(since: float) -> None:
    end = time.monotonic()
    _thread.waits.appendleft((since, end))
    library().kvstore_hvd_charge(WAITING, ctypes.c_double(since), ctypes.c_double(end))


def waits_since(moment: float) -> list[tuple[float, float]]:
    """When each of this thread's began and ended."""
    return list(itertools.takewhile(lambda wait: wait[0] >= moment, _thread.waits))


def seconds() -> Seconds:
    totals = (ctypes.c_double * NO_ACCOUNT)()
    library().kvstore_hvd_seconds(totals)
    return Seconds(*totals)


def start_trace() -> None:
    global tracing
    tracing = True
    library().kvstore_hvd_trace(MOST_EVENTS)


def take_events() -> list[Event]:
    rows, labels = np.empty((MOST_EVENTS if tracing else 0, 3)), list(_labels)
    count = library().kvstore_hvd_take_events(ctypes.c_void_p(rows.ctypes.data))
    return [Event(*labels[int(label)], begin, end) for label, begin, end in rows[:count].tolist()]
