"""Runs the manual's code samples: each page's in order as one script, and each wrong one alone."""

import re

import mxnet as mx
import numpy as np
import pytest
from harness.launch import ROOT
from kit import array, assert_identical, assert_near, sequence, weights
from mxnet import autograd, gluon

import kvstore_hvd

pytestmark = pytest.mark.splits

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTION = re.compile(r"^## (.*?)\n(.*?)(?=^## |\Z)", re.M | re.S)
PITFALLS = dict(SECTION.findall((ROOT / "docs" / "pitfalls.md").read_text()))

# What a script has around a sample of the pitfalls.
TRAINER = 'trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, kvstore=kv)'
BACKWARD = "with autograd.record():\n    loss = loss_of(net(x), y)\nloss.backward()"
STEP = "trainer.step(len(x) * kv.num_workers)"


def what_samples_assume(kv):
    """A classifier, its data, and a batch that is the same on all ranks."""
    random = np.random.default_rng(0)
    features, labels = (
        random.normal(size=(200, 16)).astype("float32"),
        random.integers(10, size=200),
    )
    dataset = gluon.data.ArrayDataset(features, labels.astype("float32"))
    net = sequence(gluon.nn.Dense(32, "relu", in_units=16), gluon.nn.Dense(10, in_units=32))
    mx.random.seed(kv.rank)
    net.initialize()
    loader = gluon.data.DataLoader(dataset, 32, sampler=kvstore_hvd.DistributedSampler(dataset, kv))
    return {
        **{"mx": mx, "gluon": gluon, "autograd": autograd, "kvstore_hvd": kvstore_hvd, "kv": kv},
        **{"net": net, "loss_of": gluon.loss.SoftmaxCrossEntropyLoss()},
        **{"dataset": dataset, "loader": loader, "x": array(features[:8]), "y": array(labels[:8])},
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_samples(kv, page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = what_samples_assume(kv)
    trained = names["net"]
    for sample in SAMPLE.findall(page.read_text()):
        code = compile(sample, page.name, "exec")
        if not sample.startswith(("# Wrong", "# Before", "# One process")):
            exec(code, names)
    kvstore_hvd.checkpoint.exists(folder)  # waits for a save in the background
    if names["net"] is not trained and "trainer" in names:  # the page has made its own
        trained = names["net"]
    if any(p._trainer is not None for p in trained.collect_params().values()):
        assert_identical(kv, weights(trained))


class Script:
    """A script that the samples of one section of the pitfalls are a part of."""

    def __init__(self, kv, heading):
        self.names = what_samples_assume(kv)
        self.wrong, self.right = SAMPLE.findall(PITFALLS[heading])

    def run(self, *samples):
        for sample in samples:
            exec(sample, self.names)
        return self.names


def the_trainer_comes_late(kv, script):
    with pytest.raises(RuntimeError, match="gradient before it had the other ranks' value"):
        script.run(script.wrong, STEP)


def the_step_is_too_large(kv, script):
    def change(step):
        bias = script.names["net"][1].bias
        before = bias.data().asnumpy()
        script.run(BACKWARD, step)
        after = bias.data().asnumpy()
        for name, parameter in script.names["net"].collect_params().items():
            parameter.set_data(start[name])
        return after - before

    parameters = script.run(TRAINER)["net"].collect_params()
    start = {name: parameter.data().copy() for name, parameter in parameters.items()}
    right = change(script.right)
    assert abs(right).max() > 1e-3
    assert_near(change(script.wrong), right * kv.num_workers)


def every_rank_has_all_samples(kv, script):
    def samples(sample):
        return sum(len(x) for x, _ in script.run(sample)["loader"])

    assert samples(script.wrong) == len(script.names["dataset"])
    assert samples(script.right) == len(script.names["dataset"]) / kv.num_workers


def one_rank_makes_a_collective_call(kv, script):
    with pytest.raises(RuntimeError, match=r"(?s)in different calls.*kv\.allreduce\(\)"):
        script.run("loss = loss_of(net(x), y)", script.wrong, "kv.barrier()")


def the_ranks_decide_differently(kv, script):
    def decisions(sample):
        return kv.allgather_object(bool(script.run(sample)["is_good_enough"]))

    script.names["loss"] = array([0.05 + kv.rank])
    assert decisions(script.wrong) == [True, False]
    assert decisions(script.right) == [False, False]


def one_rank_changes_the_rate(kv, script):
    script.run(TRAINER, BACKWARD, STEP, script.wrong, BACKWARD)
    with pytest.raises(ValueError, match=r"The ranks disagree in .*0\.001"):
        script.run(STEP)


def one_rank_loads_weights(kv, script):
    script.run(TRAINER, "if kv.rank == 0: net.save_parameters('best.params')", BACKWARD, STEP)
    with pytest.raises(RuntimeError, match="gradient before it had the other ranks' value"):
        script.run(script.wrong, BACKWARD, STEP)


GOES_WRONG = {
    "Making the Trainer after the first backward pass": the_trainer_comes_late,
    "Passing one rank's batch size": the_step_is_too_large,
    "Giving every rank the same data": every_rank_has_all_samples,
    "A collective on one rank": one_rank_makes_a_collective_call,
    "Deciding by one rank's loss": the_ranks_decide_differently,
    "Changing the learning rate on one rank": one_rank_changes_the_rate,
    "Loading weights on one rank in mid-run": one_rank_loads_weights,
}
# Horovod starts once in a process, so tests/test_start.py has this one.
NEEDS_A_NEW_JOB = "Starting Horovod before the store"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("heading", [heading for heading in PITFALLS if heading != NEEDS_A_NEW_JOB])
def test_a_wrong_sample_goes_wrong_as_the_page_says(kv, heading, folder, monkeypatch):
    monkeypatch.chdir(folder)
    GOES_WRONG[heading](kv, Script(kv, heading))


@pytest.mark.ranks(1)
def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    owners = kvstore_hvd, kvstore_hvd.nn, kvstore_hvd.checkpoint
    classes = kvstore_hvd.Horovod, kvstore_hvd.Pipeline, kvstore_hvd.DistributedSampler
    classes += (kvstore_hvd.DistributedLoader,)
    names = [name for owner in owners for name in owner.__all__]
    names += [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
