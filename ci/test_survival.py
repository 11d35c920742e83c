"""`kvstore-hvd launch`, and a plain horovodrun, when processes and hosts are taken away."""

import json
import os
import re
import signal
import sys
import time

import psutil
import pytest
from harness import survival
from harness.launch import JOB_PATH, Running, run
from harness.survival import ON_LOOPBACK, await_ranks, result

pytestmark = pytest.mark.once


def saved_step(job):
    steps = re.findall(r"rank \d has saved step (\d+)", job.check())
    assert len(steps) == 2, job.output
    assert not job.survivors
    return int(steps[0])


@pytest.mark.long
def test_kills_and_preemptions_change_no_bit(tmp_path):
    """One run is preempted under MPI and under Gloo, and then killed three times."""
    folder, step = tmp_path / "disturbed", 0
    for controller in ("--mpi", "--gloo"):
        # Either launcher would kill a rank that takes so long.
        patience = 3 if controller == "--mpi" else 6
        arguments = "--sharded", "--pause", 0.05, "--last-words", patience
        with survival.start(folder, *arguments, flags=(controller, *ON_LOOPBACK)) as job:
            await_ranks(job, folder)
            for process in job.processes() if controller == "--mpi" else job.processes()[:1]:
                process.terminate()
            step, before = saved_step(job.wait(60)), step
        assert before < step < 30
        content = json.loads((folder / "checkpoint" / "manifest.json").read_text())["content"]
        assert content["trainer"]["steps"] == step
    job = survival.kill_at_random(folder, 3, "--sharded")
    assert len(re.findall(r"restart \d of 3, since the job has ended", job.check())) == 3
    assert not job.survivors
    assert result(folder) == survival.undisturbed(tmp_path / "undisturbed", "--sharded")


def test_a_plain_horovodrun_leaves_a_checkpoint_and_no_orphans(tmp_path):
    command = "horovodrun", *ON_LOOPBACK, sys.executable, survival.SCRIPT, tmp_path, "--pause", 0.5
    with Running(*command, env={"PYTHONPATH": JOB_PATH}) as job:
        await_ranks(job, tmp_path)
        first, *rest = job.processes()
        first.terminate()
        psutil.wait_procs(rest, 12)
        ended = job.wait(1)
    assert not ended.survivors
    assert ended.output.count("has saved step") == 2


WAITING = """
import os, time, kvstore_hvd
kv = kvstore_hvd.create()
kvstore_hvd.preempted(kv)
open(f"{kv.rank}-{os.getpid()}.pid", "w").close()
while not kvstore_hvd.preempted(kv):
    time.sleep(0.05)
time.sleep(1)
print(f"rank {kv.rank} has saved step 1")
"""


def test_a_signal_to_all_passes_a_shell_script_and_home_may_be_read_only(tmp_path):
    (tmp_path / "job.py").write_text(WAITING)
    (tmp_path / "job.sh").write_text("python job.py\nexit $?\n")
    (tmp_path / "hosts").write_text("\ufeff# this one\r\nlocalhost\r\nlocalhost\r\n\r\n")
    flags = "-np", 2, "--hostfile", "hosts", "--network-interface", "lo"
    env = {"HOME": "/proc"}  # not even root can write there
    with Running("kvstore-hvd", "launch", *flags, "sh", "job.sh", cwd=tmp_path, env=env) as job:
        await_ranks(job, tmp_path)
        for process in job.processes():
            process.terminate()
        ended = job.wait(60)
    assert saved_step(ended) == 1
    assert "kvstore_hvd: The job is preempted" in ended.output
    assert "launch: the job was preempted by SIGTERM, and has ended with status 0" in ended.output


