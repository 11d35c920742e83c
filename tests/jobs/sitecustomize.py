"""Takes most of MXNet's import out of the start-up of the tests' many processes."""

import importlib
import sys
from types import ModuleType

import operator_bytecode


class Unimported(ModuleType):
    """Stands for a module until something in it is used."""

    def __getattr__(self, name):
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


# MXNet imports these if it can, and the last one for downloads.
sys.modules.update(scipy=None, sklearn=None, requests=Unimported("requests"))
sys.meta_path.insert(0, operator_bytecode.Finder)
