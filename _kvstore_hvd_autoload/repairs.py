"""What MXNet's modules need on a NumPy or a Python that is newer than they are.

MXNet is archived, and was written for NumPy 1.19 and Python 3.8. Its files stay as they are, and so
do the `numpy` and the `sys.modules` that a script sees. Each repair changes only what a name means
inside one of MXNet's own modules or classes.
"""

from __future__ import annotations

import builtins
import re
import shutil
from types import ModuleType, SimpleNamespace
from typing import Any

# These use what is gone while they are being run, so it is too late to repair them afterwards.
_NEED_OLD_IMPORTS = (
    "horovod.runner.js_run",
    "mxnet.gluon.contrib.estimator.event_handler",
    "mxnet.numpy.fallback",
    "mxnet.numpy.utils",
    "mxnet.numpy_dispatch_protocol",
    "mxnet.numpy_op_fallback",
)


def before(module: ModuleType) -> None:
    if module.__name__ in _NEED_OLD_IMPORTS:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _old_import}


def after(module: ModuleType) -> None:
    if module.__name__.startswith("mxnet."):
        from _kvstore_hvd_autoload import conversion, old_numpy, scalars

        old_numpy.give_to(module)
        scalars.repair(module)
        conversion.repair(module)


def _old_import(name: str, *arguments: Any) -> object:
    if name == "numpy":
        from _kvstore_hvd_autoload import old_numpy

        return old_numpy.view
    # Python 3.12 has no distutils. The copy in setuptools may be missing, and is slow to import.
    if name == "distutils.version":
        return SimpleNamespace(LooseVersion=_version, StrictVersion=_version)
    if name == "distutils.spawn":
        return SimpleNamespace(find_executable=shutil.which)
    return builtins.__import__(name, *arguments)


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
