"""Queues the compiled codecs of codecs.cc, for flat buffers of floats on a CPU."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import check_call
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.native.library import handle, library
from kvstore_hvd.plans.digits import Digits

# The enum of codecs.cc.
_NORM, _ENCODE_FP16, _DECODE_FP16, _ADD_HALVES = range(4)
_QUANTIZE, _TALLY, _ADD_MESSAGES, _READ_TALLIES = range(4, 8)


class _Digits(ctypes.Structure):
    """The struct of codecs.cc."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("base", "rows", "columns", "planes")),
        ("bounds", ctypes.c_float * 2),
        ("levels", ctypes.c_float * 3),
        ("largest_residual", ctypes.c_float),
    )


class _Buffers(ctypes.Structure):
    """The struct of codecs.cc."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("flat", "state", "message", "sums")),
        *((name, ctypes.c_int64) for name in ("length", "parts", "ranks")),
        ("digits", _Digits),
    )


def accepts(flat: NDArray) -> bool:
    return devices.is_host(flat.context)


def norm(flat: NDArray, out: NDArray) -> None:
    _queue(_NORM, flat, out, None)


def encode_fp16(flat: NDArray, bound: NDArray, half: NDArray) -> None:
    _queue(_ENCODE_FP16, flat, bound, half)


def decode_fp16(flat: NDArray, bound: NDArray, half: NDArray) -> None:
    _queue(_DECODE_FP16, flat, bound, half)


def add_halves(parts: NDArray, ranks: int, out: NDArray) -> None:
    """Adds in float32, and rounds once."""
    _queue(_ADD_HALVES, out, None, parts, ranks=ranks)


class DigitPasses:
    """A quantizer's arithmetic on one buffer and its residual."""

    def __init__(
        self, digits: Digits, flat: NDArray, residual: NDArray, largest_residual: float
    ) -> None:
        self._digits, self._flat, self._residual = digits, flat, residual
        self._sums = mx.nd.array(digits.sums, flat.context, "float32") if digits.tallied else None
        sizes = len(digits.levels), digits.rows, digits.columns, digits.planes
        form = _Digits(*sizes, (*digits.bounds, math.inf)[:2], digits.levels, largest_residual)
        self._settings: dict[str, Any]
        self._settings = {"sums": handle(self._sums), "ranks": digits.ranks, "digits": form}

    def quantize(self, messages: NDArray) -> None:
        """Writes only `messages`, one for each part."""
        self._over_buffer(_QUANTIZE, messages)

    def tally(self, messages: NDArray, tally: NDArray) -> None:
        """Adds up all ranks' `messages` for this rank's part."""
        _queue(_TALLY, tally, None, messages, **self._settings)

    def dequantize(self, gathered: NDArray) -> None:
        """Takes all ranks' tallies, or where there are none, their messages. The buffer and the
        residual must be as `quantize` found them. Writes both."""
        self._over_buffer(_READ_TALLIES if self._digits.tallied else _ADD_MESSAGES, gathered)

    def _over_buffer(self, kind: int, message: NDArray) -> None:
        _queue(kind, self._flat, self._residual, message, self._digits.parts, **self._settings)


def _queue(
    kind: int,
    flat: NDArray,
    state: NDArray | None,
    message: NDArray | None,
    parts: int = 1,
    **settings: Any,
) -> None:
    arrays = map(handle, (flat, state, message))
    buffers = ctypes.byref(_Buffers(*arrays, length=flat.size, parts=parts, **settings))
    width = np.dtype(flat.dtype).itemsize
    check_call(library().kvstore_hvd_codec(flat.context.device_id, kind, width, buffers))
