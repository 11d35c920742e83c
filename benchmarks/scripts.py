"""Races plain_script.py as it is and under --split. It takes no orders, so it is stopped and
continued from outside, and the step in which that happens is left out."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
from harness.launch import PATH, launcher

SCRIPT = Path(__file__).with_name("plain_script.py")
LOADER_SCRIPT = Path(__file__).with_name("loader_script.py")
SPLIT = "--split on 2 ranks"
EQUAL, BALANCED = "equal shares", "balanced"
ONE_PROCESS = "one process, one core", "one process, 2 threads"
HALVES = "half the batch on each core"
WARM_UP, TURN = 10, 3  # steps; the first trials of --split fall into the warm-up


class Script(contextlib.AbstractContextManager):
    def __init__(self, command, env):
        variables = {**os.environ, "PATH": PATH, "OMPI_MCA_btl_tcp_if_include": "lo", **env}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        self._process = psutil.Popen(list(map(str, command)), env=variables, **streams)

    def __exit__(self, *_):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def steps(self, count):
        for process in self._family():
            process.resume()
        lines = (line for line in self._process.stdout if line.startswith("step"))
        times = [float(line.split()[1]) for _, line in zip(range(count + 1), lines)]
        if len(times) <= count:
            raise RuntimeError("The script has ended.")
        for process in self._family():
            process.suspend()
        return times[1:]

    def _family(self):
        return [self._process, *self._process.children(recursive=True)]


def race_scripts(rounds):
    one_thread = {"KVSTORE_HVD_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    core = "taskset", "--cpu-list", min(os.sched_getaffinity(0))
    twice = "sh", "-c", '"$@" > /dev/null & exec "$@"', "sh"
    contenders = {
        SPLIT: ([*launcher(2, "mpirun"), "kvstore-hvd", "run", "--split"], 32, {}),
        ONE_PROCESS[0]: ([*core, sys.executable], 32, one_thread),
        ONE_PROCESS[1]: ([sys.executable], 32, {**one_thread, "OMP_NUM_THREADS": "2"}),
        HALVES: ([*twice, sys.executable], 16, one_thread),
    }
    for front_end in ("Gluon", "Module"):
        with contextlib.ExitStack() as stack:
            scripts = {}
            for name, (command, batch, env) in contenders.items():
                script = Script([*command, SCRIPT, front_end, batch, 128], env)
                scripts[name] = stack.enter_context(script)
                scripts[name].steps(WARM_UP if name == SPLIT else 3)
            yield from _take_turns(front_end, scripts, rounds, TURN)


def race_uneven_split(rounds):
    run, script = ["kvstore-hvd", "run", "--split"], [SCRIPT, "Gluon", 32, 96]
    return _race_uneven("--split", [*run, *script], [*run, "--balance", *script], rounds)


def race_uneven_loader(rounds):
    script = [sys.executable, LOADER_SCRIPT, 32, 128]
    return _race_uneven("DistributedLoader", script, [*script, "balance"], rounds)


def _race_uneven(workload, equal, balanced, rounds):
    """Each rank has one core, and the second shares its own with a busy process."""
    first, second = (("taskset", "--cpu-list", n) for n in sorted(os.sched_getaffinity(0))[:2])
    with contextlib.ExitStack() as stack:

        def warmed_up(program):
            ranks = *first, *program, ":", "-np", 1, *second, *program
            script = stack.enter_context(Script([*launcher(1, "mpirun"), *ranks], {}))
            script.steps(WARM_UP)
            return script

        scripts = {EQUAL: warmed_up(equal)}  # which is sooner done with the core to itself
        stack.enter_context(Script([*second, sys.executable, "-c", "while True: pass"], {}))
        scripts[BALANCED] = warmed_up(balanced)
        yield from _take_turns(workload, scripts, rounds, 1)


def _take_turns(workload, scripts, rounds, steps):
    turns = {name: [] for name in scripts}
    for number in range(rounds):
        for name in list(scripts)[:: -1 if number % 2 else 1]:
            turns[name].append(float(np.median(scripts[name].steps(steps))))
    for name, times in turns.items():
        low, median, high = np.percentile(times, [25, 50, 75])
        case = {"measure": "step", "workload": workload, "optimizer": "sgd", "contender": name}
        yield {**case, "ms": median, "spread": (high - low) / median, "turns": times}
