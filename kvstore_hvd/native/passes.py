"""Queues passes.cc's work on dense CPU arrays: sums over a host's ranks, and compiled rules."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.native.library import handle, library

MOST_STATES = 3


class Kernel(NamedTuple):
    """A compiled rule, with its settings as they are in this step: the struct of rule.h."""

    name: str
    rescale: float
    clip: float
    overwrites: int
    own: tuple[float, ...]


class Sum(ctypes.Structure):
    """Sum(terms, targets, scale): so many of a host's first ranks give a term, and get the sum."""

    _fields_ = (("terms", ctypes.c_int64), ("targets", ctypes.c_int64), ("scale", ctypes.c_double))


class Team(NamedTuple):
    """The ranks of one host, who divide a pass. All must queue the same passes in one order."""

    board: NDArray | None = None  # `board_row_bytes()` of their shared memory for each
    rank: int = 0
    size: int = 1
    crowded: bool = False  # they outnumber the cores


class Piece(NamedTuple):
    """Elements that start at one offset in a weight, and at another in the other arrays."""

    gradient: NDArray
    length: int
    weight: NDArray | None = None
    row: int = 0  # in the step's table of rates
    master: NDArray | None = None  # the float32 copy of a float16 weight
    states: Sequence[NDArray] = ()
    weight_offset: int = 0
    offset: int = 0
    copy: NDArray | None = None  # gets the new weights too


class _Piece(ctypes.Structure):
    """The struct of passes.cc."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("gradient", "weight", "copy", "master")),
        ("states", ctypes.c_void_p * MOST_STATES),
        *((name, ctypes.c_int64) for name in ("length", "weight_offset", "offset", "row", "width")),
    )


_ALONE, _NO_SUM = Team(), Sum()


class Pass:
    """Pieces that are summed or updated together, in one task, step after step."""

    def __init__(
        self, pieces: Sequence[Piece], team: Team = _ALONE, terms: Sequence[Sequence[NDArray]] = ()
    ) -> None:
        """For a sum, `terms` has each of the team's gradients for each piece."""
        self.pieces, self._device = pieces, pieces[0].gradient.context.device_id
        table = (_Piece * len(pieces))()
        for index, piece in enumerate(pieces):
            table[index] = _Piece(
                *map(handle, (piece.gradient, piece.weight, piece.copy, piece.master)),
                tuple(map(handle, piece.states)),
                *(piece.length, piece.weight_offset, piece.offset, piece.row),
                np.dtype(piece.gradient.dtype).itemsize,
            )
        handles = [array.handle for arrays in terms for array in arrays]
        everyones = (ctypes.c_void_p * len(handles))(*handles) if handles else None
        members = (ctypes.c_void_p * 4)(handle(team.board), *team[1:])
        self._plan = ctypes.c_void_p()
        library().kvstore_hvd_plan(table, len(pieces), everyones, members, ctypes.byref(self._plan))
        weakref.finalize(self, library().kvstore_hvd_drop_plan, self._plan).atexit = False

    def sum(self, how: Sum) -> None:
        self._queue(how, None, None, None)

    def update(self, kernel: Kernel, rates: np.ndarray, after: Sum | None = None) -> None:
        """`rates` has rows of a learning rate, a weight decay and a count of updates."""
        settings = (ctypes.c_double * 9)(*kernel[1:4], *kernel.own)
        self._queue(after or _NO_SUM, kernel.name.encode(), settings, rates.tobytes())

    def _queue(self, how: Sum, *rule: object) -> None:
        check_call(library().kvstore_hvd_pass(self._plan, self._device, ctypes.byref(how), *rule))


def board_row_bytes() -> int:
    return library().kvstore_hvd_board_row_bytes()


def accepts(array: NDArray, dtype: type = np.float32) -> bool:
    dense = array.stype == "default" and array.dtype == dtype
    return dense and devices.is_host(array.context)
