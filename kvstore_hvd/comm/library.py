"""Horovod and mpi4py, imported on first use so that the plugin loads without them.

Horovod's private names appear only here.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from types import ModuleType

from kvstore_hvd import hooks
from kvstore_hvd.plans.stalls import Ranks

_REMEDY = "Run `kvstore-hvd install` to build it; `kvstore-hvd doctor` says more."
_imported_by_script = False


@functools.cache
def horovod() -> ModuleType:
    # Horovod would load its library into the global scope, and MXNet's with it. A library that the
    # script loads later, such as Pillow's, would then get MXNet's version of libjpeg, and fail.
    reason = "Keeps the symbols of MXNet's library from replacing those of others."
    try:
        with hooks.assigned(ctypes, "RTLD_GLOBAL", ctypes.RTLD_LOCAL, reason):
            import horovod.mxnet as hvd
    except Exception as error:  # a bad build raises ImportError, OSError or Horovod's own class
        raise ImportError(
            f"The Horovod store needs Horovod with its MXNet extension ({error}). {_REMEDY}"
        ) from error
    return hvd


def core() -> ctypes.CDLL:
    """The entry points by which the binding starts and stops Horovod."""
    return horovod().mpi_ops._basics.MPI_LIB_CTYPES  # noqa: SLF001


def operations() -> ctypes.CDLL:
    """The entry points by which the binding queues collectives."""
    return horovod().mpi_ops.MPI_MXNET_LIB_CTYPES


def process_sets() -> dict[int, Ranks]:
    """The ranks of every process set, the script's own too, by its id."""
    found = horovod().mpi_ops._basics._get_process_set_ids_and_ranks()  # noqa: SLF001
    return {set_id: tuple(ranks) for set_id, ranks in found.items()}


@functools.cache
def mpi() -> ModuleType:
    global _imported_by_script
    _imported_by_script = "mpi4py.MPI" in sys.modules
    try:
        import mpi4py

        # The import would start MPI with the GIL held, where no timer could report a stall.
        hooks.assign(mpi4py.rc, "initialize", False, "We start MPI ourselves, under a timer.")
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"Under MPI the Horovod store needs mpi4py ({error}). {_REMEDY}"
        ) from error
    return MPI


def skip_mpi_finalize(status: int) -> None:
    """Where the script has imported mpi4py, that ends MPI at exit, which waits for all ranks."""
    if _imported_by_script:
        from mpi4py.run import set_abort_status

        set_abort_status(status)
