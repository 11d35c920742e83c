"""NumPy's objects as calls that every version of NumPy can repeat.

A pickle or a checkpoint holds an object as the call that makes it, which `__reduce__` names. NumPy
2 names modules that 1.23 lacks, and has changed its generators' calls twice. Every version still
accepts the forms that are given here, so a job can resume in an older or a newer environment.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np


def generator_call(value: object) -> tuple[Any, ...] | None:
    """The function, its arguments and the state, if this is one of NumPy's own generators."""
    state: Any
    if type(value) is np.random.Generator:
        state = value.bit_generator.state
    elif type(value) is np.random.RandomState:
        state = value.get_state(legacy=False)
    elif isinstance(value, np.random.BitGenerator):
        state = value.state
    else:
        return None
    algorithm = state["bit_generator"]
    if not hasattr(np.random, algorithm):
        return None
    return value.__reduce__()[0], (algorithm,), state


def call(value: object) -> tuple[Any, ...] | None:
    """The same for arrays and scalars too."""
    if type(value) is np.ndarray:
        return np.ndarray, (0,), value.__reduce__()[2]
    if isinstance(value, np.generic):
        return operator.getitem, (np.asarray(value), ())
    return generator_call(value)
