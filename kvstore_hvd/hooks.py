"""The register of everything that the plugin changes in MXNet, Horovod and Python.

The KVStore interface is too narrow for what we promise, and MXNet is archived, so we change it from
outside. Every such change is made through this module, which keeps it with its reason for
`kvstore-hvd doctor` to print. A *feature* is a function that makes some of them, once. startup.py
says which features are installed when.

A wrapper is a plain function, not a proxy, since scripts pickle and copy MXNet's functions.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

Method = Callable[..., Any]
Feature = Callable[[], None]


class Hook(NamedTuple):
    """One change."""

    when: str
    target: str
    reason: str


class _Register:
    """What has been changed in this process."""

    def __init__(self) -> None:
        self.hooks: dict[tuple[str, str], Hook] = {}
        self.features: list[Feature] = []
        self.wrappers = weakref.WeakSet[Method]()
        self.when = "on use"  # that of the feature which is being installed
        self.installing = threading.RLock()


_register = _Register()


def listing() -> list[Hook]:
    """The changes so far, oldest first."""
    return list(_register.hooks.values())


def feature(when: str) -> Callable[[Feature], Feature]:
    """Makes a function that installs hooks do so only the first time that it is called."""

    def declare(install: Feature) -> Feature:
        is_installed = False

        @functools.wraps(install)
        def install_once() -> None:
            nonlocal is_installed
            if is_installed:
                return
            with _register.installing:
                if is_installed:  # by another thread, meanwhile
                    return
                with listed_as(when):
                    install()
                is_installed = True

        _register.features.append(install_once)
        return install_once

    return declare


@contextlib.contextmanager
def listed_as(when: str) -> Iterator[None]:
    """Labels the hooks that are made inside. Unlike a feature's, `install_all` leaves them out."""
    outer, _register.when = _register.when, when
    try:
        yield
    finally:
        _register.when = outer


def install_all() -> None:
    """For a listing that is complete."""
    for install in _register.features:
        install()


def wrap(owner: object, *names: str) -> Callable[[Method], None]:
    """Replaces functions by a hook, which gets the original as its first argument. The first
    paragraph of its docstring is the reason."""

    def install(hook: Method) -> None:
        reason = " ".join((inspect.getdoc(hook) or "").partition("\n\n")[0].split())
        for name in names:
            wrap_with(owner, name, functools.partial(_calling, hook), reason)

    return install


def wrap_with(owner: object, name: str, make: Callable[[Method], Method], reason: str) -> None:
    """Replaces a function by what `make` returns for it, which saves a call on a hot path."""
    for holder in [owner, *_subclasses_with_copy(owner, name)]:
        original = getattr(holder, name)
        wrapper = functools.wraps(original)(make(original))
        _register.wrappers.add(wrapper)
        setattr(holder, name, wrapper)
    note(_name(owner, name), reason)


def unwrapped(function: Method) -> Method:
    """What lies beneath our own wrappers."""
    return inspect.unwrap(function, stop=lambda found: found not in _register.wrappers)


def assign(owner: object, name: str, value: object, reason: str) -> None:
    setattr(owner, name, value)
    note(_name(owner, name), reason)


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object, reason: str) -> Iterator[None]:
    """Like `assign`, until the block ends."""
    is_own, before = name in vars(owner), vars(owner).get(name)
    assign(owner, name, value, reason)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def at_fork(reason: str, **handlers: Callable[[], object]) -> None:
    os.register_at_fork(**handlers)
    note("os.fork", reason)


def note(target: str, reason: str) -> None:
    """For a change that has a call of its own, such as an entry in a registry."""
    _register.hooks.setdefault((target, reason), Hook(_register.when, target, reason))


def _calling(hook: Method, original: Method) -> Method:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wrapper


def _subclasses_with_copy(owner: object, name: str) -> list[type]:
    """MXNet's use_np gives a class its own copy of each method that it inherits, so a class that
    is older than a hook would never reach it."""
    family = [owner] if isinstance(owner, type) else []
    for kind in family:
        family += type.__subclasses__(kind)
    stock = inspect.unwrap(getattr(owner, name))
    holders = [kind for kind in dict.fromkeys(family[1:]) if name in vars(kind)]
    return [kind for kind in holders if inspect.unwrap(vars(kind)[name]) is stock]


def _name(owner: Any, name: str) -> str:
    if inspect.ismodule(owner):
        return f"{owner.__name__}.{name}"
    if type(owner).__module__ == "ctypes":
        return f"{name} (C)"
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__name__}.{name}"
