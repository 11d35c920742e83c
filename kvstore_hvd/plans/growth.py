"""Decides when a running job is worth a restart on more hosts, and on which.

A job only ever gains slots here, and only those that have been listed without a break for a while.
So a list that flaps can't make it restart for ever. A host that does not work could: the job would
grow, fail, go back and grow again. Such a host is a *suspect*, and waits longer after each failure.
"""

from __future__ import annotations

from typing import NamedTuple

Slots = dict[str, int]
RETRY_SECONDS = 600  # after a host's first failure, and four times as long after each further one


class _Suspect(NamedTuple):
    failures: int
    good_slots: int  # what the job had there before


def take(slots: Slots, most: int) -> Slots:
    """The first slots of a list."""
    taken: Slots = {}
    for host, count in slots.items():
        if share := min(count, most - sum(taken.values())):
            taken[host] = share
    return taken


def gained(before: Slots, after: Slots) -> Slots:
    more = {host: count - before.get(host, 0) for host, count in after.items()}
    return {host: count for host, count in more.items() if count > 0}


class GrowthPlan:
    """Is told what the list holds and how each start went. It has no clock of its own."""

    def __init__(self, least: int, most: int, steady_seconds: float) -> None:
        self._least, self._most, self._steady_seconds = least, most, steady_seconds
        self._suspects: dict[str, _Suspect] = {}
        self._listed_since: dict[str, list[float]] = {}  # a time for each slot

    def start_on(self, listed: Slots) -> Slots:
        """The slots for a start from nothing. Suspects get ranks only if the job needs them."""
        trusted = dict(listed)
        for host in listed.keys() & self._suspects.keys():
            trusted[host] = min(listed[host], self._suspects[host].good_slots)
        return take(trusted if sum(trusted.values()) >= self._least else listed, self._most)

    def begin(self) -> None:
        """Every wait begins anew with a start, so that the job trains between two restarts."""
        self._listed_since = {}

    def see(self, now: float, listed: Slots, running: Slots) -> Slots | None:
        """The slots that the job should restart on, if any. Those that it has come first."""
        self._listed_since = {
            host: (self._listed_since.get(host, []) + [now] * count)[:count]
            for host, count in listed.items()
        }
        if gained(listed, running):
            return None  # a host that is no longer listed must not get a new start
        steady = {
            host: sum(now - since >= self._wait(host) for since in times)
            for host, times in self._listed_since.items()
        }
        offered = gained(running, steady)
        new = {host: count for host, count in offered.items() if host not in self._suspects}
        if offered and not new:  # one suspect at a time, so that a bad one can't keep others out
            host = min(offered, key=lambda host: self._suspects[host].failures)
            new = {host: offered[host]}
        if not (new := take(new, self._most - sum(running.values()))):
            return None
        return {host: running.get(host, 0) + new.get(host, 0) for host in {**running, **new}}

    def failed(self, before: Slots, after: Slots) -> None:
        for host in gained(before, after):
            failures = self._suspects[host].failures if host in self._suspects else 0
            self._suspects[host] = _Suspect(failures + 1, before.get(host, 0))

    def worked(self, before: Slots, after: Slots) -> None:
        for host in gained(before, after):
            self._suspects.pop(host, None)

    def _wait(self, host: str) -> float:
        if host not in self._suspects:
            return self._steady_seconds
        return self._steady_seconds + RETRY_SECONDS * 4.0 ** (self._suspects[host].failures - 1)
