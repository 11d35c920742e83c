"""A program with two uses: it supervises one rank, and it signals a host's supervisors.

    rank.py supervise JOB COMMAND
    rank.py signal JOB NUMBER

The command may be a shell script that runs Python. A signal must then reach the process that has
made the store, which reports itself (process/events.py), and the rank must outlive a shell that the
signal has killed. So a supervisor stays between the launcher and the command. Its events go to
`launch` as marked lines on stderr, which every launcher carries from every host.

The command comes as one word of hexadecimal digits, in which no shell, and no launcher, finds
anything of its own. The program is run by its path, and uses only the standard library.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import stat
import sys

PASSED_ON = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
# A supervisor ignores those three, which reach the rank too if they go to every process. `launch`
# asks for one by a real-time signal, which also numbers the request, so it can safely ask twice.
_TURNS = 8
_REQUESTS = range(signal.SIGRTMIN, signal.SIGRTMIN + _TURNS * len(PASSED_ON))
GROW = _REQUESTS.stop  # asks for a save before a restart on more hosts; no signal reaches the rank
_RANK_VARIABLES = "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def encode(command: list[str]) -> str:
    return b"\0".join(map(os.fsencode, command)).hex()


def mark(job: str) -> str:
    return f"kvstore_hvd event {job}:"


def request(number: signal.Signals, turn: int) -> int:
    return _REQUESTS[turn % _TURNS * len(PASSED_ON) + PASSED_ON.index(number)]


class Supervisor:
    """Runs the command, and ends as it does."""

    def __init__(self, job: str, command: list[bytes]) -> None:
        self._job = job
        self._rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "?")
        self._events, events_end = os.pipe()
        self._unread = b""
        self._served: collections.deque[int] = collections.deque(maxlen=_TURNS // 2)
        self._store: int | None = None  # the process that has made the store
        self._statuses: dict[int, int] = {}
        self._have_all_failed = False
        self._has_stopped_to_grow = False
        os.environ["KVSTORE_HVD_EVENTS"] = f"/proc/{os.getpid()}/fd/{events_end}"
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
        self._child = _start(command)

        self._signals, signals_end = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(signals_end)
        for number in (*PASSED_ON, *_REQUESTS, GROW, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._tell({"event": "started", "host": socket.gethostname()})

    def follow(self) -> int:
        """Returns the rank's exit status, or its signal's number as a negative one."""
        while True:
            status = self._status()
            # A rank that has ended has written all its events.
            pause = 1 if status is None else 0
            ready = select.select([self._events, self._signals], [], [], pause)[0]
            if self._events in ready:
                self._read_events()
            elif ready:
                for number in os.read(self._signals, 64):
                    self._serve(number)
            elif status is not None:
                self._tell({"event": "ended", "status": status})
                # `launch` has the status now, and the launcher would only add words of its own.
                return 0 if self._have_all_failed and status > 0 else status

    def _status(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        status = self._statuses.get(self._child)
        if status is None or -status not in PASSED_ON or self._store is None:
            return status
        # A signal has killed the shell. Its Python is this process's child now, and may be saving.
        return None if _exists(self._store) else self._statuses.get(self._store, status)

    def _read_events(self) -> None:
        *lines, self._unread = (self._unread + os.read(self._events, 1 << 16)).split(b"\n")
        for record in map(json.loads, lines):
            self._have_all_failed |= record["event"] == "all failed"
            self._has_stopped_to_grow |= record["event"] == "stopping to grow"
            if record["event"] != "store":
                self._tell(record)
                continue
            self._store = record["pid"]
            # A shell script's next program must not begin a run in a job that is told to end.
            if self._served and self._store != self._child:
                self._pass_on(self._served[-1])
            elif self._has_stopped_to_grow:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(record["pid"], signal.SIGKILL)  # SIGTERM might pass for a preemption

    def _serve(self, number: int) -> None:
        if number == GROW:
            os.fchmod(self._events, stat.S_IRWXU)  # as process/events.py explains
        elif number in _REQUESTS and number not in self._served:
            self._served.append(number)
            self._pass_on(number)

    def _pass_on(self, asked: int) -> None:
        target = self._store if self._store and _exists(self._store) else self._child
        with contextlib.suppress(ProcessLookupError):
            os.kill(target, PASSED_ON[_REQUESTS.index(asked) % len(PASSED_ON)])

    def _tell(self, record: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{mark(self._job)}{json.dumps({**record, 'rank': self._rank})}\n".encode())


def _start(command: list[bytes]) -> int:
    if child := os.fork():
        return child
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    preloaded = os.environ.pop("LD_PRELOAD", "").split()
    if users := [path for path in preloaded if "/_ignore_sigterm." not in path]:
        os.environ["LD_PRELOAD"] = " ".join(users)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fsdecode(command[0])) from None


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _end_with(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the rank's own dump
        with contextlib.suppress(OSError):  # SIGKILL has no handler to remove
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def signal_supervisors(job: str, number: int) -> None:
    """One that is still starting has no handler yet, and is asked again once it has reported."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as words:
            if words.read().split(b"\0")[4:6] != [b"supervise", job.encode()]:
                continue
            with open(f"/proc/{pid}/status") as status:
                caught = next(line.split()[1] for line in status if line.startswith("SigCgt:"))
            if int(caught, 16) >> (number - 1) & 1:
                os.kill(int(pid), number)


def program(*arguments: str) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, *arguments]


if __name__ == "__main__":
    use, job_name, argument = sys.argv[1:]
    if use == "signal":
        signal_supervisors(job_name, int(argument))
    else:
        _end_with(Supervisor(job_name, bytes.fromhex(argument).split(b"\0")).follow())
