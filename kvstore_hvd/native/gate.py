"""Decides the order in which a step's buckets cross a network.

The backward pass fills the last layers' buckets first, and Horovod sends them as they come. On a
slow link the first layers' then arrive last, and the link is idle through the whole next forward
pass. So a gate hands Horovod only a few buckets at a time, and of those that wait, first the one
that the forward pass needs first. That pass then runs while the rest is on its way.

Horovod starts a sum once all ranks have asked for it. One rank's gate therefore decides for all,
and since the others hold nothing back, no two gates can wait for each other.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator

from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.version import MXNET_2
from kvstore_hvd.native.library import library


class Gate:
    """For the buckets of one step. `window` is the most bytes that Horovod has at a time."""

    def __init__(self, window: int) -> None:
        self._gate = ctypes.c_void_p()
        library().kvstore_hvd_make_gate(ctypes.c_int64(window), ctypes.byref(self._gate))
        weakref.finalize(self, library().kvstore_hvd_drop_gate, self._gate).atexit = False

    @contextlib.contextmanager
    def passing(self, flat: NDArray, size: int, urgency: int) -> Iterator[None]:
        """What is queued on `flat` inside waits for its turn. No two may have one `urgency`."""
        ticket, turn = ctypes.c_void_p(), (urgency, ctypes.c_int64(size))
        enter = library().kvstore_hvd_enter
        check_call(enter(self._gate, *turn, flat.handle, MXNET_2, ctypes.byref(ticket)))
        try:
            yield
        finally:
            check_call(library().kvstore_hvd_leave(ticket, flat.handle))
