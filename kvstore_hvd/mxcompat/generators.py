"""MXNet's random number generators for the CPU, which its API can seed but not read.

They are `std::mt19937`s, which the calling thread's resource manager hands to operators: one for
sequential draws, and sets of 1,024 for parallel ones. See resource.h and random_generator.h.
Their state is given as *rows*, one for each generator: its words, and the index of the next one.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import POINTER, c_int, c_size_t, c_void_p
from typing import Callable

import mxnet as mx
import numpy as np
from mxnet.context import Context

from kvstore_hvd import hooks
from kvstore_hvd.mxcompat.autograd import untracked
from kvstore_hvd.mxcompat.c_api import LIB, check_call

WORDS = 624
_SET_SIZE = 1024
_SEQUENTIAL, _PARALLEL = 0, 2  # ResourceRequest::Type


class _Context(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Resource(ctypes.Structure):
    _fields_ = (("request", c_int), ("variable", c_void_p), ("id", c_int), ("object", c_void_p))


_Request = ctypes.CFUNCTYPE(_Resource, c_void_p, _Context, POINTER(c_int))
_manager = ctypes.CFUNCTYPE(c_void_p)(("_ZN5mxnet15ResourceManager3GetEv", LIB))
# C++'s new[] and delete[], since MXNet frees whichever set it holds when a thread ends.
_new = ctypes.CFUNCTYPE(c_void_p, c_size_t)(("_Znam", LIB))
_delete = ctypes.CFUNCTYPE(None, c_void_p)(("_ZdaPv", LIB))


def read() -> np.ndarray:
    return np.concatenate(_views(*_in_use()), dtype="uint32", casting="unsafe")


def read_first() -> bytes:
    """The first generator of each kind, which every draw moves."""
    return b"".join(view[0].tobytes() for view in _views(*_in_use()))


def write(rows: np.ndarray) -> None:
    _fill(_views(*_in_use()), rows)


def seed(number: int, context: Context | None = None) -> None:
    """Like `mx.random.seed`, but unseen by `watch_seeds`: a look-up by index is a fresh one."""
    if context is None:
        check_call(LIB["MXRandomSeed"](number))
    else:
        check_call(LIB["MXRandomSeedContext"](number, context.device_typeid, context.device_id))


def watch_seeds(seen: Callable[[int, bool], None]) -> None:
    """After each seed, under whatever name the script has imported the function, `seen` is told
    the number and whether it was for all contexts."""

    def watch(name: str) -> None:
        def call(number: c_int, *context: int) -> int:
            status = LIB[name](number, *context)
            seen(number.value, not context)
            return status

        hooks.assign(LIB, name, call, "Notes the script's seed, which wins over ours.")

    watch("MXRandomSeed")
    watch("MXRandomSeedContext")


class Spare:
    """A second lot of generators. The sets take 5 MB, so they change places by their pointers."""

    def __init__(self, rows: np.ndarray) -> None:
        self._sequential = np.empty((1, WORDS + 1), "uint64")
        size = _SET_SIZE * self._sequential.nbytes
        self._sets = [c_void_p(_new(size)) for _ in range(_copies())]
        for pointer in self._sets:
            weakref.finalize(self, _delete, pointer)
        _fill(_views(self._sequential, self._sets), rows)

    def read(self) -> np.ndarray:
        views = _views(self._sequential, self._sets)
        return np.concatenate(views, dtype="uint32", casting="unsafe")

    def swap(self) -> None:
        """Changes places with the generators that MXNet uses."""
        sequential, sets = _in_use()
        sequential[:], self._sequential = self._sequential, sequential.copy()
        for theirs, ours in zip(sets, self._sets):
            theirs.value, ours.value = ours.value, theirs.value


@untracked()
def _in_use() -> tuple[np.ndarray, list[c_void_p]]:
    """The sequential generator, and the pointer to each set. They are safe to use until the next
    operator is queued."""
    # These operators take their turn at the generators, even after the first allocation, and draw
    # nothing. Waiting for the whole engine instead could mean waiting for another rank.
    one = mx.nd.zeros(1, mx.cpu())
    for done in [mx.nd.shuffle(one), *(mx.nd.Dropout(one) for _ in range(_copies()))]:
        done.wait_to_read()
    # Requests go round the sets, so this many leave the turn where it was.
    sets = [c_void_p.from_address(_request(_PARALLEL)) for _ in range(_copies())]
    return _view(c_void_p(_request(_SEQUENTIAL)), 1), sets


def _copies() -> int:
    return int(os.environ.get("MXNET_CPU_PARALLEL_RAND_COPY") or 1)


def _request(kind: int) -> int:
    manager = _manager()
    first_virtual = ctypes.cast(manager, POINTER(POINTER(c_void_p)))[0][0]
    return _Request(first_virtual)(manager, _Context(mx.cpu().device_typeid, 0), c_int(kind)).object


def _views(sequential: np.ndarray, sets: list[c_void_p]) -> list[np.ndarray]:
    return [sequential, *(_view(pointer, _SET_SIZE) for pointer in sets)]


def _view(pointer: c_void_p, count: int) -> np.ndarray:
    words = ctypes.cast(pointer.value or 0, POINTER(ctypes.c_uint64))
    return np.ctypeslib.as_array(words, (count, WORDS + 1))


def _fill(views: list[np.ndarray], rows: np.ndarray) -> None:
    """Rows that were saved with fewer sets are used again for the others."""
    views[0][:] = rows[0]
    sets = rows[1:].reshape(-1, _SET_SIZE, WORDS + 1)
    for number, view in enumerate(views[1:]):
        view[:] = sets[number % len(sets)]
