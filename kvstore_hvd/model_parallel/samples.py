"""A few values of an array, by which two that should be equal are compared cheaply."""

from __future__ import annotations

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat

_SIZE = 1024
Sample = tuple[tuple[int, ...], np.ndarray]  # an array's shape, and some of its values


@mxcompat.untracked()
def excerpt(x: NDArray) -> NDArray:
    """It is only queued."""
    if not x.size:
        return mx.nd.zeros(1)
    # An odd step does not keep to one column of an array whose width is a power of two.
    return mx.nd.slice(mxcompat.legacy(x).reshape(-1), (0,), (None,), (x.size // _SIZE | 1,))


def sample(x: NDArray) -> Sample:
    return x.shape, np.nan_to_num(excerpt(x).asnumpy().astype("float64"))


def differ(one: Sample, other: Sample) -> bool:
    """By more than a GPU's rounding."""
    return one[0] != other[0] or np.abs(other[1] - one[1]).max() > 1e-3 * np.abs(one[1]).max()


def is_due(number: int) -> bool:
    """Whether to make this one of a series of checks: the first ones, and later one now and
    then."""
    return number < 32 or number % 97 == 0
