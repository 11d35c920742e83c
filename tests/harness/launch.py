"""Starts real jobs, always with a timeout, and leaves no process behind."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[2]
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
JOB_PATH = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "tests/jobs"))
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# For a bare job, which has no variable that keeps MPI to this host.
LOCAL_MPIRUN = [*MPIRUN, "--mca", "btl_tcp_if_include", "lo"]


class Job(NamedTuple):
    """A job that has ended."""

    status: int
    output: str
    ended: float
    survivors: list

    def check(self):
        assert self.status == 0, self.output
        return self.output


class Running(contextlib.AbstractContextManager):
    """A command and its descendants, which are all killed at the end of the block.

    A `bare` one gets no variable but PATH, HOME and `env`, as in a newcomer's shell.
    """

    def __init__(self, *command, env=None, cwd=ROOT, bare=False):
        command = [shutil.which(command[0], path=PATH) or command[0], *map(str, command[1:])]
        variables = {
            **os.environ,
            "PATH": PATH,
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "PYTHONUNBUFFERED": "",  # or the ranks' output would mix within a line
            "OMP_WAIT_POLICY": "passive",  # spinning would take the cores from the job beside it
            "PYTHONDONTWRITEBYTECODE": "",  # shortens a job's start-up
        }
        if bare:
            variables = {"PATH": PATH, "HOME": str(Path.home())}
        variables.update(env or {})
        self._family, self._read = set(), 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self._process = psutil.Popen(command, env=variables, cwd=cwd, **streams)

    def __exit__(self, *_):
        if self.is_running():
            self._process.terminate()  # lets a launcher remove its files in /dev/shm
            psutil.wait_procs([self._process], 3)
        for process in (self._process, *self._family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._log.close()

    def is_running(self):
        """Also notes the descendants, which cannot be found once their parent has ended."""
        if self._process.poll() is not None:
            return False
        self._family.update(self._process.children(recursive=True))
        return True

    def processes(self):
        """The command's own process, and then its descendants."""
        return [self._process, *self._process.children(recursive=True)]

    def new_output(self):
        """What has been printed since the last call."""
        log = self._log.fileno()
        new = os.pread(log, os.fstat(log).st_size, self._read)
        self._read += len(new)
        return new.decode(errors="replace")

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.is_running():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job did not end in {timeout} s:\n{self.new_output()}")
            time.sleep(0.1)
        ended, survivors = time.time(), _survivors(self._family)
        return Job(self._process.poll(), self.new_output(), ended, survivors)


def launcher(ranks, controller):
    """mpirun saves horovodrun's start-up; ci/ covers horovodrun with MPI."""
    if controller == "mpirun":
        return [*MPIRUN, "-np", str(ranks)]
    hosts = ["-H", f"localhost:{ranks}", "--network-interface", "lo"]
    return ["horovodrun", "-np", str(ranks), *hosts, f"--{controller}"]


def start(ranks, *arguments, controller="mpirun", env=None, cwd=ROOT):
    """Python with these arguments in each rank. Without a controller there is no launcher."""
    command = [*(launcher(ranks, controller) if controller else []), sys.executable, *arguments]
    return Running(*command, env={"PYTHONPATH": JOB_PATH, **(env or {})}, cwd=cwd)


def launch(ranks, *arguments, timeout=240, **options):
    with start(ranks, *arguments, **options) as job:
        return job.wait(timeout)


def run(*command, timeout=240, **options):
    with Running(*command, **options) as job:
        return job.wait(timeout)


def _survivors(family):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(20):
        if not (alive := list(filter(is_alive, family))):
            break
        time.sleep(0.1)
    return alive
