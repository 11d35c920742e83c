"""A few of the trials of `make zoo`."""

import sys

import pytest
from harness.launch import ROOT, run


@pytest.mark.once
def test_a_net_with_batch_norm_and_a_recurrent_one_with_dropout():
    flags = "--models", "mobilenet0.25", "lstm", "--hybridized", "yes"
    env = {"PYTHONPATH": str(ROOT / "tests")}
    run(sys.executable, "-m", "zoo", *flags, env=env, timeout=600).check()
