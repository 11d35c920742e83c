"""A long-lived job whose ranks run one case after another."""

import contextlib
import os
import re
import socket
import tempfile
import time
from multiprocessing.connection import Connection, wait

from harness.launch import start

PATIENCE = 180  # for a job's start and end
# After one rank's failure, the seconds that the others have to report theirs. Most wait for ever.
GRACE = 2


def name(ranks):
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


class JobError(Exception):
    """The job has died or hangs."""


class SharedJob(contextlib.ExitStack):
    """Starts pytest with the plugin of rank.py in each rank, and talks to it over a socket."""

    def __init__(self, row, config, files):
        super().__init__()
        self._config, self._size, self._ranks = config, row.ranks, {}
        self.in_step = True
        self._timeout = float(os.environ.get("CASE_TIMEOUT", 180))
        address = f"{self.enter_context(tempfile.TemporaryDirectory())}/socket"
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address)
        self._listener.listen()
        arguments = [
            *("-m", "pytest", *files, "-m", "", "-p", "harness.rank", "-p", "no:cacheprovider"),
            *(f"--job={row.name}", f"--socket={address}", f"--rootdir={config.rootpath}"),
            # Uncaptured, since a rank that aborts would take its last words with it.
            *(
                "-p",
                "no:terminal",
                "--capture=no",
            ),
            # Late, since dumping the stack of a thread that still runs can crash a sound rank.
            *("-o", f"faulthandler_timeout={min(self._timeout, 170)}"),
        ]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", **row.env}
        self.processes = self.enter_context(
            start(row.ranks, *arguments, controller=row.controller, env=env)
        )

    def connect(self):
        deadline = time.monotonic() + PATIENCE
        while len(self._ranks) < self._size:
            if wait([self._listener], 0.2):
                connection = self.enter_context(Connection(self._listener.accept()[0].detach()))
                with contextlib.suppress(EOFError):
                    self._ranks[connection] = connection.recv()
            elif not self.processes.is_running() or time.monotonic() > deadline:
                raise JobError("The job has not started.")
        self.processes.is_running()

    def run(self, case):
        """Yields each rank's number with each of its reports, as they come."""
        self._send(case)
        # Later than the ranks' own timer, which prints where each of them is.
        deadline = time.monotonic() + self._timeout + GRACE
        busy, failed, self.in_step = dict(self._ranks), [], False
        while busy:
            ready = wait(busy, max(deadline - time.monotonic(), 0))
            if not ready and failed:
                return
            if not ready:
                raise JobError(f"{name(busy.values())} did not finish in {self._timeout:g} s.")
            for connection in ready:
                report = self._receive(connection)
                yield busy[connection], report
                if report.failed:
                    failed.append(tuple(re.findall(r"^\S+:\d+", report.longreprtext, re.M)))
                    deadline = time.monotonic() + GRACE
                if report.when == "teardown":
                    del busy[connection]
        self.in_step = not failed or failed == failed[:1] * self._size

    def finish(self):
        """Lets the ranks end by themselves, which they must do cleanly."""
        self._send(None)
        job = self.processes.wait(PATIENCE)
        if job.status or job.survivors:
            left = f"status {job.status} and {len(job.survivors)} processes left"
            raise JobError(f"After its last case, the job ended with {left}.\n{job.output}")

    def _send(self, message):
        for connection in self._ranks:
            with contextlib.suppress(OSError):  # a dead rank shows in what comes next
                connection.send(message)

    def _receive(self, connection):
        try:
            data = connection.recv()
        except (EOFError, OSError):
            time.sleep(GRACE)  # the launcher has the cause to pass on
            raise JobError(f"Rank {self._ranks[connection]} has died.") from None
        return self._config.hook.pytest_report_from_serializable(config=self._config, data=data)
