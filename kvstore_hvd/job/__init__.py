"""The life of the job in this process, from the first store to the exit.

The first store starts Horovod (runtime.py), makes the group of all ranks (groups.py) and starts the
watchdog. The end is the subtle part, since one rank's shutdown of Horovod stops it on all. So a
rank whose script has ended well waits for the others first. A rank whose script has failed must
not wait for anybody: it skips every clean-up that needs the others, and the launcher ends them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import mxnet as mx

from kvstore_hvd import hooks, randomness
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.library import core, horovod, mpi, skip_mpi_finalize
from kvstore_hvd.comm.messenger import Messenger
from kvstore_hvd.events import job_ending
from kvstore_hvd.job import network, script_calls, watchdog
from kvstore_hvd.job.groups import Groups
from kvstore_hvd.job.heartbeat import GlooHeartbeat, Heartbeat, MpiHeartbeat
from kvstore_hvd.job.lifelines import Lifelines
from kvstore_hvd.job.reports import Reports
from kvstore_hvd.job.runtime import Runtime, leave_mpi_running, under_mpi
from kvstore_hvd.options import DEFAULT_TIMEOUT, Options
from kvstore_hvd.plans.stalls import Ranks
from kvstore_hvd.process import events, exits, launcher, orphans, tuning

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_generation = itertools.count()
running: Job | None = None


def current() -> Job:
    if running is None:
        raise RuntimeError("Horovod has been shut down. Create the store again.")
    return running


def steps() -> int:
    """Those that all Trainers and Modules of this rank have taken."""
    return running.collective_log.steps if running else 0


def enter(options: Options, comm: Any = None, is_hidden: bool = False) -> Group:
    """Starts the job if need be, and returns the group of `comm`, or of all ranks that the script
    knows of. In a job that was started with `is_hidden`, that is this rank alone."""
    global running
    if comm is not None and not (under_mpi() and isinstance(comm, mpi().Intracomm) and comm):
        raise TypeError("comm must be an mpi4py communicator, in a job that MPI launched.")
    if running is None:
        running = Job(options.timeout or DEFAULT_TIMEOUT, comm, options.shared_memory, is_hidden)
    if options.timeout and running.watchdog:
        running.watchdog.timeout = options.timeout
        running.watchdog.wind_up()
    running.shares_memory |= options.shared_memory
    if options.log is not None:
        running.collective_log.verbose = options.log
    return running.visible if comm is None else running.groups.of_communicator(comm)


class Job:
    """Brings the job's parts up in order, and takes them down."""

    def __init__(
        self, timeout: float, comm: Intracomm | None, with_leaders: bool, is_hidden: bool
    ) -> None:
        launcher.check_not_inherited()
        events.send("store")
        orphans.watch()
        hvd = horovod()
        if not hvd.is_initialized():
            tuning.set_defaults(timeout)
        with watchdog.deadline(timeout):
            self.runtime = Runtime(comm, with_leaders)
        launcher.check_seen(mpi().COMM_WORLD.size if hvd.mpi_enabled() else hvd.size())
        launcher.claim_rank()
        exits.die_of_crashes()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        self.collective_log = CollectiveLog(hvd.rank())
        self.watchdog: watchdog.Watchdog | None = None
        self.shares_memory = False  # whether any store so far would
        self._process = os.getpid()
        self._has_left = False  # whether this process skips the clean-up that needs other ranks
        self._hooks = contextlib.ExitStack()

        with watchdog.deadline(timeout):
            hosts, allowances, mpi_ranks = self._introduce_ranks()
        events.send("met")
        neighbours = [one for one, host in zip(allowances, hosts) if host == hosts[hvd.rank()]]
        self.cores = tuning.CoreShare(allowances[hvd.rank()], neighbours)
        self.cores.apply(mx.cpu())
        self._messenger_comm = _new_communicator(mpi_ranks)
        self.groups = Groups(self.runtime, self.collective_log, hosts, mpi_ranks, self._messenger)
        self.world = self.visible = self.groups.world
        if is_hidden:
            self.visible = self.groups.get((self.world.rank,))
            launcher.hide_ranks()
        if self.world.size > 1:
            self._start_watchdog(timeout, _new_communicator(mpi_ranks))
        self.round_trip = 0.0 if self.world.one_host else network.connect(self.world)
        if self.visible.size > 1:
            randomness.start(hvd.rank(), lambda value: self.world.broadcast_object(value, 0))
        self._reports = Reports(hvd.rank())

        # Every hvd.init() registers a shutdown that runs before MXNet has drained its queue,
        # and one rank's shutdown stops all. All routes to it pass through this entry point.
        reason = "Ends the job in order, once all ranks have finished."
        self._hooks.enter_context(hooks.assigned(core(), "horovod_shutdown", self._end, reason))

    def _introduce_ranks(self) -> Iterable[tuple[Any, ...]]:
        """The ranks' hosts, the CPUs that they may use, and their ranks in MPI's world."""
        ranks, host = tuple(range(horovod().size())), socket.gethostname()
        mpi_rank = mpi().COMM_WORLD.rank if horovod().mpi_enabled() else None
        process_set = self.runtime.process_set(ranks)
        world = Group(ranks, (host,) * len(ranks), self.collective_log, process_set)
        return zip(*world.gather_objects((host, tuning.Allowance.own(), mpi_rank)))

    def _messenger(self, ranks: Ranks) -> Messenger | None:
        if self._messenger_comm is None:
            return None
        return Messenger(self._messenger_comm, ranks, self.collective_log, self.cores.crowded)

    def _start_watchdog(self, timeout: float, comm: Intracomm | None) -> None:
        heartbeat: Heartbeat
        if comm is None:
            heartbeat = GlooHeartbeat(self.world.rank, self.world.size, next(_generation))
        else:
            heartbeat = MpiHeartbeat(comm)
        lifelines = Lifelines(self.world)
        self._hooks.callback(lifelines.close)
        script_calls.count(self.collective_log, self._hooks)
        self.watchdog = watchdog.Watchdog(
            self.collective_log, self.world.hosts, heartbeat, lifelines, timeout
        )

    def _end(self) -> None:
        global running
        if self._has_left:
            return
        if os.getpid() != self._process:  # a forked child has none of Horovod's threads
            self._has_left = True
            leave_mpi_running()
            exits.skip_native_cleanup()
            return
        if self.world.size > 1 and (uncaught := exits.uncaught_error()) is not None:
            self._leave(uncaught)
            return
        try:
            if self.watchdog and not self.watchdog.finish():
                self._leave(None)
                return
            mx.nd.waitall()
            self._reports.write(self.world)
            job_ending.emit(self.world)
            if self.watchdog and not self.runtime.started_here:
                # Horovod ends its own MPI on all ranks as soon as one shuts down, even under a
                # thread that still uses it.
                self.world.allreduce(done := mx.nd.zeros(1, mx.cpu()), "end")
                done.wait_to_read()
        except BaseException as error:
            traceback.print_exc()
            # A signal handler may ask for a status. Python ignores that in an exit handler.
            asked = error.code if isinstance(error, SystemExit) else None
            self._leave(error, asked if asked and isinstance(asked, int) else 1)
            return
        running = None
        self._hooks.close()
        self.runtime.stop()

    def _leave(self, error: BaseException | None, status: int | None = None) -> None:
        """Lets the process end without the other ranks, with `status` or else the script's own."""
        global running
        running, self._has_left = None, True
        leave_mpi_running()
        exits.limit_exit()
        exits.skip_native_cleanup(status)
        skip_mpi_finalize(status or 1)
        if self.watchdog:
            self.watchdog.fail(error)
            self.watchdog.stop()
        elif error is not None:
            exits.report(self.collective_log.rank, error)


def _new_communicator(mpi_ranks: Ranks) -> Intracomm | None:
    """One of our own over the job's ranks. None under Gloo, and in a job of one rank."""
    if len(mpi_ranks) == 1 or not horovod().mpi_enabled():
        return None
    if not horovod().mpi_threads_supported():
        raise RuntimeError(
            "This MPI runs without MPI_THREAD_MULTIPLE, so a rank could wait for ever with "
            "nobody to notice. Create the store before anything else starts MPI, use an MPI "
            "that supports threads, or use `horovodrun --gloo`."
        )
    world = mpi().COMM_WORLD
    return world.Create_group(world.group.Incl(mpi_ranks))
