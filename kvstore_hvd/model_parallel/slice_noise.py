"""Tells `randomness` whether a training pass is working on a slice or on a whole array.

Ranks that share sliced layers must draw the same noise for an array that all of them compute, and
each its own for a slice. The functions that lead from one kind to the other, such as `share` and
`add_parts`, switch between the two streams, which is right for any noise along a chain of layers.
But a model may also branch, and go back to a whole array or to a slice that it has set aside. So
from the first slice to the end of the pass, dropout compares its input among the ranks.

Other noise has no input to tell by. If a rank's own has gone into a whole array, the ranks end with
different losses. So after such noise they compare what they are about to differentiate.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat, randomness
from kvstore_hvd.comm.group import Group
from kvstore_hvd.events import backward_starting
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.model_parallel.samples import differ, is_due, sample
from kvstore_hvd.mxcompat import dropout
from kvstore_hvd.mxcompat.arrays import detached
from kvstore_hvd.mxcompat.autograd import SCOPE, ends_training
from kvstore_hvd.randomness.state import position

ADVICE = (
    "Between a ColumnDense and its RowDense each rank draws its own noise, so draw that for a "
    "whole array before or after them, or by dropout outside any hybridized parent."
)


class _Progress(threading.local):
    """What the training pass has come to."""

    group: Group | None = None  # once it has met a slice
    slice: NDArray | None = None  # the latest, until a whole array is made
    is_checked = False  # whether this is one of the passes that are
    position: object = None  # of the slice's stream, while a checked pass is on it
    has_drawn = False  # from that stream, other than by dropout that knew its input for a slice
    doubted: Group | None = None  # the ranks that will compare their losses


_pass = _Progress()


def note_slice(group: Group, x: NDArray | None) -> None:
    """From here on each rank of `group` computes its own arrays. `x` is the first, if known."""
    if group.size > 1 and mx.autograd.is_training():
        install()
        if _pass.group is None:
            _pass.is_checked = is_due(group.next_number("sliced pass"))
        _look_for_draws()
        _pass.group, _pass.slice = group, x
        randomness.use_slice(group.rank)
        if _pass.is_checked:
            _pass.position = position()


def note_whole(group: Group) -> None:
    if _pass.group and _pass.group.ranks == group.ranks:
        _look_for_draws()
        if _pass.position and any(group.gather_counts(_pass.has_drawn)):
            _pass.doubted = group
        _leave_slice()


def _leave_slice() -> None:
    _pass.slice, _pass.position, _pass.has_drawn = None, None, False
    randomness.use_slice(None)


def _look_for_draws() -> None:
    if _pass.position and _pass.position != position():
        _pass.has_drawn = True


def _is_slice(group: Group, x: NDArray) -> bool | None:
    """None if the values do not tell."""
    latest = x if _pass.slice is None else _pass.slice
    inputs, slices = zip(*group.gather_objects((sample(x), sample(latest))))
    if any(differ(inputs[0], other) for other in inputs):
        return True
    if _pass.slice is None or inputs[0][0] != slices[0][0]:
        return False
    # Slices can be equal too, as they are while all weights have one value. And dropout of ones
    # only makes a mask, which may be meant for either kind.
    are_equal = not any(differ(slices[0], other) for other in slices)
    return None if are_equal or (inputs[0][1] == 1).all() else False


def _drop(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Draws the same mask on all ranks for a whole array, and each its own for a slice."""
    group = _pass.group
    if group is None or not mx.autograd.is_training():
        return original(*args, **kwargs)
    x = next((one for one in (*args, *kwargs.values()) if isinstance(one, NDArray)), None)
    if x is None or mxcompat.is_traced(x):
        return original(*args, **kwargs)
    is_slice = _is_slice(group, mxcompat.legacy(x))
    _look_for_draws()
    _pass.group = None  # a block goes on to call the operator
    try:
        if is_slice is None:
            return original(*args, **kwargs)
        with randomness.on_slice(group.rank if is_slice else None):
            result = original(*args, **kwargs)
    finally:
        _pass.group = group
    if _pass.position:
        _pass.position = position()
    return result


def _compare_losses(heads: Iterable[int], _: bool) -> contextlib.nullcontext[None]:
    group, _pass.doubted = _pass.doubted, None
    if group and not _pass.position:  # a pass that is still on a slice has a loss of its own
        first, *others = group.gather_objects([sample(detached(head)) for head in heads])
        for rank, other in zip(group.ranks[1:], others):
            if any(map(differ, first, other)):
                raise ValueError(
                    f"Ranks {group.ranks[0]} and {rank} share sliced layers, but have different "
                    f"losses after a pass that drew noise between those. {ADVICE} A term of "
                    "the loss that comes from a rank's own slice must go through nn.add_parts."
                )
    return contextlib.nullcontext()


@hooks.feature("for the first sliced layer")
def install() -> None:
    """Best called before a pass, since `with` has by then looked up how to end its scope."""
    wrap(mx.gluon.nn.Dropout, "__call__")(_drop)
    for module, name in dropout.OPERATORS:
        wrap(module, name)(_drop)
    backward_starting.listen(_compare_losses)

    @wrap(SCOPE, "__exit__")
    def end_pass(original: Method, scope: object, *error: object) -> None:
        """Goes back to the common random numbers when a pass ends."""
        original(scope, *error)
        if _pass.group and ends_training(scope):
            if _pass.position:  # it has ended on a slice, and so has a loss of its own
                _pass.doubted = None
            _leave_slice()
            _pass.group = None
