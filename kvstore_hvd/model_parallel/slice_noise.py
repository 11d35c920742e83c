"""Tells `randomness` whether a training pass is working on a slice or on a whole array.

Ranks that share sliced layers must draw the same noise for an array that all of them compute, and
each its own for a slice. The functions that lead from one kind to the other, such as `share` and
`add_parts`, switch between the two streams, which is right for any noise along a chain of layers.
But a model may also branch, and go back to a whole array or to a slice that it has set aside. So
from the first slice to the end of the pass, a Dropout block compares its input among the ranks.
"""

from __future__ import annotations

import threading
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat, randomness
from kvstore_hvd.comm.group import Group
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat.autograd import SCOPE, ends_training

_SAMPLE_SIZE = 1024
Sample = tuple[tuple[int, ...], np.ndarray]  # an array's shape, and some of its values


class _Progress(threading.local):
    """What the training pass has come to."""

    group: Group | None = None  # once it has met a slice
    slice: NDArray | None = None  # the latest, until a whole array is made


_pass = _Progress()


def note_slice(group: Group, x: NDArray | None) -> None:
    """From here on each rank of `group` computes its own arrays. `x` is the first, if known."""
    if group.size > 1 and mx.autograd.is_training():
        install()
        _pass.group, _pass.slice = group, x
        randomness.use_slice(group.rank)


def note_whole(group: Group) -> None:
    if _pass.group and _pass.group.ranks == group.ranks:
        _pass.slice = None
        randomness.use_slice(None)


@mxcompat.untracked()
def sample(x: NDArray) -> Sample:
    if not x.size:
        return x.shape, np.zeros(1)
    # An odd step does not keep to one column of an array whose width is a power of two.
    values = mx.nd.slice(x.reshape(-1), (0,), (None,), (x.size // _SAMPLE_SIZE | 1,))
    return x.shape, np.nan_to_num(values.asnumpy().astype("float64"))


def differ(one: Sample, other: Sample) -> bool:
    """By more than a GPU's rounding."""
    return one[0] != other[0] or np.abs(other[1] - one[1]).max() > 1e-3 * np.abs(one[1]).max()


def _is_slice(group: Group, x: NDArray) -> bool:
    latest = x if _pass.slice is None else _pass.slice
    inputs, slices = zip(*group.gather_objects((sample(x), sample(latest))))
    if any(differ(inputs[0], other) for other in inputs):
        return True
    # Slices can be equal too, as they are while all weights have one value.
    are_equal = _pass.slice is not None and not any(differ(slices[0], other) for other in slices)
    return are_equal and inputs[0][0] == slices[0][0]


@hooks.feature("for the first sliced layer")
def install() -> None:
    """Best called before a pass, since `with` has by then looked up how to end its scope."""

    @wrap(mx.gluon.nn.Dropout, "__call__")
    def drop(original: Method, block: object, x: Any, *others: Any) -> Any:
        """Draws the same mask on all ranks for a whole array, and each its own for a slice."""
        group = _pass.group
        if group is None or mxcompat.is_traced(x) or not mx.autograd.is_training():
            return original(block, x, *others)
        with randomness.on_slice(group.rank if _is_slice(group, mxcompat.legacy(x)) else None):
            return original(block, x, *others)

    @wrap(SCOPE, "__exit__")
    def end_pass(original: Method, scope: object, *error: object) -> None:
        """Goes back to the common random numbers when a pass ends."""
        original(scope, *error)
        if _pass.group and ends_training(scope):
            note_whole(_pass.group)
            _pass.group = None
