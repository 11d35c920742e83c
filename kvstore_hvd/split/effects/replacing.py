"""Replaces functions of Python's library, also where a module has kept a reference to one."""

from __future__ import annotations

import functools
import gc
import inspect
import pathlib
import sys
import tempfile
from typing import Any, Callable

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method

_replaced: list[tuple[Method, Method]] = []


class _Builtin:
    """Like the built-in function that it stands for, it does not bind as a method of a class."""

    def __init__(self, function: Method, module: str) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())
        self.__module__ = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__


def replace(owner: Any, *names: str) -> Callable[[Method], None]:
    """Like `hooks.wrap`. `reach_copies` completes it."""

    def install(hook: Method) -> None:
        for name in names:
            original = getattr(owner, name)
            hooks.wrap(owner, name)(hook)
            if inspect.isbuiltin(original):
                setattr(owner, name, _Builtin(getattr(owner, name), owner.__name__))
            if inspect.ismodule(owner):
                _replaced.append((original, getattr(owner, name)))

    return install


def reach_copies() -> None:
    """Such as `io.open`, tarfile's `bltn_open` and NumPy's table of openers."""
    new = {id(original): wrapper for original, wrapper in _replaced}
    spared = [vars(sys.modules[name]) for name in ("posix", "_io")]
    for holder in gc.get_referrers(*(original for original, _ in _replaced)):
        if isinstance(holder, set):  # such as os.supports_dir_fd
            holder.update([new[id(value)] for value in holder if id(value) in new])
        elif isinstance(holder, dict) and not any(holder is one for one in spared):
            if holder.keys() & {"__module__", "__wrapped__"}:  # of a class or a wrapper
                continue
            holder.update({k: new[id(v)] for k, v in list(holder.items()) if id(v) in new})

    # These two classes have bound `os.unlink` and its like. The second ends with Python 3.10.
    for kind in (vars(tempfile)["_TemporaryFileCloser"], vars(pathlib).get("_NormalAccessor")):
        for name, value in list(vars(kind).items()) if kind else []:
            if id(value) in new:
                setattr(kind, name, new[id(value)])
            elif inspect.isfunction(value) and value.__defaults__:
                value.__defaults__ = tuple(new.get(id(one), one) for one in value.__defaults__)
    _replaced.clear()
