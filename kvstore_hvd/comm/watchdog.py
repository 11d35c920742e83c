"""Ends a job that would otherwise hang, and holds finished ranks until all have finished."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import mxnet as mx
import psutil

from kvstore_hvd.comm.board import Board
from kvstore_hvd.comm.ledger import Ledger
from kvstore_hvd.plans.stalls import Lag, Phase, Status, explain, find_lags, name_ranks

_TICK = 1.0
_ADVICE = "Ending the job. KVSTORE_HVD_TIMEOUT sets how many seconds ranks wait."
_OPEN_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted")
_PEER_LOST = ("Horovod has been shut down", "gloo/transport", " by peer")
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(os.path.dirname(__file__)),
)


def say(text: str) -> None:
    sys.stderr.write(f"kvstore_hvd: {text}\n")
    sys.stderr.flush()


def abort(text: str, host_lost: bool = False) -> NoReturn:
    """Exits without the usual clean-up, which would wait for the other ranks.
    The launcher ends them when it sees the status."""
    try:
        say(text)
        sys.stdout.flush()
        for worker in multiprocessing.active_children():  # a DataLoader's
            worker.kill()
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


def abort_for(rank: int, error: BaseException) -> NoReturn:
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if isinstance(error, mx.MXNetError) and any(sign in str(error) for sign in _PEER_LOST):
        say(f"Rank {rank} has lost another rank. The launcher names the one that ended first.")
        time.sleep(2)  # or this rank could be the one that it names
    abort(f"Rank {rank} failed, which ends the job.\n{trace}")


def warning_time(timeout: float) -> float:
    return min(60.0, timeout / 2)


@contextlib.contextmanager
def deadline(timeout: float) -> Iterator[None]:
    """Guards Horovod's start, before there is any way to hear of the other ranks."""
    text = "Horovod has not started after {:g} s: some rank has not created the store."
    timers = [
        threading.Timer(warning_time(timeout), say, [text.format(warning_time(timeout))]),
        threading.Timer(timeout, abort, [f"{text.format(timeout)}\n{_ADVICE}"]),
    ]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()


class Watchdog:
    """One thread carries statuses and another judges them, as a dead link can block the first."""

    def __init__(self, ledger: Ledger, hosts: list[str], board: Board, timeout: float) -> None:
        self.timeout = timeout
        self._ledger = ledger
        self._board = board
        self._remote = {rank for rank, host in enumerate(hosts) if host != hosts[ledger.rank]}
        self._phase = Phase.RUNNING
        self._in_charge = ledger.rank == 0
        watched = range(1, len(hosts)) if self._in_charge else range(1)
        self._heard = {rank: (Status(), time.monotonic()) for rank in watched}
        self._lags: dict[Lag, float] = {}
        self._warned: set[object] = set()
        self._nudge = threading.Event()
        self._over = threading.Event()
        self._courier = threading.Thread(target=self._carry, name="kvstore_hvd", daemon=True)
        self._courier.start()
        threading.Thread(target=self._watch, name="kvstore_hvd judge", daemon=True).start()

    def finish(self) -> None:
        """Returns when every rank has ended and has nothing queued."""
        self._phase = Phase.ENDED
        mx.nd.waitall()
        self._phase = Phase.DRAINED
        self._nudge.set()
        self._courier.join()
        self._board.close()

    def _status(self) -> Status:
        phase = self._phase  # read first: the counts of a rank that has ended must be final
        return Status(self._ledger.counts(), dict(self._ledger.occasions), _place(), phase)

    def _statuses(self) -> dict[int, Status]:
        return {0: self._status(), **{rank: heard[0] for rank, heard in self._heard.items()}}

    def _carry(self) -> None:
        told, pause = Phase.RUNNING, _TICK
        while not self._over.is_set():
            if self._nudge.wait(pause):
                self._nudge.clear()
                pause = 0.005  # the others usually end at the same moment
            pause = min(_TICK, pause * 1.3)
            # A link that fails shows as silence, which the other thread reports.
            with contextlib.suppress(RuntimeError, OSError):
                for rank, status in self._board.news().items():
                    self._heard[rank] = status, time.monotonic()
                if self._in_charge:
                    self._lead()
                elif self._heard[0][0].phase == Phase.RELEASED:
                    self._over.set()
                elif told < Phase.DRAINED:  # MPI cannot end with messages unread
                    status = self._status()
                    self._board.post(status)
                    told = status.phase

    def _lead(self) -> None:
        statuses = self._statuses()
        drained = all(status.phase == Phase.DRAINED for status in statuses.values())
        self._board.post(Status(phase=Phase.RELEASED if drained else Phase.RUNNING))
        if drained:
            self._over.set()

    def _watch(self) -> None:
        while not self._over.wait(_TICK / 2):
            now = time.monotonic()
            self._check_silence(now)
            if self._in_charge:
                self._check_lags(now)
            blocked = self._ledger.blocked
            # Later than rank 0's verdict, which says more.
            if blocked and now - blocked[1] > self.timeout + 5 * _TICK:
                self._give_up(
                    f"Rank {self._ledger.rank} has waited {self.timeout:g} s for {blocked[0]}. "
                    "Check the network between the hosts."
                )

    def _give_up(self, text: str) -> NoReturn:
        overdue = time.monotonic() - max(warning_time(self.timeout), 3 * _TICK)
        lost = any(
            when < overdue for rank, (_, when) in self._heard.items() if rank in self._remote
        )
        abort(f"{text}\n{_ADVICE}", host_lost=lost)

    def _check_silence(self, now: float) -> None:
        for limit in (self.timeout, warning_time(self.timeout)):
            silent = {
                rank: when
                for rank, (status, when) in self._heard.items()
                if status.phase < Phase.DRAINED and now - when > max(limit, 3 * _TICK)
            }
            if silent:
                text = (
                    f"Rank {self._ledger.rank} has heard nothing from {name_ranks(silent)} for "
                    f"{limit:g} s. A process is frozen, or a host or its link is down."
                )
                self._report(text, limit, set(silent.items()))

    def _check_lags(self, now: float) -> None:
        statuses = self._statuses()
        self._lags = {lag: self._lags.get(lag, now) for lag in find_lags(statuses)}
        hopeless = [lag for lag in self._lags if statuses[lag.rank].phase > Phase.RUNNING]
        if hopeless:
            abort(f"{explain(hopeless, statuses, 0)}\nEnding the job.")
        # A silent rank's counts are old, and its silence is the better explanation.
        silent = {rank for rank, (_, when) in self._heard.items() if now - when > 2 * _TICK}
        for limit in (self.timeout, warning_time(self.timeout)):
            late = {lag.rank for lag, since in self._lags.items() if now - since > limit} - silent
            if late:
                lags = {lag for lag in self._lags if lag.rank in late}
                self._report(explain(lags, statuses, limit), limit, set(lags))

    def _report(self, text: str, limit: float, causes: set[object]) -> None:
        if limit == self.timeout:
            self._give_up(text)
        if not causes <= self._warned:
            self._warned |= causes
            say(text)


def _place() -> str:
    """The line of the user's own code that the main thread is in."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
