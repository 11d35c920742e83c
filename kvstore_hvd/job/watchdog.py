"""Ends a job that would otherwise hang, and holds finished ranks until all have finished.

A collective that one rank never joins blocks the others for ever, inside MXNet or Horovod, where
no timeout of ours can reach. So each rank counts the collectives that it has started, and about
once a second a thread sends those counts to rank 0 (heartbeat.py). Rank 0 sees who is behind
(plans/stalls.py), warns, and at the timeout ends its process, on which the launcher ends the rest.
A rank whose script has ended can never catch up, so then the job fails at once.

The same messages end a sound job: each rank reports when it has nothing queued, and leaves once
rank 0 has heard that from all.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

import mxnet as mx

from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.job.heartbeat import Heartbeat
from kvstore_hvd.job.lifelines import Lifelines
from kvstore_hvd.plans.stalls import Lag, Phase, Status, explain, find_lags, name_ranks
from kvstore_hvd.process import exits, log

_TICK = 1.0
_ADVICE = "Ending the job. KVSTORE_HVD_TIMEOUT sets how many seconds ranks wait."
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    os.path.dirname(os.path.dirname(__file__)),
)
_walking = threading.Lock()


def warning_time(timeout: float) -> float:
    return min(60.0, timeout / 2)


class Clock:
    """The seconds for which this process has run. A job that is suspended as a whole keeps no rank
    waiting, so that time must not count."""

    def __init__(self) -> None:
        self.now, self._last = 0.0, time.monotonic()

    def tick(self) -> float:
        """Must be called at least once a second."""
        before, self._last = self._last, time.monotonic()
        self.now += min(self._last - before, _TICK)
        return self.now


@contextlib.contextmanager
def deadline(timeout: float) -> Iterator[None]:
    """Guards Horovod's start, before there is any way to hear of the other ranks."""
    text = "Horovod has not started after {:g} s: some rank has not created the store."
    started, clock = threading.Event(), Clock()

    def passes(limit: float) -> bool:
        while not started.wait(_TICK / 2):
            if clock.tick() > limit:
                return True
        return False

    def watch() -> None:
        if passes(warning_time(timeout)):
            log.warning(text.format(warning_time(timeout)))
        if passes(timeout):
            exits.abort(f"{text.format(timeout)}\n{_ADVICE}")

    threading.Thread(target=watch, name="kvstore_hvd", daemon=True).start()
    try:
        yield
    finally:
        started.set()


