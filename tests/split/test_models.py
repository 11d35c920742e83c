"""Each of scenarios.py gives one process's numbers, and is split or not as its mark says."""

import json
import re
from pathlib import Path

import numpy as np

from split import runs, scenarios

SCRIPT = Path(scenarios.__file__)


def reports(run):
    lines = [line for line in run.check().stdout.splitlines() if line.startswith("{")]
    return {found["name"]: found for found in map(json.loads, lines)}


def check(name, expected, run):
    got, scenario = reports(run)[name], scenarios.SCENARIOS[name]
    assert "error" not in expected[name], expected[name]["error"]
    assert "error" not in got, got["error"]
    said = re.search(rf"<{name}>\n(.*?)(^<\w+>$|\Z)", run.stderr, re.DOTALL | re.MULTILINE)[1]
    messages = [line for line in said.splitlines() if "kvstore_hvd" in line]
    assert len(messages) == bool(scenario.message), said
    assert all(scenario.message in message for message in messages), said
    assert bool(got["split"]) == scenario.splits, said
    assert len(got["values"]) == len(expected[name]["values"])
    for one, other in zip(got["values"], expected[name]["values"]):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_every_scenario(tmp_path):
    """One test, so that the two runs are made once."""
    expected, run = reports(runs.alone(tmp_path, SCRIPT)), runs.split(tmp_path, SCRIPT)
    faults = []
    for name in scenarios.SCENARIOS:
        try:
            check(name, expected, run)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n\n".join(faults)
