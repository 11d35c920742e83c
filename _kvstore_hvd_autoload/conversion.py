"""Lets NumPy take an NDArray, as in `np.all(a == b)`.

NumPy reads an NDArray as nested sequences, and never reaches a number, since an element of one is
again an array. Until 1.23 it stopped at some depth, and most functions worked. From 1.24 on it
raises, and `np.array_equal` then silently says False. So there the class gets an `__array__`.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import numpy as np


def repair(module: ModuleType) -> None:
    if np.lib.NumpyVersion(np.__version__) < "1.24.0":
        return
    if module.__name__ == "mxnet.ndarray.ndarray":
        module.NDArray.__array__ = _to_numpy
    if module.__name__ == "mxnet.numpy.multiarray":
        module.ndarray.__array__ = property()  # hides it from a subclass whose elements are numbers


def _to_numpy(array: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError("An NDArray becomes one of NumPy's arrays only by a copy.")
    # These two have no gradient to lose, and would take any error for a difference.
    compares = sys._getframe(1).f_code.co_name in ("array_equal", "array_equiv")
    if sys.modules["mxnet.autograd"].is_recording() and not compares:
        raise TypeError(
            "NumPy was given an NDArray inside autograd.record(), and would lose its gradient. Use "
            "MXNet's function, such as mx.nd.add_n for np.sum, or call asnumpy() first."
        )
    return np.asarray(array.asnumpy(), dtype)
