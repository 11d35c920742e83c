"""How a process leaves a job that has failed. The launcher ends the other ranks when it sees that.

The exit handlers of MXNet, Horovod and MPI would wait for those ranks, so they are skipped. Where
the script has ended, the rest of Python's exit runs as always: handlers, files and the status.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from typing import NoReturn

import mxnet as mx
import psutil

from kvstore_hvd import hooks
from kvstore_hvd.mxcompat.c_api import LIB, SHUTDOWN_HOOK
from kvstore_hvd.native.library import library
from kvstore_hvd.process import log

# The seconds that a failed script has for its hooks, threads and exit handlers.
GRACE = 10.0
_OPEN_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted")


def uncaught_error() -> BaseException | None:
    """The exception that has ended the script, seen without a hook.

    Test runners and prompts leave errors that they have handled in the same place.
    """
    trace = getattr(sys, "last_traceback", None)
    if trace is None or hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    frame = trace.tb_frame
    outermost = not frame.f_back and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return getattr(sys, "last_value", None) if outermost else None


def report(rank: int, error: BaseException) -> None:
    """The launcher names the rank that ends first. The death of another rank reaches this one as
    an MXNetError like any other, so after any MXNetError this one lets the others go first."""
    summary = "".join(traceback.format_exception_only(type(error), error)).rstrip()
    log.fatal(f"Rank {rank} failed, which ends the job.\n{summary}")
    if isinstance(error, mx.MXNetError):
        log.ending("If another rank has caused this error, the launcher names it below.")
        time.sleep(2)


def skip_native_cleanup(status: int | None = None) -> None:
    """The process will end right after Python has, with `status` or else with the script's own."""
    atexit.unregister(SHUTDOWN_HOOK)
    hooks.note("atexit", "Skips the handlers that would wait for the ranks of a failed job.")
    libc = ctypes.CDLL(None)
    # The handler that is registered last runs first. on_exit passes the status on to it.
    if status is None:
        libc.on_exit(libc["_exit"], None)
    else:
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)


def die_of_crashes() -> None:
    """A segmentation fault then prints Python's stack, and ends the process at once."""
    library().kvstore_hvd_die_of_crashes(LIB.MXGetVersion)
    hooks.note("SIGSEGV, SIGBUS, SIGFPE", "MXNet's handler of a crash may wait for ever.")
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)


def set_alarm(seconds: float, text: str = "") -> None:
    """Unless this is called again in time, the process ends, GIL or not. Zero seconds are never."""
    library().kvstore_hvd_set_alarm(ctypes.c_double(seconds), f"kvstore_hvd: {text}\n".encode())


def limit_exit() -> None:
    """This timer needs no GIL, so it also ends a Python that is stuck in its own shutdown."""
    faulthandler.dump_traceback_later(GRACE + 2, exit=True, file=2)


def abort(text: str, host_lost: bool = False) -> NoReturn:
    """Ends the process at once, from any thread."""
    try:
        limit_exit()
        log.fatal(text)
        for worker in multiprocessing.active_children():  # a DataLoader's
            worker.kill()
        sys.stdout.flush()
        if host_lost:
            _hurry_open_mpi()
    finally:
        os._exit(1)


def _hurry_open_mpi() -> None:
    """Its launcher would wait for the lost host until TCP gives up, a quarter of an hour later.
    Three signals in a row are its own way to be told not to."""
    ancestors = psutil.Process().parents()
    launcher = next((one for one in ancestors if one.name().startswith(_OPEN_MPI_LAUNCHERS)), None)
    if launcher:
        time.sleep(0.5)  # it has our message to pass on
        for _ in range(3):
            launcher.terminate()
            time.sleep(0.01)
        time.sleep(1)
        launcher.kill()  # under `kvstore-hvd launch`, it does not hear those signals
