"""Ends a job whose ranks have parted ways, before their parts of a batch are put together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.native.packing import checksum_of
from kvstore_hvd.split import lockstep, signals

_SAMPLE_SIZE = 4096
_CAUSES = (
    "Under --split every rank runs the whole script, and all must compute the same. Something in "
    "it differs from one process to the next, such as the clock, the process's id, a thread that "
    "draws random numbers, or a file that the hosts do not share. Take that out of the script's "
    "decisions, or run it without --split."
)


class PartedError(RuntimeError):
    """The ranks no longer compute the same."""

    def __init__(self, how: str) -> None:
        super().__init__(f"The ranks have parted ways: {how.rstrip('.')}. {_CAUSES}")


def meet(group: Group, what: str, hints: handshake.Facts | None = None, **facts: object) -> bool:
    """Returns whether the ranks' `hints` differ, which unlike their facts they may."""
    note = handshake.Note(what, facts, hints=hints)
    try:
        outcome = handshake.attend(group, lambda: note, signals.waiting())
    except (RuntimeError, ValueError) as error:
        how = str(error).partition("\n")[0].removesuffix(" It must be the same on all ranks.")
    else:
        if lockstep.in_step():
            signals.deliver(outcome.sums, group.size)
        return bool(outcome.doubt)
    # Raised out here, it shows any error that the script is handling, which may be the cause.
    raise PartedError(how[0].lower() + how[1:])


@mxcompat.untracked()
def find_difference(group: Group, arrays: Sequence[NDArray]) -> int | None:
    """The first of the arrays that differs between the ranks by more than rounding, which hosts
    with other processors may do otherwise. A collective call."""
    arrays = [mxcompat.legacy(array) for array in arrays]
    checksums = [checksum_of(array) for array in arrays]
    own = np.array([int(checksum.asnumpy()[0]) >> 16 for checksum in checksums], "float64")
    extremes = group.sum_numbers(np.concatenate([own, -own]), "checksums", op="Max")
    highest, lowest = extremes[: len(own)], -extremes[len(own) :]
    for number in np.flatnonzero(highest != lowest):
        values = arrays[number].asnumpy().reshape(-1)
        sample = np.nan_to_num(values[:: values.size // _SAMPLE_SIZE | 1].astype("float64"))
        first, *others = group.gather_objects(sample)
        if any(np.abs(other - first).max() > 1e-3 * np.abs(first).max() for other in others):
            return int(number)
    return None
