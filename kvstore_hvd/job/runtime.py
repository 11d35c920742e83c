"""Starts Horovod, and gives it the process sets over which subsets of the ranks communicate.

Horovod takes new process sets only if it was started with "dynamic process sets", which slow every
cycle of a job that never needs one. So it starts without them, and is restarted with them when the
first subset is asked for. MPI has to outlive that restart, which is why we start and end it.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mxnet as mx

from kvstore_hvd import hooks
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.library import core, horovod, mpi, process_sets
from kvstore_hvd.comm.process_set import ProcessSet
from kvstore_hvd.plans.stalls import Ranks
from kvstore_hvd.process import tuning

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_DYNAMIC = "HOROVOD_DYNAMIC_PROCESS_SETS"


class NoProcessSetError(RuntimeError):
    """Horovod cannot be given another subset of the ranks."""


class Runtime:
    """Horovod in this process. If the script has started it already, it is used as it is."""

    def __init__(self, comm: Intracomm | None, with_leaders: bool) -> None:
        """`with_leaders` asks for a process set of each host's first rank."""
        self.started_here = not horovod().is_initialized()
        self.stop = core().horovod_shutdown
        self._comm = comm
        self._static_sets: list[Ranks] = []
        if self.started_here:
            if under_mpi():
                _start_mpi()
                self._plan_leaders(with_leaders)
            self._start()
        self._set_ids = {ranks: set_id for set_id, ranks in process_sets().items()}

    def process_set(self, ranks: Ranks) -> ProcessSet | None:
        if len(ranks) > 1 and ranks in self._set_ids:
            return ProcessSet(ranks, self._set_ids[ranks])
        return None

    def add_process_sets(self, world: Group, wanted: set[Ranks]) -> None:
        """All ranks of the job call it, with the same sets."""
        self._set_ids.update({ranks: set_id for set_id, ranks in process_sets().items()})
        for ranks in sorted(wanted - self._set_ids.keys()):
            if len(ranks) > 1:
                self.allow_process_sets(world)
                self._set_ids[ranks] = horovod().add_process_set(list(ranks)).process_set_id

    def allow_process_sets(self, world: Group) -> None:
        """Restarts Horovod with dynamic process sets, unless it has them."""
        if os.environ.get(_DYNAMIC, "0").strip() not in ("", "0"):
            return
        # Horovod crashes on a second start if both of its tunable settings are fixed.
        fixed = {"HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"} <= os.environ.keys()
        if fixed or not self.started_here or _DYNAMIC in os.environ:
            raise NoProcessSetError(
                "Subsets of ranks need Horovod's dynamic process sets. They cannot be turned on "
                "after the script's own hvd.init(), or with HOROVOD_CYCLE_TIME set. "
                f"Start the job with {_DYNAMIC}=1."
            )
        mx.nd.waitall()
        handshake.meet(world, "the first split")
        self.stop()
        os.environ[_DYNAMIC] = "1"
        self._start()

    def _plan_leaders(self, with_leaders: bool) -> None:
        """A set that is added later needs a restart, but each set slows Horovod's cycle."""
        own = socket.gethostname(), with_leaders
        hosts, wishes = zip(*(self._comm or mpi().COMM_WORLD).allgather(own))
        if any(wishes) and 1 < len(set(hosts)) < len(hosts):
            self._static_sets.append(first_of_each_host(range(len(hosts)), hosts))

    def _start(self) -> None:
        with tuning.polite_threads():
            horovod().init(self._comm, [horovod().ProcessSet(r) for r in self._static_sets])


def first_of_each_host(ranks: Sequence[int], hosts: Sequence[str]) -> Ranks:
    return tuple(ranks[hosts.index(host)] for host in dict.fromkeys(hosts))


def under_mpi() -> bool:
    return horovod().mpi_built() and os.environ.get("HOROVOD_CONTROLLER", "").lower() != "gloo"


def _start_mpi() -> None:
    """Horovod ends an MPI that it started itself, which would rule out its restart."""
    if mpi().Is_initialized():
        return
    # Through ctypes, which releases the GIL, and from the very library that Horovod uses.
    core().MPI_Init_thread(None, None, mpi().THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
    if not mpi().Is_initialized():
        raise RuntimeError(
            "mpi4py and Horovod use different MPI libraries. "
            "Run `pip install --force-reinstall --no-binary mpi4py mpi4py`."
        )
    atexit.register(_end_mpi)
    hooks.note("atexit", "Ends the MPI that we have started.")


def _end_mpi() -> None:
    if not mpi().Is_finalized():
        mpi().Finalize()


def leave_mpi_running() -> None:
    """For a process that exits alone. MPI's end would wait for all ranks."""
    atexit.unregister(_end_mpi)
