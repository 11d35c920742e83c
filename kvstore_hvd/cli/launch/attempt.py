"""One start of a job: horovodrun and all that descends from it.

A scheduler warns of the end by a signal, on which horovodrun would kill the ranks before they had
saved. So horovodrun is made to ignore it (horovodrun.py), and we carry the signal to each host
ourselves, where a supervisor hands it to the rank (rank.py).
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import selectors
import signal
import subprocess
import sys
import sysconfig
import time
import uuid
from pathlib import Path

from kvstore_hvd import native
from kvstore_hvd.cli.launch import descendants, horovodrun, rank
from kvstore_hvd.cli.launch.flags import CommandLine
from kvstore_hvd.cli.launch.growth import Growth
from kvstore_hvd.cli.launch.output import JobState, Lines, say
from kvstore_hvd.cli.run import hash_variables

# After a rank has given the job up. mpirun would wait for a lost host until TCP does.
_ENDING_SECONDS = 20
_TICK = 0.1


class Attempt:
    """Passes the job's output out and signals in, and leaves no process behind."""

    def __init__(self, line: CommandLine, hosts: dict[str, int], growth: Growth) -> None:
        self._name = uuid.uuid4().hex
        self.state = JobState(rank.mark(self._name), line.splits)
        self._line, self._hosts, self._growth = line, hosts, growth
        growth.begin(hosts)
        self._passed_on = 0, 0  # so many signals, to so many ranks
        self._senders: list[tuple[str, int, subprocess.Popen[bytes]]] = []
        command = rank.program("supervise", self._name, rank.encode(line.command))
        settings = json.dumps(
            {**line.overrides(hosts), "command": command, "tags_output": not line.splits}
        )
        program = horovodrun.__file__, _preloaded_library(), settings
        self._process = subprocess.Popen(
            [sys.executable, *program, "-np", "0", *line.flags, "command"],
            env={**os.environ, **hash_variables()} if line.splits else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # a terminal's Ctrl-C comes here alone
        )

    def follow(self, signals: list[int]) -> int:
        """Returns the job's exit status. `signals` grows as the launcher gets them."""
        streams = selectors.DefaultSelector()
        pipes = self._process.stdout, self._process.stderr
        for pipe, target in zip(pipes, (sys.stdout, sys.stderr)):
            # One rank speaks under --split, so a prompt need not wait for the end of its line.
            lines = None if self._line.splits and target is sys.stdout else Lines()
            streams.register(pipe or 0, selectors.EVENT_READ, (lines, target.buffer))
        deadline = None
        try:
            while self._process.poll() is None:
                self._pump(streams)
                if deadline is None and self.state.is_ending:
                    deadline = time.monotonic() + _ENDING_SECONDS
                overdue = deadline is not None and time.monotonic() > deadline
                started = self.state.hosts
                if overdue or signals.count(signal.SIGINT) > 1 or (signals and not started):
                    break
                if self._growth.is_stuck(self.state):
                    break
                if not signals and self._growth.should_ask(self.state):
                    self._send(rank.GROW)
                self._pass_on_signals(list(signals))
                self._check_senders()
                senders = (sender.pid for *_, sender in self._senders)
                descendants.reap_orphans([self._process.pid, self._growth.discovery.pid, *senders])
        finally:
            gave_up = self._process.poll() is None
            self._process.kill()
            status = self._process.wait()
            self._growth.discovery.cancel()
            descendants.kill()
        while streams.get_map() and self._pump(streams):
            pass
        if gave_up:
            return 128 + signals[0] if signals else 1
        if status and self._line.splits and self.state.first_end:
            say(f"{self.state.first_end}.")
        if status or self.state.have_all_failed:
            status = self.state.status or status
        return 128 - status if status < 0 else status

    def _pump(self, streams: selectors.BaseSelector) -> bool:
        ready = streams.select(_TICK)
        for key, _ in ready:
            lines, target = key.data
            data = os.read(key.fd, 1 << 16)
            shown = data
            if lines:
                shown = b"".join(map(self.state.read, lines.feed(data) if data else lines.rest()))
            # A reader that has gone must not cut a save short.
            with contextlib.suppress(OSError):
                target.write(shown)
                target.flush()
            if not data:
                streams.unregister(key.fileobj)
        return bool(ready)

    def _pass_on_signals(self, signals: list[int]) -> None:
        sent, ranks = self._passed_on
        self._passed_on = len(signals), len(self.state.hosts)
        if sent and ranks < len(self.state.hosts):
            sent -= 1  # a rank that has started since then needs the last one too
        for turn in range(sent, len(signals)):
            number = signal.SIGTERM if signals[turn] == signal.SIGHUP else signals[turn]
            self._send(rank.request(signal.Signals(number), turn))

    def _send(self, request: int) -> None:
        command = rank.program("signal", self._name, str(request))
        # A host's own name need not resolve, so it serves only where the user gave none.
        for host in self._hosts or set(self.state.hosts):
            sender = subprocess.Popen(
                self._line.on_host(host, command),
                shell=True,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._senders.append((host, request, sender))

    def _check_senders(self) -> None:
        for host, request, sender in list(self._senders):
            if sender.poll() is None:
                continue
            self._senders.remove((host, request, sender))
            if not sender.returncode:
                continue
            cause = f"the login has ended with status {sender.returncode}. Check ssh"
            if request == rank.GROW:
                say(f"cannot ask the ranks on {host} to save: {cause}.")
            else:
                say(
                    f"cannot reach the ranks on {host}, which have not had the signal: {cause}, "
                    "and send it again."
                )


@functools.cache
def _preloaded_library() -> str:
    """native/preload/ignore_sigterm.c, by a path without spaces or colons, for LD_PRELOAD."""
    path = Path(native.__file__).with_name(
        f"_ignore_sigterm{sysconfig.get_config_var('EXT_SUFFIX')}"
    )
    if not set(str(path)) & set(" :"):
        return str(path)
    return f"/proc/{os.getpid()}/fd/{os.open(path.parent, os.O_RDONLY)}/{path.name}"
