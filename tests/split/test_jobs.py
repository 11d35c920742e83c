"""Whole jobs under --split: how they end, other transports, and the tester's programs."""

import re

import pytest
from harness.launch import ROOT

from split import runs, test_models

TRAINING = """
import sys, time
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

new = mx.np.array if mx.npx.is_np_array() else mx.nd.array
net = gluon.nn.Dense(1, in_units=4)
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd")
for step in range(4):
    scale = time.time_ns() % 100003 if step == 2 and sys.argv[2:] else 1
    with autograd.record():
        loss = net(new(np.ones((int(sys.argv[1]), 4), "float32") * scale))
    loss.backward()
    trainer.step(1)
    print("step", step)
"""


@pytest.mark.once
def test_ranks_that_go_by_the_clock_fail_before_their_step(tmp_path):
    done = runs.split(tmp_path, TRAINING, 6, "by the clock")
    assert done.status != 0
    assert "The ranks have parted ways: they have different inputs" in done.stderr
    assert "step 2" not in done.stdout


@pytest.mark.once
def test_a_job_that_has_split_nothing_says_so_once(tmp_path):
    done = runs.split(tmp_path, TRAINING, 1, ranks=2).check()
    assert done.stderr.count("--split has split nothing") == 1


@pytest.mark.once
def test_under_gloo_and_without_shared_memory(tmp_path):
    names = "convolutions_with_batch_norm", "gradients_of_inputs", "uneven_and_tiny_batches"
    expected = test_models.reports(runs.alone(tmp_path, test_models.SCRIPT, *names))
    variables = {"KVSTORE_HVD_SHARED_MEMORY": "0"}
    run = runs.split(tmp_path, test_models.SCRIPT, *names, ranks=2, by="gloo", env=variables)
    stdout, stderr = (re.sub(r"\[0\]<std...>:", "", text) for text in (run.stdout, run.stderr))
    run = run._replace(stdout=stdout, stderr=stderr)
    for name in names:
        test_models.check(name, expected, run)


def test_the_testers_programs(tmp_path):
    done = runs.split(tmp_path, ROOT / "tests" / "fuzz" / "under_split.py", 0, 6, 0, ranks=2)
    assert int(re.search(r"(\d+) calls were split", done.check().stdout)[1]) > 10
