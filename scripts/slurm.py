"""Runs examples/digits.sbatch on a Slurm cluster of one node, through a warning and a requeue.

It needs root, and Debian's slurm-wlm. The daemons live in a network namespace of their own.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.launch import ROOT, Running

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
TRAINING = "--epochs", "500", "--batch-size", "64"


def output(*command):
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, timeout=600)


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.5)


def train_through_a_requeue():
    def state():
        return output("scontrol", "show", "job", job)

    wait_until(lambda: "idle" in subprocess.getoutput("sinfo"), "the node", 60)
    # Slurm may give the warning up to a minute early.
    job = output("sbatch", "--parsable", "--time=3", "examples/digits.sbatch", *TRAINING).strip()
    wait_until(lambda: "JobState=RUNNING" not in state() and "Restarts=1" in state(), "a requeue")
    # A requeued job would wait for two minutes.
    output("scontrol", "update", f"job={job}", "StartTime=now", "TimeLimit=20")
    wait_until(lambda: re.search("JobState=(COMPLETED|FAILED)", state()), "the job's end", 600)
    return Path(f"slurm-{job}.out").read_text()


def main():
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    output("ip", "link", "set", "lo", "up")
    # Slurm resolves no address on a host that has only a loopback's.
    output("ip", "link", "add", "eth0", "up", "type", "bridge")
    output("ip", "link", "add", "port", "up", "master", "eth0", "type", "veth", "peer", "end")
    output("ip", "link", "set", "end", "up")
    output("ip", "address", "add", "10.77.0.1/24", "dev", "eth0")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.chdir(folder)
        Path("examples").symlink_to(ROOT / "examples")
        Path("slurm.conf").write_text(
            CONFIGURATION.format(host=socket.gethostname(), folder=folder)
        )
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        daemons = [Running(f"/usr/sbin/{name}", "-D") for name in ("slurmctld", "slurmd")]
        for daemon in daemons:
            stack.enter_context(daemon)
        try:
            log = train_through_a_requeue()
        except BaseException:
            print(*(daemon.new_output() for daemon in daemons), subprocess.getoutput("cat *.out"))
            raise
    os.chdir(ROOT)
    plain = output("horovodrun", "-np", "2", "python", ROOT / "examples/digits.py", *TRAINING)
    resumed = re.findall(r"Resuming after epoch \d+", log)
    found, expected = (re.findall(r"Test accuracy: \S+", text) for text in (log, plain))
    print(f"Under Slurm: {resumed}, {found}. Undisturbed: {expected}.")
    return not (len(resumed) == 1 and found == expected)


if __name__ == "__main__":
    sys.exit(main())
