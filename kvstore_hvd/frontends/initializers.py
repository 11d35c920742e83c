"""Has a Parameter's initializer draw the same values on all ranks, whether or not it is trained.

Once the job has begun, that is a matter of the stream that it draws from. But a script may
initialize its model before it makes a store, and until then it may be one of several independent
processes, whose numbers we must leave alone. Such draws are only noted. A Trainer then gives its
ranks the first one's, where the script has neither seeded them apart nor changed them since.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from mxnet.gluon import Parameter

from kvstore_hvd import job, mxcompat, randomness
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.drift import fingerprint
from kvstore_hvd.process import launcher


class _Draw(NamedTuple):
    """What must be equal on two ranks for them to have meant the same values."""

    number: int
    shape: tuple[int, ...]
    dtype: str
    seeds: tuple[int | None, int | None]


_numbers = itertools.count()
_early: dict[_Draw, tuple[weakref.ref[Parameter], int]] = {}  # with the values' fingerprint


@contextlib.contextmanager
def drawing(parameter: Parameter) -> Iterator[None]:
    """For the call that runs the parameter's initializer."""
    with randomness.initializing():
        yield
    if not job.running and launcher.announced_size()[1] > 1:
        _note_early_draw(parameter)


@mxcompat.untracked()
def _note_early_draw(parameter: Parameter) -> None:
    if mxcompat.stype_of(parameter) == "default" and mxcompat.data_of(parameter):
        value = mxcompat.legacy(mxcompat.data_of(parameter)[0])
        dtype = np.dtype(value.dtype).str
        draw = _Draw(next(_numbers), value.shape, dtype, randomness.scripts_seeds())
        _early[draw] = weakref.ref(parameter), fingerprint(value)


@mxcompat.untracked()
def share_early_draws(group: Group) -> None:
    """For the parameters that no Trainer holds. A collective call."""
    arrays, fingerprints = {}, {}
    for draw, (reference, drawn) in _early.items():
        parameter = reference()
        if parameter and not mxcompat.has_trainer(parameter):
            copies = [mxcompat.legacy(array) for array in mxcompat.data_of(parameter)]
            if copies and fingerprint(copies[0]) == drawn:
                arrays[draw], fingerprints[draw] = copies, drawn
    _early.clear()
    everyones = group.gather_objects(fingerprints)
    common = [draw for draw in everyones[0] if all(draw in found for found in everyones)]
    unequal = [arrays[draw] for draw in common if len({found[draw] for found in everyones}) > 1]
    if unequal:
        firsts = [copies[0] for copies in unequal]
        broadcast_arrays(group, "untrained_weights", firsts, [0] * len(firsts))
        for first, *others in unequal:
            for other in others:
                first.copyto(other)
