"""Several hosts on one machine: network namespaces joined by a bridge, which needs root.

python tests/harness/hosts.py [--rate 1gbit] COMMAND...    runs COMMAND on 2 hosts of 2 ranks
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

LOGIN = Path(__file__).with_name("login.sh")
DELAY_LINE = Path(__file__).with_name("delay_line.py")


class Unavailable(RuntimeError):
    pass


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, text=True)


class Hosts(contextlib.ExitStack):
    """All links and addresses are inside the new namespaces; the machine's own are untouched."""

    def __init__(self, count=2, rate=None, round_trip_ms=None):
        """The round trip is that between the first host and any other."""
        super().__init__()
        self._count, self._rate, self._round_trip_ms = count, rate, round_trip_ms
        self._prefix = f"kvhvd{uuid.uuid4().hex[:8]}"
        self._switch = f"{self._prefix}-switch"
        self.addresses = [f"10.77.0.{host + 1}" for host in range(count)]

    def __enter__(self):
        for program in ("ip", "unshare", "hostname", *(["tc"] if self._rate else [])):
            if not shutil.which(program):
                raise Unavailable(f"`{program}` is not installed")
        try:
            self._build()
        except subprocess.CalledProcessError as error:
            self.close()
            raise Unavailable(f"`{' '.join(error.cmd)}`: {error.stderr.strip()}") from None
        return self

    def mpirun(self, *ranks):
        """The start of a command that runs so many ranks on all hosts, or on each in turn."""
        ranks = ranks * (self._count // len(ranks))
        settings = self._mpi_settings()
        return [
            *self.login(0),
            *(
                shutil.which("mpirun"),
                "--allow-run-as-root",
                "--bind-to",
                "none",
                "--oversubscribe",
            ),
            *("-H", ",".join(map("{}:{}".format, self.addresses, ranks))),
            *("-np", str(sum(ranks))),
            *(word for setting in settings.items() for word in ("--mca", *setting)),
        ]

    def login(self, host):
        """The start of a command that runs on that host."""
        return ["sh", str(LOGIN), self._prefix, self.addresses[host], "--"]

    def for_horovodrun(self, folder):
        """Its variables. It logs in by a program named ssh, which is made in `folder`."""
        ssh = folder / "ssh"
        ssh.write_text(
            f'#!/bin/sh\nwhile [ "$1" = -o ]; do shift 2; done\nhost=$1; shift\n'
            f'while [ "$1" = -o ]; do shift 2; done\nexec sh {LOGIN} {self._prefix} "$host" "$@"\n'
        )
        ssh.chmod(0o755)
        settings = {f"OMPI_MCA_{name}": value for name, value in self._mpi_settings().items()}
        return {**settings, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}

    def _mpi_settings(self):
        return {
            "plm_rsh_agent": f"sh {LOGIN} {self._prefix}",
            "plm_rsh_no_tree_spawn": "1",
            "oob_tcp_if_include": "eth0",
            "btl_tcp_if_include": "eth0",
            "rtc": "^hwloc",  # the hosts share one /tmp and one address space layout
        }

    def cut(self, host):
        _run("ip", "-n", self._switch, "link", "set", f"port{host}", "down")

    def _build(self):
        self._add_namespace(self._switch)
        on_switch = ("ip", "-n", self._switch, "link")
        _run(*on_switch, "add", "bridge0", "up", "type", "bridge")
        for host, address in enumerate(self.addresses):
            name, port = f"{self._prefix}-{address}", f"port{host}"
            self._add_namespace(name)
            _run(*on_switch, "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
            _run(*on_switch, "set", port, "master", "bridge0", "up")
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _run("ip", "-n", name, "link", "set", device, "up")
            if self._rate:
                limit = ("tbf", "rate", self._rate, "burst", "256kb", "latency", "50ms")
                _run("tc", "-n", name, "qdisc", "add", "dev", "eth0", "root", *limit)
        if self._round_trip_ms:
            self._delay_first_link()

    def _delay_first_link(self):
        on_switch = "ip", "-n", self._switch
        _run(*on_switch, "link", "add", "bridge1", "up", "type", "bridge")
        _run(*on_switch, "link", "set", "port0", "master", "bridge1")
        for tap, bridge in ("near", "bridge1"), ("far", "bridge0"):
            _run(*on_switch, "tuntap", "add", tap, "mode", "tap")
            _run(*on_switch, "link", "set", tap, "master", bridge, "up")
        script = sys.executable, DELAY_LINE, "near", "far", str(self._round_trip_ms / 2)
        command = "ip", "netns", "exec", self._switch, *script
        line = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(line.kill)
        line.stdout.readline()

    def _add_namespace(self, name):
        _run("ip", "netns", "add", name)
        self.callback(_run, "ip", "netns", "delete", name)


def main():
    parser = argparse.ArgumentParser(description="Runs a command on 2 hosts of 2 ranks.")
    parser.add_argument("--rate", help="of each host's link, such as 1gbit")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    try:
        with Hosts(rate=args.rate) as hosts:
            return subprocess.run([*hosts.mpirun(2), *args.command]).returncode
    except Unavailable as reason:
        print(f"Skipped, since network namespaces are not available here: {reason}")
        return 0


if __name__ == "__main__":
    sys.exit(main())