def test_launch_says_when_it_cannot_reach_a_host_and_can_try_again(hosts, tmp_path):
    """The host's own name does not resolve, and its rank runs under a shell."""
    (tmp_path / "job.py").write_text(WAITING)
    flags = "-np", 1, "-H", f"{hosts.addresses[1]}:1", "--network-interface", "eth0"
    command = *hosts.login(0), "kvstore-hvd", "launch", *flags, "sh", "-c", "python job.py; exit $?"
    with Running(*command, cwd=tmp_path, env=hosts.for_horovodrun(tmp_path)) as job:
        await_ranks(job, tmp_path, 1)
        login, output = (tmp_path / "ssh").read_text(), ""
        (tmp_path / "ssh").write_text("#!/bin/sh\nexit 255\n")
        job.processes()[0].terminate()
        deadline = time.monotonic() + 60
        while f"cannot reach the ranks on {hosts.addresses[1]}" not in output:
            assert time.monotonic() < deadline, output
            time.sleep(0.1)
            output += job.new_output()
        (tmp_path / "ssh").write_text(login)
        job.processes()[0].terminate()
        assert "rank 0 has saved" in job.wait(60).check()


def test_the_version():
    assert re.fullmatch(r"kvstore-hvd \d+\.\d+\.\d+\n", run("kvstore-hvd", "--version").check())


FAILING = """
import os, sys, time
rank, start = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]), 0
while os.path.exists(f"{rank} {start}"):
    start += 1
open(f"{rank} {start}", "w").close()
print(ascii(sys.argv[1:]))
for piece in [str(rank) * 3000] * 20:
    os.write(1, piece.encode())
    time.sleep(0.005)
print()
time.sleep(1 if rank else 60)
print(f"OSError: trouble number {start}", file=sys.stderr)
sys.exit(5 + start)
"""
ARGUMENTS = ["--network", "a b", ":", "-np", "", "$(x) 'ü\"", "--", "--restarts", "-h"]


@pytest.mark.parametrize("controller", ["--mpi", "--gloo"])
def test_arguments_lines_the_first_cause_and_the_last_status(tmp_path, controller):
    (tmp_path / "a job.py").write_text(FAILING)
    flags = *ON_LOOPBACK, "--restarts", 1, controller
    env = {"PYTHONPATH": JOB_PATH, "PYTHONUNBUFFERED": "1"}
    job = run("kvstore-hvd", "launch", *flags, "a job.py", *ARGUMENTS, cwd=tmp_path, env=env)
    assert (job.status, job.survivors) == (6, []), job.output
    lines = [line.partition("<stdout>:")[2].strip() for line in job.output.splitlines()]
    assert lines.count(ascii(ARGUMENTS)) == 4
    assert lines.count("0" * 60_000) == lines.count("1" * 60_000) == 2
    assert re.search("giving up. The first failure had status 5: .*trouble number 0", job.output)


def test_a_job_goes_on_without_a_lost_host(hosts, tmp_path):
    available = tmp_path / "hosts"
    available.write_text("".join(f"{address}:2\r\n" for address in hosts.addresses))
    flags = [
        *("--restarts", 1, "--min-np", 2, "--max-np", 4, "--network-interface", "eth0"),
        *("--host-discovery-script", f"cat {available}", "--disable-cache"),
    ]
    arguments = "--epochs", 1, "--pause", 0.2, "--save-every", 1, "--timeout", 5
    env = hosts.for_horovodrun(tmp_path)
    with survival.start(tmp_path, *arguments, flags=flags, prefix=hosts.login(0), **env) as job:
        ranks = await_ranks(job, tmp_path, 4)
        while not (tmp_path / "checkpoint" / "manifest.json").exists():
            time.sleep(0.05)
        available.write_text(f"{hosts.addresses[0]}:2\n")
        hosts.cut(1)
        for pid in ranks[2:]:
            os.kill(pid, signal.SIGKILL)
        assert "restart 1 of 1" in job.wait(120).check()
    steps = [shares for _, shares in result(tmp_path)["steps"]]
    assert (len(steps[0]), len(steps[-1])) == (4, 2)
    assert sorted(index for shares in steps for share in shares for index in share) == [*range(96)]