class Watchdog:
    """One thread carries statuses and another judges them, as a dead link can block the first.
    Both need the GIL, so a third, in C++, ends the process if the judge cannot run."""

    def __init__(
        self,
        collective_log: CollectiveLog,
        hosts: Sequence[str],
        heartbeat: Heartbeat,
        lifelines: Lifelines,
        timeout: float,
    ) -> None:
        self.timeout = timeout
        self._collective_log, self._rank = collective_log, collective_log.rank
        self._heartbeat, self._lifelines = heartbeat, lifelines
        self._clock = Clock()
        self._remote = {
            rank for rank, host in enumerate(hosts) if host != hosts[collective_log.rank]
        }
        self._phase = Phase.RUNNING
        self._in_charge = collective_log.rank == 0
        watched = range(1, len(hosts)) if self._in_charge else range(1)
        self._heard = {rank: (Status(), 0.0) for rank in watched}
        self._lags: dict[Lag, float] = {}
        self._waits: dict[object, float] = {}
        self._broken_at: float | None = None
        self._warned: set[object] = set()
        self._verdict: Status | None = None
        self._failed_at: float | None = None
        self._reported, self._reporting = False, threading.Lock()
        self._released = False
        self._nudge = threading.Event()
        self._over = threading.Event()
        self._threads = [
            threading.Thread(target=self._carry, name="kvstore_hvd", daemon=True),
            threading.Thread(target=self._watch, name="kvstore_hvd judge", daemon=True),
        ]
        self.wind_up()
        for thread in self._threads:
            thread.start()

    def wind_up(self) -> None:
        """The alarm is later than any verdict of another rank's, which says more."""
        exits.set_alarm(
            self.timeout + 5 * _TICK,
            f"Rank {self._rank} has been stuck for {self.timeout:g} s in one call that holds "
            f"Python's GIL.\n{_ADVICE}",
        )

    def finish(self) -> bool:
        """Waits until every rank has ended and has nothing queued.

        Returns False instead if this rank has ended while others need it, which fails the job.
        """
        self._phase = Phase.ENDED
        mx.nd.waitall()
        self._phase = Phase.DRAINED
        self._nudge.set()
        self._join(None)
        if self._released:
            self._heartbeat.close()
        return self._released

    def fail(self, error: BaseException | None) -> None:
        """The script has failed, and has a little time left to clean up."""
        if self._failed_at is None:
            self._failed_at = self._clock.now
        with self._reporting:  # the exit waits for a report that the other thread has begun
            if error is not None and not self._reported:
                self._reported = True
                exits.report(self._collective_log.rank, error)

    def stop(self) -> None:
        self._over.set()
        self._nudge.set()
        self._join(_TICK)

    def _join(self, timeout: float | None) -> None:
        """Drops the threads too: each holds the script's excepthook, which keeps its files open."""
        while self._threads:
            self._threads.pop().join(timeout)

    def _status(self) -> Status:
        phase = self._phase  # read first: the counts of a rank that has ended must be final
        return self._collective_log.status(_place(), phase)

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
                for rank, status in self._heartbeat.news().items():
                    self._heard[rank] = status, self._clock.now
                if self._in_charge:
                    self._obey(self._lead())
                else:
                    self._obey(self._heard[0][0])
                    if told < Phase.DRAINED:  # MPI cannot end with messages unread
                        status = self._status()
                        self._heartbeat.post(status)
                        told = status.phase

    def _lead(self) -> Status:
        statuses = self._statuses()
        drained = all(status.phase == Phase.DRAINED for status in statuses.values())
        word = self._verdict or Status(phase=Phase.RELEASED if drained else Phase.RUNNING)
        self._heartbeat.post(word)
        return word

    def _obey(self, word: Status) -> None:
        if word.phase == Phase.RELEASED:
            self._released = True
            self._over.set()
        elif word.ended_early:
            self.fail(None)
            # The launcher reports the first status that it sees, which should be such a rank's.
            if self._collective_log.rank in word.ended_early and self._phase == Phase.DRAINED:
                self._over.set()

    def _watch(self) -> None:
        while not self._over.wait(_TICK / 2):
            self.wind_up()
            # A hook, a thread or an exit handler may keep a failed script from reaching its end.
            if (error := exits.uncaught_error()) is not None:
                self.fail(error)
            now = self._clock.tick()
            if self._failed_at is not None:
                if now - self._failed_at > exits.GRACE:
                    exits.abort(f"Rank {self._rank} is still running after the job failed.")
                continue
            self._check_lifelines(now)
            self._check_silence(now)
            if self._collective_log.is_excused:
                self._lags, self._waits = {}, {}
            if self._in_charge:
                self._check_lags(now)
            self._check_waits(now)
        exits.set_alarm(0)

    def _check_lifelines(self, now: float) -> None:
        """No rank of a sound job ends before all have left `finish`. A launcher that ends the job
        by itself has a moment to do so, since it names the cause."""
        if dead := self._lifelines.broken():
            self._broken_at = self._broken_at or now
            if now - self._broken_at >= _TICK:
                exits.abort(f"Rank {self._rank} has lost {name_ranks(dead)}, which ends the job.")

    def _check_waits(self, now: float) -> None:
        blocked = self._collective_log.blocked.copy()
        self._waits = {wait: self._waits.get(wait, now) for wait in blocked}
        for wait, since in self._waits.items():
            if now - since > self.timeout + 5 * _TICK:  # later than rank 0's verdict
                self._give_up(
                    f"Rank {self._rank} has waited {self.timeout:g} s for {blocked[wait]}. "
                    "Check the network between the hosts."
                )

    def _give_up(self, text: str) -> NoReturn:
        overdue = self._clock.now - max(warning_time(self.timeout), 3 * _TICK)
        lost = any(
            when < overdue for rank, (_, when) in self._heard.items() if rank in self._remote
        )
        exits.abort(f"{text}\n{_ADVICE}", host_lost=lost)

    def _check_silence(self, now: float) -> None:
        for limit in (self.timeout, warning_time(self.timeout)):
            silent = {
                rank: when
                for rank, (status, when) in self._heard.items()
                if status.phase < Phase.DRAINED and now - when > max(limit, 3 * _TICK)
            }
            if silent:
                text = (
                    f"Rank {self._rank} has heard nothing from {name_ranks(silent)} for "
                    f"{limit:g} s. A process is frozen, or a host or its link is down."
                )
                self._report(text, limit, set(silent.items()))

    def _check_lags(self, now: float) -> None:
        statuses = self._statuses()
        self._lags = {lag: self._lags.get(lag, now) for lag in find_lags(statuses)}
        hopeless = [lag for lag in self._lags if lag.is_hopeless(statuses[lag.rank].phase)]
        if hopeless:
            log.fatal(f"{explain(hopeless, statuses, 0)}\nEnding the job.")
            self._verdict = Status(ended_early=frozenset(lag.rank for lag in hopeless))
            self.fail(None)
            self._nudge.set()
            return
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
            log.warning(text)


def _place() -> str:
    """The line of the user's own code that the main thread is in."""
    # A collection in the midst of this lets that thread run on, and Python 3.11 then follows
    # pointers into frames that are gone.
    with _walking, contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
            gc.disable()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
