"""Sets the replicas apart in the script's other threads.

MXNet has generators for each thread, and starts all of them from 0, whatever seed another thread
has given. So all ranks would draw the same dropout masks there. Only a thread itself can seed its
generators, and it may be older than the store, so each does that before its next operator.

The seed says only which ranks draw alike. If it followed the main thread's seeds, each of those
would reach a running thread at another point on each rank, and part ranks that must draw alike.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import mxnet as mx

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method
from kvstore_hvd.mxcompat import generators
from kvstore_hvd.mxcompat.operators import INVOKE, PACKED_FUNCTION

_FIRST_SEED = 0  # MXNet's own
_LEFT_ALONE = -1


class _Thread(threading.local):
    """Saves a look at the label in each call of an operator."""

    has_seen = _FIRST_SEED


_thread, _seed = _Thread(), _FIRST_SEED
# A thread's label is the seed that we have given it. The C library keeps that, since Python forgets
# a thread of MXNet's, such as a CustomOp's, after each call.
_libc, _label = ctypes.CDLL(None), ctypes.c_uint()
_libc.pthread_getspecific.restype = ctypes.c_ssize_t
_libc.pthread_key_create(ctypes.byref(_label), None)


def seed_others(number: int) -> None:
    """For all threads that have no seed of their own, and those that start later."""
    global _seed
    _seed = number
    _watch_operators()


def leave_alone() -> None:
    """For a thread that has a seed of its own."""
    _libc.pthread_setspecific(_label, ctypes.c_ssize_t(_LEFT_ALONE))


def is_set_apart() -> bool:
    """Whether this thread draws from the seed of `seed_others`."""
    _catch_up()
    return _libc.pthread_getspecific(_label) not in (_FIRST_SEED, _LEFT_ALONE)


def first_generators() -> Any:
    """The rows with which a thread of one process begins."""
    own = generators.read()
    generators.seed(_FIRST_SEED)
    first = generators.read()
    generators.write(own)
    return first


def _catch_up() -> None:
    _thread.has_seen = seed = _seed
    if _libc.pthread_getspecific(_label) not in (seed, _LEFT_ALONE):
        _libc.pthread_setspecific(_label, ctypes.c_ssize_t(seed))
        generators.seed(seed)


@hooks.feature("for a job of several ranks")
def _watch_operators() -> None:
    def watching(original: Method) -> Method:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _thread.has_seen != _seed:
                _catch_up()
            return original(*args, **kwargs)

        return call

    reason = "Gives each replica numbers of its own in the script's other threads."
    hooks.wrap_with(*INVOKE, watching, reason)
    hooks.wrap_with(mx.nd.CachedOp, "__call__", watching, reason)
    if PACKED_FUNCTION:
        hooks.wrap_with(PACKED_FUNCTION, "__call__", watching, reason)
