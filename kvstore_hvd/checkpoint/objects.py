"""The attributes of an optimizer, a scheduler or a loss scaler, whatever they hold.

This extends the trees of trees.py by objects, generators of random numbers and the standard
library's containers. A resumed script builds its objects anew, and may keep references to them. So
a load fills the objects that it finds, and makes one only where the script has none of that class.
What the script sets up and training does not change, such as a function, a file, a logger or the
model, is not saved, and stays as the script has made it.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import enum
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import numpy as np
from mxnet.context import Context
from mxnet.ndarray import NDArray

from kvstore_hvd import portable
from kvstore_hvd.checkpoint import trees
from kvstore_hvd.checkpoint.trees import Array
from kvstore_hvd.optim import settings
from kvstore_hvd.randomness import held

_SET_UP = (
    *("_io", "argparse", "concurrent", "logging", "multiprocessing", "pathlib", "queue"),
    *("socket", "subprocess", "tempfile", "threading", "weakref", "tqdm", "mxboard", "wandb"),
    *("tensorboardX", "torch.utils", "horovod", "mpi4py", "kvstore_hvd", "mxnet.gluon.block"),
    *("mxnet.gluon.data", "mxnet.gluon.parameter", "mxnet.gluon.trainer", "mxnet.context"),
    *("mxnet.device", "mxnet.io", "mxnet.kvstore", "mxnet.module", "mxnet.symbol"),
)
# Their objects are saved as the call that makes them, and a load makes no other call.
_LIBRARIES = ("array", "collections", "datetime", "decimal", "fractions", "random", "numpy.random")
_BUILT_IN = (set, frozenset, complex, range, slice, bytearray, list, dict, tuple)
_MAKERS = {"iter", "reversed", "count", "cycle", "repeat", "chain", "islice", "SimpleNamespace"}
_ABSENT: Any = object()


class Encoder:
    """Makes trees. A value's path says where it was first met, and later trees refer to that."""

    def __init__(
        self, holders: Mapping[str, object], put: Callable[[Array], str], device: Context | None
    ) -> None:
        self._put, self._device = put, device
        # Each value is kept, so that no other can get its id.
        self._seen = {id(holder): (role, holder) for role, holder in holders.items()}

    def attributes(self, holder: object, path: str) -> dict[str, object]:
        found = settings.attributes(holder)
        return {name: self._encode(found[name], f"{path}.{name}") for name in sorted(found)}

    def _encode(self, value: Any, path: str) -> object:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return {"scalar": [value.dtype.str, value.item()]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is tuple:
            return {"tuple": self._items(value, path)}
        if isinstance(value, enum.Enum):
            return {"name": f"{_name(kind)}.{value.name}"}
        if inspect.ismethod(value):
            return {"method": [self._encode(value.__self__, f"{path}.self"), value.__name__]}
        if inspect.isclass(value) or inspect.isfunction(value):
            return {"name": _name(value)}
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        if _comes_from(kind, _SET_UP) and not _comes_from(kind, ("mxnet.optimizer",)):
            return {"set_up": None}
        self._seen[id(value)] = path, value
        if kind is list:
            return self._items(value, path)
        if kind is dict:
            return {"dict": self._pairs(value.items(), path)}
        if isinstance(value, NDArray) and value.context == self._device:
            return {"on_device": trees.encode(value, self._put)}
        if isinstance(value, (NDArray, np.ndarray)):
            with contextlib.suppress(TypeError):
                return trees.encode(value, self._put)
        elif made := self._call(value, path):
            return made
        elif _is_plain_object(value):
            return {"object": [_name(kind), self.attributes(value, path)]}
        elif not isinstance(value, Iterator):
            del self._seen[id(value)]
            return {"set_up": None}
        raise TypeError(
            f"A checkpoint cannot hold the {kind.__name__} in {path}, so a resumed run would lack "
            "it. Keep that state in numbers, numeric arrays, containers or objects of your own."
        )

    def _call(self, value: Any, path: str) -> object:
        try:
            call = portable.generator_call(value) or value.__reduce_ex__(2)
        except Exception:  # pickling refuses in many ways
            return None
        reduced: list[Any] = [*call, None, None, None]
        make, arguments, state, items, pairs = reduced[:5]
        kind = arguments[0] if make is vars(copyreg)["__newobj__"] else make
        if not _may_call(kind):
            return None
        by_new = kind is not make
        if by_new:  # the first argument is the class itself
            arguments = arguments[1:]
        return {
            "call": [
                _name(kind),
                by_new,
                self._items(arguments, f"{path}()"),
                self._encode(state, f"{path}.state"),
                self._items(items or (), path),
                self._pairs(pairs or (), path),
            ]
        }

    def _items(self, items: Any, path: str) -> list[object]:
        return [self._encode(item, f"{path}[{n}]") for n, item in enumerate(items)]

    def _pairs(self, pairs: Any, path: str) -> list[list[object]]:
        return [self._items(pair, f"{path}[{n}]") for n, pair in enumerate(pairs)]


class Decoder:
    """Reads those trees. Unless it `fills`, it changes nothing, and only shows that it could."""

    def __init__(
        self,
        holders: Mapping[str, object],
        get: Callable[[str, str], Array],
        device: Context | None,
        fills: bool,
    ) -> None:
        self._get, self._device, self._fills = get, device, fills
        self._made: dict[str, Any] = dict(holders)
        self._filled = {id(holder): holder for holder in holders.values()}
        self._modules = {kind.__module__ for one in holders.values() for kind in type(one).__mro__}

    def attributes(self, saved: dict[str, object], old: object, path: str) -> dict[str, object]:
        found = {
            name: self._decode(saved[name], getattr(old, name, _ABSENT), f"{path}.{name}")
            for name in sorted(saved)
        }
        return {name: value for name, value in found.items() if value is not _ABSENT}

    def _decode(self, tree: Any, old: Any, path: str) -> Any:
        if isinstance(tree, list):
            target = self._choose(old, [], path)
            target[:] = self._items(tree, old, path)
            return target
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if kind == "set_up":
            return old
        if kind == "same":
            return self._made.get(content, old)
        if kind == "scalar":
            return trees.decode(tree, self._get)
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind == "tuple":
            return tuple(self._items(content, old, path))
        if kind == "name":
            return self._named(content, old, path)
        if kind == "method":
            owner = self._decode(content[0], getattr(old, "__self__", _ABSENT), f"{path}.self")
            return old if owner is _ABSENT else getattr(owner, content[1], old)
        if kind == "dict":
            target = self._choose(old, {}, path)
            _refill(target, self._pairs(content, old, path))
            return target
        if kind == "object":
            of_class = self._named(content[0], type(old), path)
            target = self._choose(old, object.__new__(of_class), path)
            for name, value in self.attributes(content[1], old, path).items():
                object.__setattr__(target, name, value)  # also of a frozen dataclass
            return target
        if kind == "call":
            return self._call(content, old, path)
        return self._array(tree, old, path)

    def _array(self, tree: Any, old: Any, path: str) -> Array:
        new: Any = trees.decode(tree.get("on_device", tree), self._get)
        if "on_device" in tree and self._device:
            new = new.copyto(self._device)
        fits = type(old) is type(new) and (old.shape, old.dtype) == (new.shape, new.dtype)
        is_writable = fits and (isinstance(old, NDArray) or old.flags.writeable)
        target = self._choose(old if is_writable and new.size else _ABSENT, new, path)
        if target is not new and isinstance(new, NDArray):
            new.copyto(target)
        elif target is not new:
            target[...] = new
        return target

    def _call(self, content: list[Any], old: Any, path: str) -> Any:
        name, by_new, arguments, state, items, pairs = content
        make = _find(name) or type(old)
        if _name(make) != name or not _may_call(make):
            raise ValueError(f"{path} was made by {name}, which this script has not defined")
        given = [getattr(old, "default_factory", None)] if isinstance(old, dict) else old
        arguments = self._items(arguments, given, f"{path}()")
        new = make.__new__(make, *arguments) if by_new else make(*arguments)
        can_fill = isinstance(old, (*held.KINDS, set, list, dict, collections.deque))
        same_limit = getattr(old, "maxlen", None) == getattr(new, "maxlen", None)
        has_attributes = not hasattr(new, "__setstate__") and isinstance(state, dict)
        target = self._choose(
            old if same_limit and (can_fill or has_attributes) else _ABSENT, new, path
        )
        state = self._decode(state, dict(getattr(old, "__dict__", {})), f"{path}.state")
        if state is not None and hasattr(target, "__setstate__"):
            target.__setstate__(state)
        elif state:
            vars(target).update(state)
        if isinstance(new, dict):
            _refill(target, [*new.items(), *self._pairs(pairs, old, path)])
        elif isinstance(new, (set, list, collections.deque)):
            _refill(target, [*new, *self._items(items, old, path)])
        return target

    def _named(self, name: str, old: Any, path: str) -> Any:
        if (inspect.isclass(old) or inspect.isfunction(old)) and _name(old) == name:
            return old
        found = _find(name)
        if (
            found is not None and found is old
        ):  # such as NumPy's functions, which are Python's only in some versions
            return old
        # A checkpoint must not be able to have just any function called.
        if isinstance(found, (type, enum.Enum)) or (found and name.split(":")[0] in self._modules):
            return found
        raise ValueError(f"{path} was {name}, which this script has not defined or put there")

    def _choose(self, old: Any, new: Any, path: str) -> Any:
        """The script's own object where that will do, but for one saved value only."""
        if self._fills and type(old) is type(new) and id(old) not in self._filled:
            new = self._filled[id(old)] = old
        self._made[path] = new
        return new

    def _items(self, saved: list[Any], old: Any, path: str) -> list[Any]:
        olds = dict(enumerate(old)) if isinstance(old, (list, tuple, collections.deque)) else {}
        return [self._decode(tree, olds.get(n), f"{path}[{n}]") for n, tree in enumerate(saved)]

    def _pairs(self, saved: list[Any], old: Any, path: str) -> list[tuple[Any, Any]]:
        olds = dict(old) if isinstance(old, dict) else {}
        keys, pairs = dict(enumerate(olds)), []
        for n, (key, value) in enumerate(saved):
            key = self._decode(key, keys.get(n), f"{path}[{n}][0]")
            pairs.append((key, self._decode(value, olds.get(key), f"{path}[{n}][1]")))
        return pairs


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_plain_object(value: object) -> bool:
    """Whether its attributes are all of its state."""
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    new = type(value).__new__
    return has_attributes and (new is object.__new__ or inspect.isfunction(new))


def _may_call(make: Any) -> bool:
    module = getattr(make, "__module__", None) or ""
    if module in ("builtins", "itertools", "types") and make.__name__ in _MAKERS:
        return True
    if inspect.isclass(make):
        return issubclass(make, _BUILT_IN) or _comes_from(make, _LIBRARIES)
    return module == "numpy.random._pickle"


def _comes_from(kind: type, packages: tuple[str, ...]) -> bool:
    modules = [
        f"{base.__module__}." for base in kind.__mro__ if base.__module__ != "collections.abc"
    ]
    return any(module.startswith(f"{package}.") for module in modules for package in packages)


def _name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _find(name: str) -> Any:
    """Only among the modules that the script has imported."""
    module, _, inner = name.partition(":")
    try:
        return functools.reduce(getattr, inner.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return None
