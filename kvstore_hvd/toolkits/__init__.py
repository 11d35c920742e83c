"""Adapts a toolkit that an unmodified script imports under `kvstore-hvd run --replace`.

Each has one file. None of them is a dependency.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# The file and the function that adapt each module, once it has been imported.
_ADAPTERS = {
    "gluonts.mx.context": ("gluonts", "adapt_context"),
    "gluonts.mx.trainer._base": ("gluonts", "adapt_trainer"),
    "gluonts.mx.model.estimator": ("gluonts", "adapt_estimator"),
    "sockeye.train": ("sockeye", "adapt"),
    "gluoncv": ("gluoncv", "adapt"),
}


def watch_imports() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Gives those modules a loader that adapts them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Runs a module, and then its adapter."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        file, function = _ADAPTERS[self.name]
        getattr(importlib.import_module(f"{__name__}.{file}"), function)(module)
