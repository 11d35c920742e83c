"""Queues paging.cc's work: arrays that have memory only while they are needed."""

from __future__ import annotations

import ctypes
import enum
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.arrays import unallocated
from kvstore_hvd.native.library import library
from kvstore_hvd.plans.boxes import Shape, shard_axis
from kvstore_hvd.plans.layout import even_spans


class Action(enum.IntEnum):
    """The enum of paging.cc."""

    LOAD = 0  # waits for room, takes memory and, on a board, gathers the shards into it
    NOTE_VALUES = 1  # after a gather by Horovod, which is no write of the script's
    WATCH = 2  # the script may write to it from now on
    WRITE_BACK = 3  # if the script has changed it, copies this rank's part into the shard
    FREE = 4  # the same, and then drops the memory
    SUM = 5  # on a board, sums the ranks' gradients into their shards, and drops the memory
    SEND = 6  # Horovod is about to sum it, so the engine may be idle although memory will come free


class Lane(NamedTuple):
    """Tasks on one lane run in the order of their queuing, which is the same on all ranks."""

    array: NDArray
    has_board: bool  # whether that is the board of the ranks' shared memory
    rank: int
    size: int


class Room:
    """The memory that the arrays of one store take turns in."""

    def __init__(self) -> None:
        self.pointer = ctypes.c_void_p()
        library().kvstore_hvd_make_room(ctypes.byref(self.pointer))
        weakref.finalize(self, library().kvstore_hvd_drop_room, self.pointer).atexit = False

    def set_queuing_thread(self, native_id: int) -> None:
        library().kvstore_hvd_queuing(self.pointer, native_id)

    def take_peak(self) -> int:
        """The most bytes that have been in use since the last call."""
        peak = ctypes.c_int64()
        library().kvstore_hvd_take_peak(self.pointer, ctypes.byref(peak))
        return peak.value

    def queue(
        self, action: Action, entries: Sequence[Entry], lane: Lane | None = None, scale: float = 1
    ) -> None:
        if not entries:
            return
        words: list[int | None] = []
        for paged, shard, adds in entries:
            words += paged.pointer.value, None if shard is None else shard.handle.value, adds
        table = (ctypes.c_void_p * len(words))(*words)
        own = lane and (ctypes.c_void_p * 4)(lane.array.handle, *lane[1:])
        arguments = int(action), table, len(entries), own, ctypes.c_double(scale)
        check_call(library().kvstore_hvd_page(self.pointer, *arguments))


class PagedArray:
    """A whole tensor like `shard`. No operator may use it but between a LOAD and the next FREE."""

    def __init__(
        self, room: Room, shape: Shape, shard: NDArray, changes: NDArray, lane: Lane
    ) -> None:
        """`changes` is one int64, to which each write of the script's adds a checksum."""
        self.array = unallocated(shape, shard)
        self.pointer, axis = ctypes.c_void_p(), shard_axis(shape, lane.size)
        # As three axes, of which the ranks divide the second. If they cannot, each keeps all of it.
        if axis is None:
            self.geometry, spans = (1, 1, math.prod(shape)), [(0, 1)] * lane.size
        else:
            self.geometry = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            spans = even_spans(shape[axis], lane.size)
        outer, length, inner = self.geometry
        width, self.own_span = np.dtype(shard.dtype).itemsize, spans[lane.rank]
        self.own_shape = outer, self.own_span[1] - self.own_span[0], inner
        self.is_divided, self.is_one_run = axis is not None, outer == 1
        self.bytes = math.prod(shape) * width
        library().kvstore_hvd_make_tensor(
            *(room.pointer, self.array.handle, changes.handle),
            (ctypes.c_int64 * 4)(outer, length, inner * width, width),
            (ctypes.c_int64 * (2 * lane.size))(*(end for span in spans for end in span)),
            *(lane.rank, lane.size, ctypes.byref(self.pointer)),
        )
        weakref.finalize(self, library().kvstore_hvd_drop_tensor, self.pointer).atexit = False

    def own_part(self) -> NDArray:
        """A copy, of the shape `own_shape`."""
        return self.array.reshape(self.geometry).slice_axis(1, *self.own_span)

    def set_own_part(self, values: NDArray) -> None:
        self.array.reshape(self.geometry)[:, slice(*self.own_span)] = values


class Entry(NamedTuple):
    """One array in a task."""

    paged: PagedArray
    shard: NDArray | None = None  # None for a gradient that is only to get memory, or to lose it
    adds: bool = False  # whether a sum is added to the shard
