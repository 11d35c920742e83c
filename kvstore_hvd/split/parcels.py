"""Carries what one rank has loaded to all ranks, or else the error that it has met.

Every rank opens the parcel, the sender too. So all get values of the same kind, raise the same
error, and find out together if something does not survive pickling.
"""

from __future__ import annotations

import pickle
import random
import traceback
from typing import Any, Callable

import numpy as np

from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import pickling
from kvstore_hvd.split import agreement, lockstep


class UnsendableError(TypeError):
    """Data, or an error in loading it, that cannot be pickled."""


class LoadingError(Exception):
    """Holds the traceback of an error, from the rank that met it."""


def pack(load: Callable[[], object]) -> bytes:
    outcome: tuple[object, Exception | None, str]
    try:
        with lockstep.alone():
            outcome = load(), None, ""
    except Exception as error:
        outcome = None, error, traceback.format_exc()
    try:
        return pickling.dumps(outcome)
    except Exception as problem:
        return pickling.dumps((None, _unsendable(problem), outcome[2]))


def unpack(parcel: bytes) -> Any:
    try:
        value, error, text = pickle.loads(parcel)
    except Exception as problem:
        raise _unsendable(problem) from None
    if error is not None:
        raise error from LoadingError(f"\n{text}")
    return value


def as_pickle(parcel: bytes) -> bytes:
    """For a caller that wants to unpickle the value itself."""
    return pickle.dumps(_Opening(parcel), pickle.HIGHEST_PROTOCOL)


class _Opening:
    """Unpickles as the content of a parcel."""

    def __init__(self, parcel: bytes) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[object, ...]:
        return unpack, (self._parcel,)


def from_first_rank(group: Group, what: str, load: Callable[[], object]) -> Any:
    """Only the first rank runs `load`. What it draws from NumPy and Python is drawn for all."""
    agreement.meet(group, what)
    sent = None
    if group.rank == 0:
        sent = pack(load), np.random.get_state(), random.getstate()
    parcel, for_numpy, for_python = group.broadcast_object(sent, 0)
    np.random.set_state(for_numpy)
    random.setstate(for_python)
    return unpack(parcel)


def _unsendable(problem: Exception) -> UnsendableError:
    return UnsendableError(
        f"--split cannot hand this batch to the other ranks, since pickling fails: {problem!r}. "
        "Make the batches of arrays, numbers and strings."
    )
