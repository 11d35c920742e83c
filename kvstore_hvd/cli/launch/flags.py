"""horovodrun's command line, read by its own parser, and the hosts that each start may use."""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from horovod.runner import launch
from horovod.runner.util import network, remote

from kvstore_hvd import hooks
from kvstore_hvd.cli.launch import hosts
from kvstore_hvd.cli.run import BALANCE_NEEDS_SPLIT

_GROW_AFTER = 60
_OWN = argparse.ArgumentParser(
    "kvstore-hvd launch",
    "%(prog)s -np N [--split [--balance]] [--restarts K] [horovodrun's flags] script.py [ARG ...]",
    "Runs horovodrun, passes signals on to the ranks, and leaves no process behind.",
    "-np N gives the number of ranks, and -H HOST:SLOTS,... their hosts. These are flags of "
    "horovodrun, and `horovodrun --help` lists the others.",
    add_help=False,
    allow_abbrev=False,
)
_OWN.add_argument("--help", action="help", help="show this message")
_OWN.add_argument(
    "--split", action="store_true", help="distribute a script that was written for one process"
)
_OWN.add_argument(
    "--balance", action="store_true", help="with --split, give faster ranks more of each batch"
)
_OWN.add_argument(
    "--restarts", type=int, default=0, metavar="K", help="start a failed job again, up to K times"
)
_OWN.add_argument(
    "--grow-after",
    type=float,
    metavar="SECONDS",
    help="restart a job that calls preempted on more hosts, once --host-discovery-script has "
    f"listed them for so long (default: {_GROW_AFTER}; inf for never)",
)


