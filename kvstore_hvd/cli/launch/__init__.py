"""`kvstore-hvd launch`: a loop around horovodrun."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from kvstore_hvd.cli.launch.attempt import Attempt
from kvstore_hvd.cli.launch.descendants import adopt_orphans
from kvstore_hvd.cli.launch.flags import CommandLine
from kvstore_hvd.cli.launch.growth import Growth
from kvstore_hvd.cli.launch.output import say


def launch(words: Sequence[str]) -> int:
    """Returns the exit status of the last start."""
    line = CommandLine.read(words)
    adopt_orphans()
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda received, _: signals.append(received))
    first_cause, status, restarts = "", 1, 0
    growth = Growth(line)
    hosts = growth.await_hosts(signals)
    while hosts is not None and not signals:
        attempt = Attempt(line, hosts, growth)
        status = attempt.follow(signals)
        if signals or attempt.state.is_preempted:
            how = "interrupted" if signal.SIGINT in signals else "preempted"
            by = f" by {signal.Signals(signals[0]).name}" if signals else ""
            say(f"the job was {how}{by}, and has ended with status {status}.")
        if signals:
            return status
        if growth.is_new_start_free(attempt.state, status):
            hosts = growth.next_hosts(attempt.state, status, signals)
            continue
        if not status:
            return status
        cause = attempt.state.ending(status)
        first_cause = first_cause or cause
        if restarts == line.restarts:
            break
        restarts += 1
        say(f"restart {restarts} of {line.restarts}, since the job has ended with {cause}")
        hosts = growth.await_hosts(signals)
    if signals:
        return 128 + signals[0]
    if first_cause and line.restarts:
        say(f"giving up. The first failure had {first_cause}")
    return status
