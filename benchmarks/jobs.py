"""A contender's job. It stays alive, but suspended, while the others take their turns: that lets
them alternate every second or so, which is what makes ratios hold on a noisy machine."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
from harness.hosts import Hosts
from harness.launch import PATH, launcher

SHARED_MEMORY, GLOO, GIGABIT, DELAY = "shared memory", "Gloo", "1 Gbit/s", "10 ms"
_NETWORKS = {GIGABIT: {"rate": "1gbit"}, DELAY: {"rate": "1gbit", "round_trip_ms": 10}}
TORCH_PYTHON = os.environ.get("TORCH_PYTHON")  # of an environment with PyTorch, if there is one
_PATIENCE = 600


class Job(contextlib.ExitStack):
    def __init__(self, contender, link=SHARED_MEMORY, ranks=2, env=None, hosts=2):
        """`hosts` counts only where the link is a network."""
        super().__init__()
        self._contender, self._link, self._ranks, self._hosts = contender, link, ranks, hosts
        self._env = {
            **os.environ,
            "PATH": PATH,
            "KVSTORE_HVD_AUTOLOAD": "1" if contender.startswith("ours") else "0",
            "HOROVOD_GLOO_TIMEOUT_SECONDS": "36000",  # it must outlast the suspensions
            "OMPI_MCA_btl_tcp_if_include": "eth0" if link in _NETWORKS else "lo",
            **(env or {}),
        }
        self._children, self._workers = [], []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def ask(self, *request):
        """Each rank's answer."""
        for _, process, connection in self._workers:
            # A rank that has died shows below, with its job's output.
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                process.resume()
                connection.send(request)
        answers = [self._receive(connection) for *_, connection in self._workers]
        self._suspend()
        return answers

    def _start(self):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log = self.enter_context((folder / "log").open("w+"))
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "socket"))
        listener.listen()
        program = [sys.executable, Path(__file__).with_name("worker.py"), self._contender]
        if self._contender.startswith("PyTorch"):
            program[:2] = TORCH_PYTHON, Path(__file__).with_name("torch_worker.py")
        program.append(folder / "socket")
        if self._contender == "dist_sync":
            commands = [(program, variables) for variables in _parameter_server_roles()]
        elif self._link in _NETWORKS:
            hosts = self.enter_context(Hosts(self._hosts, **_NETWORKS[self._link]))
            commands = [([*hosts.mpirun(self._ranks // self._hosts), *program], {})]
        else:
            start = launcher(self._ranks, "gloo" if self._link == GLOO else "mpirun")
            commands = [([*start, *program], {})]
        self.callback(self._end)
        for command, variables in commands:
            streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
            self._children.append(psutil.Popen(command, env={**self._env, **variables}, **streams))
        for _ in range(self._ranks):
            self._await(listener)
            connection = Connection(listener.accept()[0].detach())
            rank, pid = self._receive(connection)
            self._workers.append((rank, psutil.Process(pid), connection))
        self._workers.sort(key=lambda worker: worker[0])
        self._suspend()

    def _suspend(self):
        for _, process, _ in self._workers:
            process.suspend()

    def _await(self, source):
        for _ in range(_PATIENCE):
            if wait([source], 1):
                return
            if any(child.poll() is not None for child in self._children):
                break
        self._fail()

    def _receive(self, connection):
        self._await(connection)
        try:
            return connection.recv()
        except (EOFError, OSError):
            self._fail()

    def _fail(self):
        psutil.wait_procs(self._children, 3)  # the launcher has the cause to pass on
        self._log.seek(0)
        raise RuntimeError(f"The job of {self._contender} has failed:\n{self._log.read()}")

    def _end(self):
        for _, process, connection in self._workers:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                process.resume()
                connection.send(None)
        for process in psutil.wait_procs(self._children, 10)[1]:
            for member in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def _parameter_server_roles():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": "2",
        "DMLC_NUM_WORKER": "2",
    }
    roles = "scheduler", "server", "server", "worker", "worker"
    return [{**shared, "DMLC_ROLE": role} for role in roles]
