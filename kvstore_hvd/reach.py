"""All that a call can read or change besides its arguments, and the undoing of its changes.

A block may count its calls, keep an array in an attribute, or append one to a list of the script's.
A trial must leave no trace of that, and an array that leaves a split call by such a side door must
be joined like an output. So we walk from the block through its children, its attributes, its hooks
and the globals and closures of the script's own functions, and note what each place holds. The
same walk finds the state of a data set.
"""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import inspect
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.gluon.data import Dataset
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat import blocks
from kvstore_hvd.randomness import held

# Longer containers are data, such as a vocabulary, and would be slow to walk in every call.
LONGEST = 1000
_MOST_SIBLINGS = 64
_ABSENT = object()
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, np.ndarray})
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Entries:
    """A dict, or some of its keys."""

    def __init__(self, holder: Any, keys: Collection[str] | None = None) -> None:
        self.holder, self._keys = holder, keys
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        if self._keys is None:
            return dict(self.holder)
        return {key: self.holder[key] for key in self._keys if key in self.holder}

    def write(self, key: Any, value: Any) -> None:
        self.holder[key] = value

    def has_changed(self) -> bool:
        now, before = self.read().values(), self.before.values()
        return len(now) != len(before) or not all(map(operator.is_, now, before))

    def changes(self) -> dict[Any, Any]:
        now, before = self.read() if self.has_changed() else {}, self.before
        return {key: value for key, value in now.items() if before.get(key, _ABSENT) is not value}

    def undo(self) -> None:
        now = self.read()
        for key in now.keys() - self.before.keys():
            if not isinstance(now[key], types.ModuleType):  # Python would not import it again
                self._remove(key)
        for key, value in self.before.items():
            if now.get(key, _ABSENT) is not value:
                self.write(key, value)

    def _remove(self, key: Any) -> None:
        del self.holder[key]


class _Attributes(_Entries):
    """Some attributes of a class, an object's slots, or a closure's cell."""

    def read(self) -> dict[Any, Any]:
        try:
            found = {key: getattr(self.holder, key, _ABSENT) for key in self._keys or ()}
        except ValueError:  # the cell is empty
            return {}
        return {key: value for key, value in found.items() if value is not _ABSENT}

    def write(self, key: Any, value: Any) -> None:
        setattr(self.holder, key, value)

    def _remove(self, key: Any) -> None:
        delattr(self.holder, key)


class _OwnAttributes(_Entries):
    """Those of a block, without MXNet's own fields."""

    def read(self) -> dict[Any, Any]:
        return blocks.attributes(self.holder)


class _Items(_Entries):
    """A list or a deque. Of a long list, only what is appended."""

    def __init__(self, holder: Any) -> None:
        is_long = len(holder) > LONGEST and isinstance(holder, list)
        self._start = len(holder) if is_long else 0
        super().__init__(holder)

    def read(self) -> dict[Any, Any]:
        items = self.holder[self._start :] if self._start else self.holder
        return dict(enumerate(items, self._start))

    def undo(self) -> None:
        while len(self.holder) > self._start:
            self.holder.pop()
        self.holder.extend(self.before.values())


