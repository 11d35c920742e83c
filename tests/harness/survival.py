"""Disturbs tests/jobs/survivor.py under `kvstore-hvd launch`."""

import contextlib
import json
import os
import random
import signal
import time

from harness.launch import JOB_PATH, ROOT, Running

SCRIPT = ROOT / "tests" / "jobs" / "survivor.py"
ON_LOOPBACK = "-np", 2, "-H", "localhost:2", "--network-interface", "lo"


def start(folder, *arguments, flags=ON_LOOPBACK, prefix=(), **variables):
    folder.mkdir(exist_ok=True)
    command = *prefix, "kvstore-hvd", "launch", *flags, SCRIPT, folder, *arguments
    return Running(*command, env={"PYTHONPATH": JOB_PATH, **variables})


def await_ranks(job, folder, count=2, timeout=120):
    """The processes of the next start, once they are about to train."""
    deadline = time.monotonic() + timeout
    while len(files := sorted(folder.glob("*.pid"))) < count:
        if not job.is_running() or time.monotonic() > deadline:
            raise RuntimeError(f"The ranks have not started:\n{job.new_output()}")
        time.sleep(0.01)
    for file in files:
        file.unlink()
    return [int(file.stem.partition("-")[2]) for file in files]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def undisturbed(folder, *arguments):
    with start(folder, *arguments, "--save-every", 10**6) as job:
        job.wait(300).check()
    return result(folder)


def kill_at_random(folder, kills, *arguments, seed=0):
    """Every second kill waits until a save is under way. Returns the job, once it has ended."""
    chance = random.Random(seed)
    with start(
        folder, *arguments, "--pause", 0.02, flags=("--restarts", kills, *ON_LOOPBACK)
    ) as job:
        for kill in range(kills):
            ranks = await_ranks(job, folder)
            drafts = set(folder.glob("checkpoint/.data-*"))
            time.sleep(chance.uniform(0, 0.3))
            while kill % 2 and set(folder.glob("checkpoint/.data-*")) <= drafts:
                assert not (folder / "result.json").exists(), "The run was too short."
            time.sleep(chance.uniform(0, 0.005))
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(ranks), signal.SIGKILL)
        return job.wait(300)
