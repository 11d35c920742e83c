"""Runs a one-process script as it is and under --split, and compares what the two leave."""

import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import launch

NUMBER = r"-?\d+\.\d+(?:e[-+]\d+)?"
# The shell keeps the streams apart. Tests that run in the background inherit an ignored SIGINT.
_SHELL = 'exec env --default-signal=INT "$@" <../stdin >../stdout 2>../stderr'
_REDIRECTED = "sh", "-c", _SHELL, "sh"


class Run(NamedTuple):
    """A script that has ended."""

    status: int
    stdout: str
    stderr: str
    folder: Path

    def files(self):
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.folder)) for path in found)

    def check(self):
        assert self.status == 0, self.stdout + self.stderr
        return self


def alone(tmp_path, script, *arguments, **options):
    return _run(tmp_path / "alone", [sys.executable], script, arguments, **options)


def split(tmp_path, script, *arguments, ranks=3, by="mpirun", flags=(), **options):
    """`by` is "launch", or a controller of harness.launch, which starts sooner."""
    if by == "launch":
        command = ["kvstore-hvd", "launch", "--split", "-np", ranks, "-H", f"localhost:{ranks}"]
    else:
        command = [*launch.launcher(ranks, by), "kvstore-hvd", "run", "--split"]
    return _run(tmp_path / f"split-{by}-{ranks}", [*command, *flags], script, arguments, **options)


def assert_same_text(got, expected, rtol=1e-4, atol=1e-5):
    """The same but for the rounding of its decimal numbers."""
    assert re.sub(NUMBER, "#", got) == re.sub(NUMBER, "#", expected)
    numbers = ([float(number) for number in re.findall(NUMBER, text)] for text in (got, expected))
    np.testing.assert_allclose(*numbers, rtol=rtol, atol=atol, equal_nan=False)


def _run(home, command, script, arguments, env=None, timeout=240, stdin=""):
    """`script` is a path, or the script's text."""
    folder = home / "work"
    folder.mkdir(parents=True, exist_ok=True)
    (home / "stdin").write_text(stdin)
    if not isinstance(script, Path):
        (home / "train.py").write_text(textwrap.dedent(script))
        script = home / "train.py"
    # Without a seed for hashes, `run --split` would start Python twice.
    variables = {"PYTHONPATH": launch.JOB_PATH, "PYTHONHASHSEED": "0", **(env or {})}
    words = *_REDIRECTED, *command, script, *arguments
    job = launch.run(*words, cwd=folder, env=variables, timeout=timeout)
    assert not job.survivors
    return Run(job.status, (home / "stdout").read_text(), (home / "stderr").read_text(), folder)