class Reach:
    """What can be reached from some roots, as it is now."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.blocks: list[Block] = []
        self.parameters: list[Parameter] = []
        self.arrays: list[NDArray] = []  # those that are no Parameter's
        self.places: list[_Entries] = []
        # The switches by which a script may change what a call does.
        self.settings: list[Hashable] = []
        self.seen: dict[int, object] = {}  # which keeps the ids from being used again
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self.generators: list[Any] = []
        self._states: list[Any] = []  # of those
        self._global_states = np.random.get_state(), random.getstate()
        self._waiting = collections.deque(roots)
        while self._waiting:
            value = self._waiting.popleft()
            if type(value) not in _PLAIN and id(value) not in self.seen:
                self._visit(value)

    def undo(self) -> None:
        """Puts back all but the values in arrays, and MXNet's generators."""
        for place in self.places:
            place.undo()
        for found, before in self._sets:
            found.clear()
            found.update(before)
        for generator, state in zip(self.generators, self._states):
            held.set_state(generator, state)
        np.random.set_state(self._global_states[0])
        random.setstate(self._global_states[1])

    def _visit(self, value: Any) -> None:
        if isinstance(value, Parameter):
            self.parameters.append(value)
            self.seen.update((id(array), array) for array in mxcompat.data_of(value))
        elif isinstance(value, NDArray):
            self.arrays.append(value)
        elif isinstance(value, Block):
            self._visit_block(value)
        elif isinstance(value, (list, collections.deque)):
            self._watch(_Items(value), has_settings=False)
        elif isinstance(value, (dict, tuple, set)):
            self._visit_container(value)
        elif isinstance(value, blocks.PARAMETER_DICT):
            self._waiting += value.values()
        elif isinstance(value, types.ModuleType) and _is_scripts(value.__name__):
            self.places.append(_Entries(vars(value)))  # `_visit_modules` walks those that matter
        elif held.is_own_generator(value):
            self.generators.append(value)
            self._states.append(held.state_of(value))
        elif isinstance(value, types.MethodType):
            self._waiting += value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            self._waiting += value.func, value.args, value.keywords
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif self._looks_into(value):
            self._visit_object(value)
        else:
            return
        self.seen[id(value)] = value

    def _looks_into(self, value: object) -> bool:
        return isinstance(value, _NAMESPACES) or _is_scripts(type(value).__module__)

    def _visit_object(self, value: object) -> None:
        self._waiting.append(type(value))
        if hasattr(value, "__dict__") and len(vars(value)) <= LONGEST:
            self._watch(_Entries(vars(value)))
        for kind in (one for one in type(value).__mro__ if vars(one).get("__slots__")):
            slots = [name for name, one in vars(kind).items() if inspect.ismemberdescriptor(one)]
            self._watch(_Attributes(value, slots))

    def _visit_container(self, value: Any) -> None:
        if len(value) > LONGEST:
            return
        if isinstance(value, dict):
            self._watch(_Entries(value))
        elif isinstance(value, set):
            self._sets.append((value, set(value)))
        else:
            self._waiting += value

    def _visit_block(self, block: Block) -> None:
        self.blocks.append(block)
        self.places.append(_Entries(vars(block)))
        own, hooks = blocks.attributes(block).values(), blocks.forward_hooks(block)
        self._waiting += *blocks.children(block), *blocks.held_parameters(block), *hooks
        self.settings.append((len(hooks), blocks.graph_of(block) is None))
        if is_mxnets(block):  # whose own settings cannot matter, unlike a mask or a Lambda's code
            self._waiting += (v for v in own if isinstance(v, (NDArray, list)) or callable(v))
        else:
            self._waiting += *own, type(block)
            self.settings += map(setting_of, own)

    def _visit_class(self, kind: type) -> None:
        if _is_scripts(kind.__module__):
            members = {name: value for name, value in vars(kind).items() if name != "__init__"}
            data = [n for n, v in members.items() if n[:2] != "__" and not hasattr(v, "__get__")]
            self._watch(_Attributes(kind, data))
            functions = (getattr(value, "__func__", value) for value in members.values())
            self._waiting += (one for one in functions if isinstance(one, types.FunctionType))
            self._waiting += kind.__bases__

    def _visit_function(self, function: types.FunctionType) -> None:
        self._waiting.append(vars(function).get("__wrapped__"))
        if _is_scripts(function.__globals__.get("__name__")):
            self._watch(_Entries(function.__globals__, _global_names(function.__code__)))
            self._watch(_Entries(vars(function)))
            self._visit_modules(function)
            for cell in function.__closure__ or ():
                self._watch(_Attributes(cell, ["cell_contents"]))
            self._waiting += function.__defaults__ or ()

    def _visit_modules(self, function: types.FunctionType) -> None:
        """For `state.step` and its like, where `state` is another of the script's modules."""
        names = _all_names(function.__code__)
        waiting: list[Any] = [*map(function.__globals__.get, names), *map(sys.modules.get, names)]
        visited = set()
        for module in waiting:
            is_new = isinstance(module, types.ModuleType) and module not in visited
            if is_new and _is_scripts(module.__name__):
                visited.add(module)
                self._watch(place := _Entries(vars(module), names))
                waiting += place.before.values()

    def _watch(self, place: _Entries, has_settings: bool = True) -> None:
        self.places.append(place)
        self._waiting += place.before.values()
        if has_settings:
            switches = (v for v in place.before.values() if isinstance(v, (int, float)))
            self.settings += map(setting_of, switches)


class DataReach(Reach):
    """For a data set, whose transforms may lie within a library's wrappers."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.has_iterator = False  # whose place cannot be read
        self._siblings: dict[int, int] = {}  # by a value's id
        super().__init__(roots)

    def has_changed(self) -> bool:
        return (
            any(place.has_changed() for place in self.places)
            or any(found != before for found, before in self._sets)
            or pickle.dumps(list(map(held.state_of, self.generators))) != pickle.dumps(self._states)
        )

    def _visit(self, value: Any) -> None:
        """One of very many is data, such as a sentence in one of many documents. To walk all of
        those for each batch would take longer than to load it."""
        siblings, known = self._siblings.get(id(value), 1), len(self._waiting)
        super()._visit(value)
        if isinstance(value, (list, tuple, dict, collections.deque)):
            first = next(iter(value.values() if isinstance(value, dict) else value), None)
            is_data = not (callable(first) or isinstance(first, (Dataset, *held.KINDS)))
            siblings = siblings * len(value) if is_data else 1
        if siblings > _MOST_SIBLINGS:
            while len(self._waiting) > known:
                self._waiting.pop()
        elif siblings > 1:
            for number in range(known, len(self._waiting)):
                self._siblings.setdefault(id(self._waiting[number]), siblings)

    def _watch(self, place: _Entries, has_settings: bool = True) -> None:
        super()._watch(place, has_settings=False)

    def _looks_into(self, value: object) -> bool:
        module = type(value).__module__ or ""
        self.has_iterator |= module in ("builtins", "itertools") and isinstance(value, Iterator)
        is_wrapper = isinstance(value, Dataset) or module.startswith("mxnet.gluon.data")
        return is_wrapper or super()._looks_into(value)

    def _visit_block(self, block: Block) -> None:
        """A transform sets some of MXNet's own fields in its first call, which is no state."""
        self._waiting += *blocks.children(block), type(block)
        self._watch(_OwnAttributes(block))


def setting_of(value: object) -> Hashable:
    """As much of a value as may switch a part of a model on or off."""
    if value is None or isinstance(value, (bool, str)):
        return value
    return bool(value == 0) if isinstance(value, (int, float, np.number)) else type(value).__name__


def is_mxnets(block: Block) -> bool:
    return type(block).__module__.startswith("mxnet.")


@functools.cache
def _is_scripts(module: str | None) -> bool:
    """Whether the module is the user's own, and no installed library."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_known = (module or "").partition(".")[0] in ("mxnet", "numpy", "kvstore_hvd")
    return isinstance(file, str) and not is_known and not file.startswith(_INSTALLED)


@functools.cache
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


@functools.cache
def _all_names(code: types.CodeType) -> tuple[str, ...]:
    """With those of attributes and of imports."""
    inner = (_all_names(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))
