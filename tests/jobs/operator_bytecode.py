"""Keeps the bytecode of the thousands of functions that MXNet writes and compiles at import.

Python cannot, since each source holds its operator's address in this process. The functions come
out the same as without the cache.
"""

import atexit
import functools
import marshal
import os
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import FunctionType


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "mxnet.base":
            spec = PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec


class Loader(SourceFileLoader):
    def exec_module(self, base):
        super().exec_module(base)
        cache = Cache(Path(base.__spec__.cached).with_suffix(".operators"), base._Null)
        for name in ("_init_op_module", "_init_np_op_module"):
            setattr(base, name, functools.partial(cache.fill_module, getattr(base, name)))


class Cache:
    def __init__(self, file, null):
        self._file, self._null = file, null
        self._known = marshal.loads(file.read_bytes()) if file.exists() else {}
        atexit.register(self._save, len(self._known))

    def fill_module(self, original, *names, make_op_func=None, **more_names):
        """MXNet passes its maker of functions last, by position or by name."""
        if make_op_func is None:
            *names, make_op_func = names
        original(*names, make_op_func=functools.partial(self._make, make_op_func), **more_names)

    def _make(self, make, handle, operator, name):
        key = make.__name__, operator, name
        if key not in self._known:
            made = make(handle, operator, name)
            # The other defaults are None.
            nulls = [value is self._null for value in made.__defaults__ or ()]
            self._known[key] = made.__code__, handle.value, nulls, made.__doc__, made.__module__
            return made
        code, address, nulls, doc, module = self._known[key]
        constants = tuple(handle.value if one == address else one for one in code.co_consts)
        defaults = tuple(self._null if is_null else None for is_null in nulls) or None
        function = FunctionType(code.replace(co_consts=constants), make.__globals__, name, defaults)
        function.__doc__, function.__module__ = doc, module
        return function

    def _save(self, count_before):
        if len(self._known) > count_before:
            self._file.parent.mkdir(exist_ok=True)
            own = self._file.with_suffix(f".{os.getpid()}")
            own.write_bytes(marshal.dumps(self._known))
            own.replace(self._file)
