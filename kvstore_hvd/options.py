"""The store's options: an argument wins over KVSTORE_HVD_<OPTION>, which wins over the default."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any, Callable

DEFAULT_TIMEOUT = 1800.0
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH.update(dict.fromkeys(("0", "false", "no", "off"), False))


def _switch(text: str) -> bool | None:
    return _SWITCH.get(text.lower())


def _seconds(text: str) -> float | None:
    return float(text) if 0 < float(text) < math.inf else None


def _at_least(least: int) -> Callable[[str], int | None]:
    return lambda text: int(text) if int(text) >= least else None


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "average": (_switch, "true or false"),
    "timeout": (_seconds, "a positive number of seconds"),
    "bucket_bytes": (_at_least(1), "a positive whole number of bytes"),
    "check_every": (_at_least(0), "a whole number of steps, or 0 for never"),
    "reduce_scatter": (_switch, "true or false"),
    "shared_memory": (_switch, "true or false"),
    "log": (_switch, "true or false"),
}


@dataclass(frozen=True)
class Options:
    """A store's settings, from the keywords of `create` and from the environment."""

    average: bool = False
    check_every: int = 0
    # None: chosen by where the ranks run.
    bucket_bytes: int | None = None
    reduce_scatter: bool | None = None
    shared_memory: bool = True
    # These two belong to the process. None leaves them as an earlier store set them.
    timeout: float | None = None
    log: bool | None = None

    @classmethod
    def read(cls, arguments: dict[str, Any]) -> Options:
        for name in arguments.keys() - _PARSERS.keys():
            raise TypeError(
                f"Unknown option {name!r}. The options are {', '.join(_PARSERS)}, comm."
            )
        values = {}
        for name in _PARSERS:
            variable = f"KVSTORE_HVD_{name.upper()}"
            if arguments.get(name) is not None:
                values[name] = _parse(name, name, str(arguments[name]))
            elif os.environ.get(variable, "").strip():
                values[name] = _parse(name, variable, os.environ[variable])
        return cls(**values)


def switch_variable(variable: str) -> bool | None:
    """An on-or-off variable; None if the user has not set it."""
    text = os.environ.get(variable, "")
    return _parse("average", variable, text) if text.strip() else None


@functools.cache  # MXNet too reads it only once
def is_naive_engine() -> bool:
    """Under this engine each operation, a collective too, blocks until it is done."""
    return os.environ.get("MXNET_ENGINE_TYPE", "").startswith("NaiveEngine")


def _parse(option: str, source: str, text: str) -> Any:
    parser, expected = _PARSERS[option]
    try:
        value = parser(text.strip())
    except ValueError:
        value = None
    if value is None:
        raise ValueError(f"{source} must be {expected}, not {text!r}.")
    return value
