"""Keeps the other ranks out of the script's sight.

A script that saw them would divide its data or sum its gradients, on top of what `--split` does.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import NoReturn

from kvstore_hvd import hooks
from kvstore_hvd.comm.library import horovod
from kvstore_hvd.frontends import registry

# MXNet's names for stores that need servers or NCCL.
_DISTRIBUTED_STORES = (
    "dist",
    "dist_async",
    "dist_async_device",
    "dist_device",
    "dist_device_async",
    "dist_device_sync",
    "dist_sync",
    "dist_sync_device",
    "nccl",
)
_REMEDY = (
    "A script that distributes itself needs no --split (nor --replace device or local, which mean "
    "the same). Leave that flag out, or turn off the script's own distributed mode."
)


def replace_stores() -> None:
    """Our store spans only the ranks that the script knows of, so each is rank 0 of 1."""
    for name in _DISTRIBUTED_STORES:
        registry.add_name(name, "Gives the script a store of one worker, with no servers.")


def hide_libraries() -> None:
    """Horovod and MPI are running for us, and must not seem so to the script."""
    _hide_horovod()
    for name in [name for name in sys.modules if name.partition(".")[0] == "mpi4py"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _NoMpi())
    hooks.note("import mpi4py", "Fails, since a script would find the other ranks by it.")


def _hide_horovod() -> None:
    """Many scripts import Horovod and start it only on request, so the import has to work."""
    copy = ModuleType(horovod().__name__)
    vars(copy).update(vars(horovod()), init=_refuse_to_start, is_initialized=lambda: False)
    sys.modules[copy.__name__] = copy
    hooks.assign(sys.modules["horovod"], "mxnet", copy, "Refuses the script's own hvd.init().")


def _refuse_to_start(*_args: object, **_kwargs: object) -> NoReturn:
    raise RuntimeError(f"This script calls hvd.init() under --split. {_REMEDY}")


class _NoMpi:
    """mpi4py starts MPI as it is imported. A script that can do without it catches this error."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "mpi4py":
            raise ImportError(f"This script imports mpi4py under --split. {_REMEDY}", name=name)
