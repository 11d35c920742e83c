"""The life of Horovod in this process: its start, its process sets and an orderly end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import itertools
import os
import socket
import traceback
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Callable

import mxnet as mx

from kvstore_hvd import randomness
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.library import core, horovod, mpi, process_sets, skip_mpi_finalize
from kvstore_hvd.comm.messenger import Messenger
from kvstore_hvd.comm.process_set import ProcessSet
from kvstore_hvd.job import script_calls, watchdog
from kvstore_hvd.job.heartbeat import GlooHeartbeat, Heartbeat, MpiHeartbeat
from kvstore_hvd.job.lifelines import Lifelines
from kvstore_hvd.job.reports import Reports
from kvstore_hvd.options import DEFAULT_TIMEOUT, Options
from kvstore_hvd.plans.stalls import Ranks
from kvstore_hvd.process import events, exits, launcher, orphans, tuning

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_DYNAMIC = "HOROVOD_DYNAMIC_PROCESS_SETS"
_generation = itertools.count()
running: Job | None = None
_leaving = False  # whether this process skips the clean-up that needs the other ranks
# Collective calls, made once every rank's script has ended well.
last_calls: list[Callable[[Group], None]] = []


def current() -> Job:
    if running is None:
        raise RuntimeError("Horovod has been shut down. Create the store again.")
    return running


def enter(options: Options, comm: Any = None) -> Group:
    """Starts the job if need be, and returns the group of `comm`, or of all ranks."""
    global running
    if comm is not None and not (_under_mpi() and isinstance(comm, mpi().Intracomm) and comm):
        raise TypeError("comm must be an mpi4py communicator, in a job that MPI launched.")
    if running is None:
        running = Job(options.timeout or DEFAULT_TIMEOUT, comm, options.shared_memory)
    if options.timeout and running.watchdog:
        running.watchdog.timeout = options.timeout
        running.watchdog.wind_up()
    running.shares_memory |= options.shared_memory
    if options.log is not None:
        running.collective_log.verbose = options.log
    return running.world if comm is None else running.group_of(comm)


class NoProcessSetError(RuntimeError):
    """Horovod cannot be given another subset of the ranks."""


class Job:
    """Horovod from its start to its shutdown, and the groups of ranks made in between."""

    def __init__(self, timeout: float, comm: Intracomm | None, with_leaders: bool) -> None:
        launcher.check_not_inherited()
        events.send("store")
        orphans.watch()
        hvd, host = horovod(), socket.gethostname()
        self._process = os.getpid()
        self._started_here = not hvd.is_initialized()
        self._init_comm = comm
        self._static_sets: list[Ranks] = []
        if self._started_here:
            tuning.set_defaults(timeout)
            with watchdog.deadline(timeout):
                if _under_mpi():
                    _start_mpi()
                    hosts, wishes = zip(*(comm or mpi().COMM_WORLD).allgather((host, with_leaders)))
                    # A set that is added later needs a restart, but each slows Horovod's cycle.
                    if any(wishes) and 1 < len(set(hosts)) < len(hosts):
                        self._static_sets.append(_leaders(range(len(hosts)), hosts))
                self._start_horovod()
        launcher.check_seen(mpi().COMM_WORLD.size if hvd.mpi_enabled() else hvd.size())
        launcher.claim_rank()
        exits.die_of_crashes()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        self.collective_log = CollectiveLog(hvd.rank())
        self.groups: dict[Ranks, Group] = {}
        self.watchdog: watchdog.Watchdog | None = None
        self.shares_memory = False  # whether any store so far would
        self._set_ids = {ranks: set_id for set_id, ranks in process_sets().items()}
        self._messenger_comm: Intracomm | None = None
        self._hooks = contextlib.ExitStack()

        ranks = tuple(range(hvd.size()))
        self._hosts: Sequence[str] = [host] * len(ranks)  # until the ranks have told each other
        own = host, os.sched_getaffinity(0), mpi().COMM_WORLD.rank if hvd.mpi_enabled() else None
        with watchdog.deadline(timeout):
            self._hosts, cpus, self._mpi_ranks = zip(*self._new_group(ranks).gather_objects(own))
        self.cores = tuning.CoreShare([cpus[rank] for rank in ranks if self._hosts[rank] == host])
        self.cores.apply(mx.cpu())
        if len(ranks) > 1:
            self._guard(timeout)
        self.world = self.group(ranks)
        if len(ranks) > 1:
            randomness.start(hvd.rank(), lambda value: self.world.broadcast_object(value, 0))
        self._reports = Reports(hvd.rank())

        # Every hvd.init() registers a shutdown that runs before MXNet has drained its queue,
        # and one rank's shutdown stops all. All routes to it pass through this entry point.
        self._stop_horovod = core().horovod_shutdown
        setattr(core(), "horovod_shutdown", self._end)  # noqa: B010
        self._hooks.callback(setattr, core(), "horovod_shutdown", self._stop_horovod)

    def group(self, ranks: Ranks) -> Group:
        """A group that this rank is in, and that `add_groups` has made."""
        if ranks not in self.groups:
            self.groups[ranks] = self._new_group(ranks)
        return self.groups[ranks]

    def leaders(self, group: Group) -> Group | None:
        """The first of the group's ranks on each host; None on the others. A collective call."""
        ranks = _leaders(group.ranks, group.hosts)
        # Only the world's can be missing, and then all ranks are here.
        if len(ranks) > 1 and ranks not in self._set_ids:
            self._add([ranks])
        return self.group(ranks) if self.collective_log.rank in ranks else None

    def split(self, parent: Group, color: Hashable) -> Group | None:
        handshake.meet(self.world, "kv.split()")
        choices = self.world.gather_objects((parent.ranks, color))
        same = [rank for rank, choice in enumerate(choices) if choice == (parent.ranks, color)]
        self._add([] if color is None else [tuple(same)])
        return None if color is None else self.group(tuple(same))

    def add_groups(self, what: str, wanted: Iterable[Ranks]) -> None:
        """Horovod needs every rank of the job for this, also those in none of the groups."""
        handshake.meet(self.world, what)
        self._add(wanted)

    def group_of(self, comm: Intracomm) -> Group:
        members = mpi().Group.Translate_ranks(comm.group, None, mpi().COMM_WORLD.group)
        if tuple(members) == self._mpi_ranks:
            return self.world
        ranks = tuple(self._mpi_ranks.index(m) for m in members if m in self._mpi_ranks)
        if len(ranks) != len(members) or list(ranks) != sorted(ranks):
            raise ValueError(
                "Horovod is running already, so comm must hold a subset of its ranks, in order. "
                "Make create(comm=...) the first use of Horovod in the process."
            )
        self.add_groups("create(comm=...)", [ranks])
        return self.group(ranks)

    def _new_group(self, ranks: Ranks) -> Group:
        has_set = len(ranks) > 1 and ranks in self._set_ids
        process_set = ProcessSet(ranks, self._set_ids[ranks]) if has_set else None
        hosts = tuple(self._hosts[rank] for rank in ranks)
        comm, records = self._messenger_comm, self.collective_log
        messenger = Messenger(comm, ranks, records, self.cores.crowded) if comm else None
        return Group(ranks, hosts, records, process_set, messenger)

    def _add(self, wanted: Iterable[Ranks]) -> None:
        everyones = {ranks for own in self.world.gather_objects(list(wanted)) for ranks in own}
        everyones |= {_leaders(ranks, [self._hosts[r] for r in ranks]) for ranks in everyones}
        self._set_ids.update({ranks: set_id for set_id, ranks in process_sets().items()})
        for ranks in sorted(everyones - self._set_ids.keys()):
            if len(ranks) > 1:
                self._allow_process_sets()
                self._set_ids[ranks] = horovod().add_process_set(list(ranks)).process_set_id

    def _allow_process_sets(self) -> None:
        """Restarts Horovod with dynamic process sets, which would slow a job that never splits."""
        if os.environ.get(_DYNAMIC, "0").strip() not in ("", "0"):
            return
        # Horovod crashes on a second start if both of its tunable settings are fixed.
        fixed = {"HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"} <= os.environ.keys()
        if fixed or not self._started_here or _DYNAMIC in os.environ:
            raise NoProcessSetError(
                "Subsets of ranks need Horovod's dynamic process sets. They cannot be turned on "
                "after the script's own hvd.init(), or with HOROVOD_CYCLE_TIME set. "
                f"Start the job with {_DYNAMIC}=1."
            )
        mx.nd.waitall()
        handshake.meet(self.world, "the first split")
        self._stop_horovod()
        os.environ[_DYNAMIC] = "1"
        self._start_horovod()

    def _start_horovod(self) -> None:
        with tuning.polite_threads():
            horovod().init(self._init_comm, [horovod().ProcessSet(r) for r in self._static_sets])

    def _guard(self, timeout: float) -> None:
        rank, size = self.collective_log.rank, len(self._hosts)
        heartbeat: Heartbeat
        if not horovod().mpi_enabled():
            heartbeat = GlooHeartbeat(rank, size, next(_generation))
        elif horovod().mpi_threads_supported():
            world = mpi().COMM_WORLD
            heartbeat = MpiHeartbeat(
                world.Create_group(members := world.group.Incl(self._mpi_ranks))
            )
            self._messenger_comm = world.Create_group(members)
        else:
            raise RuntimeError(
                "This MPI runs without MPI_THREAD_MULTIPLE, so a rank could wait for ever with "
                "nobody to notice. Create the store before anything else starts MPI, use an MPI "
                "that supports threads, or use `horovodrun --gloo`."
            )
        lifelines = Lifelines(self._new_group(tuple(range(size))))
        self._hooks.callback(lifelines.close)
        script_calls.count(self.collective_log, self._hooks)
        self.watchdog = watchdog.Watchdog(
            self.collective_log, self._hosts, heartbeat, lifelines, timeout
        )

    def _end(self) -> None:
        global running, _leaving
        if _leaving:
            return
        if os.getpid() != self._process:  # a forked child has none of Horovod's threads
            _leaving = True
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
            for call in (self._reports.write, *last_calls):
                call(self.world)
            if self.watchdog and not self._started_here:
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
        self._stop_horovod()

    def _leave(self, error: BaseException | None, status: int | None = None) -> None:
        """Lets the process end without the other ranks, with `status` or else the script's own."""
        global running, _leaving
        running, _leaving = None, True
        exits.limit_exit()
        exits.skip_native_cleanup(status)
        skip_mpi_finalize(status or 1)
        if self.watchdog:
            self.watchdog.fail(error)
            self.watchdog.stop()
        elif error is not None:
            exits.report(self.collective_log.rank, error)


def _leaders(ranks: Sequence[int], hosts: Sequence[str]) -> Ranks:
    return tuple(ranks[hosts.index(host)] for host in dict.fromkeys(hosts))


def _under_mpi() -> bool:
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
    atexit.register(lambda: _leaving or mpi().Is_finalized() or mpi().Finalize())
