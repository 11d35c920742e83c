"""--balance gives a slow rank fewer samples, and the result stays one process's."""

import re
from pathlib import Path

import pytest
from harness import launch

from split import runs, scenarios

SCRIPT = Path(__file__).with_name("scripts") / "slow_rank.py"


@pytest.mark.once
def test_a_slow_rank_gets_fewer_samples_of_the_calls_that_allow_it(tmp_path):
    expected = runs.alone(tmp_path, SCRIPT).check()
    got = runs.split(tmp_path, SCRIPT, by="launch", flags=["--balance"]).check()
    runs.assert_same_text(got.stdout, expected.stdout)
    shares = {name: int(n) for name, n in re.findall(r"^(\w+): \[(\d+)]", got.stderr, re.MULTILINE)}
    assert 2 <= shares["Gluon"] < 8
    assert shares["eights"] == 8
    assert scenarios.MXNET_2 or 2 <= shares["Module"] < 8
    assert "kvstore_hvd" not in got.stderr


@pytest.mark.once
@pytest.mark.parametrize("command", [["run"], ["launch", "-np", 2]], ids=["run", "launch"])
def test_it_needs_split(command):
    job = launch.run("kvstore-hvd", *command, "--balance", SCRIPT)
    assert job.status == 1
    assert "--balance needs --split" in job.output
