"""Launches one contender's job over one kind of link, and reads what rank 0 wrote."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[1:1] = [str(HERE.parent / "ci"), str(HERE.parent / "tests")]

from hosts import Hosts  # noqa: E402
from launch import launcher, run  # noqa: E402

# SciPy and scikit-learn only slow MXNet's import.
QUICK_START = {"PYTHONPATH": str(HERE.parent / "tests" / "jobs")}
TIMEOUT = 900


def results(script, name, *arguments, link="shared memory", ranks=2, env=None):
    env = {**QUICK_START, **(env or {})}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        file = Path(folder, "results.json")
        program = [sys.executable, str(HERE / script), name, str(file), *map(str, arguments)]
        if name == "dist_sync":
            _with_parameter_servers(program, env, Path(folder, "log"))
            return json.loads(file.read_text())
        if link == "1 Gbit/s":
            start = stack.enter_context(Hosts(rate="1gbit")).mpirun(1)
            env["OMPI_MCA_btl_tcp_if_include"] = "eth0"
        else:
            start = launcher(ranks, "gloo" if link == "Gloo" else "mpirun")
        run(*start, *program, env=env, timeout=TIMEOUT).check()
        return json.loads(file.read_text())


def _with_parameter_servers(program, env, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        **os.environ,
        **env,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": "2",
        "DMLC_NUM_WORKER": "2",
    }
    with log.open("w") as output:
        processes = [
            subprocess.Popen(program, env={**env, "DMLC_ROLE": role}, stdout=output, stderr=output)
            for role in ("worker", "worker", "server", "server", "scheduler")
        ]
    try:
        for worker in processes[:2]:
            if worker.wait(TIMEOUT):
                raise RuntimeError(f"dist_sync failed:\n{log.read_text()}")
    finally:
        for process in processes:
            process.kill()
            process.wait()
