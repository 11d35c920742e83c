"""MXNet's view of NumPy: the installed one, and the names that it has lost since 1.19."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

import numpy as np

IS_NUMPY_2 = np.lib.NumpyVersion(np.__version__).major >= 2
_CONSTANTS = {
    **dict.fromkeys(("Inf", "PINF"), np.inf),
    **dict.fromkeys(("NaN", "NAN"), np.nan),
    "NINF": -np.inf,
    "PZERO": 0.0,
    "NZERO": -0.0,
}
_RENAMED = {
    "alltrue": "all",
    "product": "prod",
    "round_": "round",
    "sometrue": "any",
    "trapz": "trapezoid",
}
_FINANCIAL = "mirr", "npv", "pmt", "ppmt", "pv", "rate"


def give_to(module: ModuleType) -> None:
    names = vars(module)
    for name in [name for name, value in names.items() if value is np]:
        names[name] = view
    if module.__name__ == "mxnet.recordio":
        # NumPy 2.3 has dropped the arrays' `tostring`, and no view can give a method back.
        for function in (module.pack, module.pack_img):
            used = ["tobytes" if one == "tostring" else one for one in function.__code__.co_names]
            function.__code__ = function.__code__.replace(co_names=tuple(used))


def _renamed(old: str, new: str) -> Callable[..., Any]:
    """Not the new function itself, since MXNet keeps its own version of each by its identity."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(np, new)(*args, **kwargs)

    call.__name__, call.__doc__ = old, f"The old name of `{new}`."
    return call


def _financial(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        """It has moved to the package numpy-financial."""
        raise RuntimeError(f"NumPy has no `{name}` since 1.20. Use the package numpy-financial.")

    return call


def _in1d(ar1: Any, ar2: Any, *args: Any, **kwargs: Any) -> Any:
    """Whether each element of the flattened `ar1` is in `ar2`."""
    return np.isin(ar1, ar2, *args, **kwargs).reshape(-1)


def _msort(a: Any) -> Any:
    """A copy that is sorted along the first axis."""
    return np.sort(a, axis=0)


def _make_view() -> ModuleType:
    made = ModuleType("numpy")
    names = vars(made)
    names.update(_CONSTANTS, in1d=_in1d, msort=_msort)
    names.update({old: _renamed(old, new) for old, new in _RENAMED.items()})
    names.update({name: _financial(name) for name in _FINANCIAL})
    names.update(vars(np))
    # NumPy 2 has a `bool` again, but it is no longer Python's.
    names.update(bool=bool, int=int, compat=SimpleNamespace(basestring=str))
    if IS_NUMPY_2:  # MXNet wants only normalize_axis_tuple from there
        names["core"] = SimpleNamespace(numeric=importlib.import_module("numpy.lib.array_utils"))
    names["__getattr__"] = functools.partial(getattr, np)  # NumPy loads some parts on demand
    return made


view = _make_view()
