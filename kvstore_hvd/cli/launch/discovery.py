"""Runs the user's discovery script, and never waits for it: a job's output and signals go on."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time

from kvstore_hvd.cli.launch import hosts

_MOST_SECONDS = 60


class NoHostsError(RuntimeError):
    """There is no list, or too short a one, but there may be later."""


class BadScriptError(RuntimeError):
    """The script or its output is wrong."""


class Discovery:
    """One run of the script at a time."""

    def __init__(self, script: str, slots_per_host: int | None) -> None:
        self._script, self._slots_per_host = script, slots_per_host
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def poll(self) -> dict[str, int] | None:
        """The list, once the script has ended. The call after that runs it again."""
        if self._process is None:
            # Horovod takes a command for a shell here.
            self._process = subprocess.Popen(
                self._script,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            self._deadline = time.monotonic() + _MOST_SECONDS
        try:
            output = self._process.communicate(timeout=0.01)[0]
        except subprocess.TimeoutExpired:
            if time.monotonic() < self._deadline:
                return None
            self.cancel()
            raise NoHostsError(f"the discovery script has not ended in {_MOST_SECONDS} s") from None
        status, self._process = self._process.returncode, None
        if status in (126, 127):
            raise BadScriptError(f"cannot run {self._script!r}. Give an executable's path")
        if status:
            raise NoHostsError(f"the discovery script has failed with status {status}")
        try:
            return hosts.from_script(hosts.parse(hosts.lines_of(output)), self._slots_per_host)
        except ValueError as error:
            raise BadScriptError(f"the discovery script's output: {error}".rstrip(".")) from None

    def cancel(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process = None