class CommandLine(NamedTuple):
    """horovodrun's flags, and the command that every rank runs."""

    restarts: int
    flags: list[str]
    settings: argparse.Namespace
    command: list[str]
    splits: bool
    grow_after: float

    @classmethod
    def read(cls, words: Sequence[str]) -> CommandLine:
        """The command begins at the first word that is neither a flag nor a flag's value. Horovod's
        parser must not see the words after that, some of which it would take for its own."""
        for start in (n for n, word in enumerate(words) if not word.startswith("-")):
            with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
                own, flags = _OWN.parse_known_args([one for one in words[:start] if one != "--"])
                if (settings := _parse([*flags, "command"])).command == ["command"]:
                    break
        else:
            _parse([*_OWN.parse_known_args(words)[1], "command"])  # says what is wrong with a flag
            sys.exit("kvstore-hvd launch: name the script after the flags, as in `-np 2 train.py`.")
        if not settings.host_discovery_script and (settings.min_num_proc or settings.max_num_proc):
            sys.exit("kvstore-hvd launch: --min-np and --max-np need --host-discovery-script.")
        if (settings.num_proc or settings.min_num_proc or 0) < 1:
            sys.exit("kvstore-hvd launch: give the number of ranks, at least 1, as in `-np 2`.")
        if own.restarts < 0:
            sys.exit("kvstore-hvd launch: --restarts must not be negative.")
        if own.grow_after is not None and not settings.host_discovery_script:
            sys.exit("kvstore-hvd launch: --grow-after needs --host-discovery-script.")
        grow_after = _GROW_AFTER if own.grow_after is None else own.grow_after
        if not grow_after >= 0:
            sys.exit("kvstore-hvd launch: --grow-after takes 0 or more seconds, or inf for never.")
        command = _runnable(list(words[start:]))
        if own.split:
            command = _splitting(command, own.balance)
        elif own.balance:
            sys.exit(f"kvstore-hvd launch: {BALANCE_NEEDS_SPLIT}")
        line = cls(own.restarts, flags, settings, command, own.split, grow_after)
        if not 1 <= line.least_ranks <= line.most_ranks:
            sys.exit(
                f"kvstore-hvd launch: the job is to have at least {line.least_ranks} ranks, and at "
                f"most {line.most_ranks}. Give 1 <= --min-np <= --max-np; both default to -np."
            )
        return line

    @property
    def least_ranks(self) -> int:
        return self.settings.min_num_proc or self.settings.num_proc

    @property
    def most_ranks(self) -> int:
        return self.settings.max_num_proc or self.settings.num_proc or sys.maxsize

    def lack_of_room(self, slots: dict[str, int]) -> str | None:
        if (room := sum(slots.values())) >= self.least_ranks:
            return None
        return f"the hosts have room for {room} ranks, and the job needs {self.least_ranks}"

    def fixed_hosts(self) -> dict[str, int]:
        """The slots of -H or --hostfile, if any. All count, as --mpi-args may place ranks."""
        if not (self.settings.hosts or self.settings.hostfile):
            return {}
        found = self._listed()
        if problem := self.lack_of_room(found):
            sys.exit(f"kvstore-hvd launch: {problem}. Give them more slots, or lower -np.")
        return found

    def overrides(self, slots: dict[str, int]) -> dict[str, object]:
        """The settings of horovodrun's that make it use these hosts."""
        # Its cache lies under HOME, which may be read-only, and would vouch for a lost host.
        changed: dict[str, object] = {"disable_cache": True, "slots": None}
        if slots:
            changed["hosts"] = ",".join(f"{host}:{count}" for host, count in slots.items())
        if self.settings.host_discovery_script:
            changed.update(host_discovery_script=None, min_num_proc=None, max_num_proc=None)
            changed["num_proc"] = sum(slots.values())
            if not network.filter_local_addresses(list(slots)):
                changed["nics"] = None  # on this host alone, Horovod takes only the loopback
        return changed

    def on_host(self, host: str, command: list[str]) -> str:
        """A shell command that runs `command` there, in the way that horovodrun would."""
        if host == socket.gethostname() or not network.filter_local_addresses([host]):
            return shlex.join(command)
        login = self.settings.ssh_port, self.settings.ssh_identity_file
        words = shlex.quote(shlex.join(command))
        return remote.get_remote_command(words, shlex.quote(host), *login, timeout_s=10)

    def _listed(self) -> dict[str, int]:
        settings = self.settings
        try:
            if settings.hosts:
                lines = settings.hosts.split(",")
            else:
                lines = hosts.lines_of(Path(settings.hostfile).expanduser().read_bytes())
            return hosts.from_file(hosts.parse(lines), settings.slots, settings.num_proc)
        except (OSError, ValueError) as error:
            sys.exit(f"kvstore-hvd launch: {settings.hostfile or '-H'}: {error}")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    # Horovod demands -np even beside --min-np.
    command = ["kvstore-hvd launch", "-np", "0", *words]
    with hooks.assigned(sys, "argv", command, "Horovod's parser reads nothing else."):
        return launch.parse_args()


def _runnable(command: list[str]) -> list[str]:
    if os.path.isfile(command[0]) and (command[0].endswith(".py") or not shutil.which(command[0])):
        return [sys.executable, *command]
    if not shutil.which(command[0]):
        sys.exit(f"kvstore-hvd launch: there is no script or program {command[0]!r}.")
    return command


def _splitting(command: list[str], balance: bool) -> list[str]:
    """The same Python script, under `run --split`."""
    python, *rest = command
    options = list(itertools.takewhile(lambda word: word.startswith("-"), rest))
    script = rest[len(options) :]
    if not os.path.basename(python).startswith("python"):
        python, options, script = sys.executable, [], [shutil.which(python) or python, *rest]
        with open(script[0], "rb") as file:
            is_script = b"python" in file.readline(256)
    else:
        is_script = bool(script) and os.path.isfile(script[0]) and not {"-m", "-c"} & {*options}
    if not is_script:
        sys.exit(
            "kvstore-hvd launch: --split needs a Python script, as in `--split -np 2 train.py`. In "
            "a shell script, leave --split out here, and write `kvstore-hvd run --split train.py` "
            "in place of `python train.py`."
        )
    flags = ["--split", "--balance"] if balance else ["--split"]
    return [python, *options, "-m", "kvstore_hvd", "run", *flags, *script]
