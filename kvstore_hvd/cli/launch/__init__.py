"""`kvstore-hvd launch`: a loop around horovodrun."""

from __future__ import annotations

import ctypes
import signal
import time
from collections.abc import Sequence

from kvstore_hvd.cli.launch.attempt import Attempt
from kvstore_hvd.cli.launch.flags import CommandLine, NoHostsError
from kvstore_hvd.cli.launch.output import say

_SET_CHILD_SUBREAPER = 36
_HOSTS_SECONDS = 600  # as Horovod's --elastic-timeout


def launch(words: Sequence[str]) -> int:
    """Returns the exit status of the last start."""
    line = CommandLine.read(words)
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda received, _: signals.append(received))
    first_cause, status = "", 1
    for restart in range(line.restarts + 1):
        if (hosts := _await_hosts(line, signals)) is None:
            break
        attempt = Attempt(line, hosts)
        status = attempt.follow(signals)
        if signals or attempt.state.is_preempted:
            how = "interrupted" if signal.SIGINT in signals else "preempted"
            by = f" by {signal.Signals(signals[0]).name}" if signals else ""
            say(f"the job was {how}{by}, and has ended with status {status}.")
        if not status or signals:
            return status
        cause = f"status {status}: {attempt.state.cause}".rstrip(": ")
        first_cause = first_cause or cause
        if restart < line.restarts:
            say(f"restart {restart + 1} of {line.restarts}, since the job has ended with {cause}")
    if signals:
        return 128 + signals[0]
    if first_cause and line.restarts:
        say(f"giving up. The first failure had {first_cause}")
    return status


def _await_hosts(line: CommandLine, signals: list[int]) -> dict[str, int] | None:
    patience = line.settings.elastic_timeout
    deadline = time.monotonic() + (_HOSTS_SECONDS if patience is None else patience)
    said = ""
    while not signals:
        try:
            return line.hosts_now()
        except NoHostsError as error:
            if time.monotonic() > deadline:
                say(f"{error}, and --elastic-timeout is over.")
                break
            if str(error) != said:
                said = str(error)
                say(f"waiting, since {said}.")
            time.sleep(1)
    return None
