"""The two changes to NumPy 2's scalars that break MXNet: how they print, and how they add."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from _kvstore_hvd_autoload.old_numpy import IS_NUMPY_2

# These pass arguments to MXNet's C++ as text, which they make by `str`.
_WRITE_ARGUMENTS = (
    "mxnet._ctypes.cached_op",
    "mxnet._ctypes.ndarray",
    "mxnet._ctypes.symbol",
    "mxnet.gluon.data._internal",
    "mxnet.io.io",
    "mxnet.symbol.symbol",
)
_TOTALS = "sum_metric", "num_inst", "global_sum_metric", "global_num_inst"


def repair(module: ModuleType) -> None:
    if not IS_NUMPY_2:
        return
    if module.__name__ in _WRITE_ARGUMENTS:
        vars(module)["str"] = _Text
    if module.__name__ in ("mxnet.metric", "mxnet.gluon.metric"):
        module.EvalMetric.__setattr__ = _set_widened


class _LikeStr(type):
    """The same modules also ask `isinstance(value, str)`."""

    def __call__(cls, value: object) -> str:
        return str(_with_bare_numbers(value) if isinstance(value, (tuple, list)) else value)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, str)


class _Text(metaclass=_LikeStr):
    """A `str` that writes a shape as `(3, 4)`, where NumPy 2 gives `(np.int64(3), 4)`."""


class _Bare(str):
    """Text that a tuple prints without quotes."""

    __repr__ = str.__str__


def _with_bare_numbers(value: object) -> object:
    if isinstance(value, (np.number, np.bool_)):
        return _Bare(value)
    if isinstance(value, tuple):
        return tuple(map(_with_bare_numbers, value))
    if isinstance(value, list):
        return list(map(_with_bare_numbers, value))
    return value


def _set_widened(metric: object, name: str, value: Any) -> None:
    """Keeps a metric's totals in 64 bits. In NumPy 2 a Python number plus a float16 is a float16,
    so the total of such a model's losses would stop growing at 2,048."""
    if name in _TOTALS and isinstance(value, np.number):
        value = value + np.int64(0)
    object.__setattr__(metric, name, value)
