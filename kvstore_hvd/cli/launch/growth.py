"""Chooses the hosts of each start, and moves a running job onto more when a script lists them.

MPI can't add ranks to a job. So `preempted` is made true, the script saves and exits, and a new
start resumes. That start is on trial: if it fails early, the job goes back to the hosts it had.
plans/growth.py decides when to grow.
"""

from __future__ import annotations

import math
import sys
import time

from kvstore_hvd.cli.launch.descendants import reap_orphans
from kvstore_hvd.cli.launch.discovery import BadScriptError, Discovery, NoHostsError
from kvstore_hvd.cli.launch.flags import CommandLine
from kvstore_hvd.cli.launch.output import JobState, say
from kvstore_hvd.plans.growth import GrowthPlan, Slots, gained

_HOSTS_SECONDS = 600  # as Horovod's --elastic-timeout
_ASKING_SECONDS = 30  # a request is repeated, since a login may fail


class Growth:
    """Lives through all the starts of a job."""

    def __init__(self, line: CommandLine) -> None:
        self._line, settings = line, line.settings
        self._plan = GrowthPlan(line.least_ranks, line.most_ranks, line.grow_after)
        self.discovery = Discovery(settings.host_discovery_script, settings.slots)
        patience = settings.elastic_timeout
        self._patience = _HOSTS_SECONDS if patience is None else patience
        self._has_listed = False
        self._before: Slots | None = None  # the hosts to go back to, while a start is on trial
        self._startup_seconds = 0.0  # of the latest start whose ranks have met
        self.begin({})

    def await_hosts(self, signals: list[int]) -> Slots | None:
        """For the first start, and for one after a failure. None if there is to be no start."""
        if not self._line.settings.host_discovery_script:
            return self._line.fixed_hosts()
        listed = self._await_list(signals)
        return listed and self._plan.start_on(listed)

    def _await_list(self, signals: list[int]) -> Slots | None:
        """A list with room for the job."""
        deadline = time.monotonic() + self._patience
        while not signals:
            reap_orphans([self.discovery.pid])
            try:
                if (listed := self.discovery.poll()) is not None:
                    if problem := self._line.lack_of_room(listed):
                        raise NoHostsError(problem)
                    self._has_listed = True
                    return listed
            except (NoHostsError, BadScriptError) as error:
                # A script that has worked may print nonsense in the outage that ended the job.
                if isinstance(error, BadScriptError) and not self._has_listed:
                    sys.exit(f"kvstore-hvd launch: {error}.")
                if time.monotonic() > deadline:
                    say(f"{error}, and --elastic-timeout is over.")
                    break
                self._say_once(f"waiting, since {error}.")
                time.sleep(1)
        self.discovery.cancel()
        return None

    def begin(self, hosts: Slots) -> None:
        self._plan.begin()
        self._running = hosts
        self._wanted: Slots | None = None  # by the latest list
        self._asked_for: Slots = {}
        self._began = time.monotonic()
        self._next_look = self._next_request = 0.0
        self._have_ranks_met = False
        self._said = ""

    def is_stuck(self, state: JobState) -> bool:
        """Whether a start on trial is given up. Ranks that have met have the store's timeout."""
        seconds = time.monotonic() - self._began
        if state.have_ranks_met and not self._have_ranks_met:
            self._have_ranks_met, self._startup_seconds = True, seconds
        if self._have_ranks_met or not self._before:
            return False
        if is_late := seconds > self._patience + 2 * self._startup_seconds:
            state.cause = state.cause or f"the ranks have not met in {seconds:.0f} s"
        return is_late

    def should_ask(self, state: JobState) -> bool:
        """Whether to ask the ranks now to save and exit. It is called many times a second."""
        now, ranks = time.monotonic(), sum(self._running.values())
        # The ranks of a smaller store would stop without the others.
        if not self._line.settings.host_discovery_script or ranks not in state.listening_sizes:
            return False
        if ranks >= self._line.most_ranks or self._line.grow_after == math.inf:
            return False
        if now >= self._next_look:
            self._look(now)
        if not self._wanted or state.has_stopped_to_grow or now < self._next_request:
            return False
        if not self._asked_for:
            say(
                f"there is room for {sum(self._wanted.values())} ranks, so the job is asked to "
                "save and exit at its next call of preempted."
            )
        self._asked_for, self._next_request = self._wanted, now + _ASKING_SECONDS
        return True

    def is_new_start_free(self, state: JobState, status: int) -> bool:
        """After a start has ended: whether another is due that uses up no restart."""
        has_failed_early = status and not (state.has_settled or state.has_stopped_to_grow)
        if self._before and not has_failed_early:
            self._plan.worked(self._before, self._running)
        if state.is_preempted or not has_failed_early:
            self._before = None
        return not state.is_preempted and bool(self._before or state.has_stopped_to_grow)

    def next_hosts(self, state: JobState, status: int, signals: list[int]) -> Slots:
        """For that start, by a new list, since hosts may have gone while the job was saving."""
        before, running, self._before = self._before, self._running, None
        if before:
            say(
                f"going back to {sum(before.values())} ranks, since the start with "
                f"{', '.join(gained(before, running))} has ended with {state.ending(status)}"
            )
        elif status:  # which may be the script's way to say that it has not finished
            say(f"the job has stopped with {state.ending(status)}")
        listed = self._await_list(signals) or before or running
        if signals:
            return listed
        if gone := gained(listed, before or running):
            say(f"the list has lost {', '.join(gone)}, so the job starts on what is listed now.")
            return self._plan.start_on(listed)
        if before:
            self._plan.failed(before, running)
            return before
        if gained(listed, self._asked_for):
            self._plan.failed(running, self._asked_for)
            say("the list has changed again, so the job resumes on the hosts that it had.")
            return running
        self._before, grown = running, self._asked_for
        say(
            f"growing from {sum(running.values())} to {sum(grown.values())} ranks, with "
            f"{', '.join(gained(running, grown))}."
        )
        return grown

    def _look(self, now: float) -> None:
        try:
            if (listed := self.discovery.poll()) is None:
                return
            self._wanted = self._plan.see(now, listed, self._running)
        except (NoHostsError, BadScriptError, OSError) as error:
            self._say_once(f"{error}. The job goes on as it is.")
        self._next_look = now + min(max(self._line.grow_after / 4, 0.2), 5)

    def _say_once(self, text: str) -> None:
        if text != self._said:
            self._said = text
            say(text)
