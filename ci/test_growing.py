"""`kvstore-hvd launch`, when a discovery script lists more hosts than the job has."""

import os
import signal
import time

import psutil
import pytest
from harness import survival
from harness.launch import Running
from harness.survival import await_ranks, result

pytestmark = pytest.mark.once


def relist(file, *lines):
    """In one go, since the script may read it at any time."""
    file.with_suffix(".new").write_text("\n".join(lines))
    file.with_suffix(".new").replace(file)


def await_text(job, text):
    output, deadline = "", time.monotonic() + 120
    while text not in (output := output + job.new_output()):
        assert job.is_running(), output
        assert time.monotonic() < deadline, output
        time.sleep(0.05)
    return output


def test_a_job_gains_a_host_and_passes_over_one_that_does_not_work(hosts, tmp_path):
    listed, absent = tmp_path / "hosts", "10.77.0.9"  # no namespace has it, so the login fails
    first, second = hosts.addresses
    relist(listed, f"{first}:1")
    flags = [
        *("--min-np", 1, "--max-np", 2, "--network-interface", "eth0", "--grow-after", 0.2),
        *("--host-discovery-script", f"cat {listed}"),
    ]
    arguments = "--epochs", 1, "--pause", 0.5, "--hurry-on", 2, "--save-every", 1000
    env = hosts.for_horovodrun(tmp_path)
    with survival.start(tmp_path, *arguments, flags=flags, prefix=hosts.login(0), **env) as job:
        await_ranks(job, tmp_path, 1)
        relist(listed, f"{first}:1", f"{absent}:1")
        output = await_text(job, f"going back to 1 ranks, since the start with {absent} has ended")
        relist(listed, f"{absent}:1", f"{second}:4", f"{first}:1")
        ended = job.wait(120)
    output += ended.check()
    assert not ended.survivors
    assert output.count("launch: growing") == 2
    assert f"growing from 1 to 2 ranks, with {second}." in output
    assert "is preempted" not in output
    steps = [shares for _, shares in result(tmp_path)["steps"]]
    assert (len(steps[0]), len(steps[-1])) == (1, 2)
    assert sorted(index for shares in steps for share in shares for index in share) == [*range(96)]


ASKED = """
import os, signal, sys, time, kvstore_hvd
from kvstore_hvd.process import events
kv = kvstore_hvd.create()
signal.signal(signal.SIGUSR1, lambda *_: print("has had a signal"))
kvstore_hvd.preempted(kv)
open("hosts", "a").write("localhost:2")
while not events.is_asked_to_grow():
    time.sleep(0.02)
if sys.argv[1] != "finishes":
    assert kvstore_hvd.preempted(kv)
    open(f"0-{os.getpid()}.pid", "w").close()
    while not os.path.exists("saved"):
        time.sleep(0.02)
print("has ended")
"""


def start_asked(folder, how):
    (folder / "job.py").write_text(ASKED)
    relist(folder / "hosts", "localhost:1\n")
    flags = "--min-np", 1, "--host-discovery-script", "cat hosts", "--grow-after", 0
    return Running("kvstore-hvd", "launch", *flags, "--restarts", 1, "job.py", how, cwd=folder)


def test_a_job_that_finishes_when_it_is_asked_to_grow_is_not_run_again(tmp_path):
    with start_asked(tmp_path, "finishes") as job:
        output = job.wait(60).check()
    assert output.count("has ended") == 1
    assert "has had a signal" not in output


def test_the_orphans_of_a_discovery_script_do_not_pile_up(tmp_path):
    (tmp_path / "job.py").write_text(ASKED.replace('"localhost:2"', '""'))
    script = "setsid true & setsid true & echo $PPID >> looks; echo localhost:1"
    flags = "--min-np", 1, "--host-discovery-script", script, "--grow-after", 0
    looks, deadline = tmp_path / "looks", time.monotonic() + 60
    with Running("kvstore-hvd", "launch", *flags, "job.py", "waits", cwd=tmp_path):
        while not looks.exists() or len(parents := looks.read_text().split()) < 8:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert len(psutil.Process(int(parents[0])).children()) < 8


def test_a_preemption_during_the_save_ends_the_job(tmp_path):
    """Only the rank gets the signal, and does not call `preempted` after it."""
    with start_asked(tmp_path, "saves") as job:
        (rank,) = await_ranks(job, tmp_path, 1)
        os.kill(rank, signal.SIGTERM)
        (tmp_path / "saved").touch()
        output = job.wait(60).check()
    assert "launch: the job was preempted" in output
    assert "launch: growing" not in output
