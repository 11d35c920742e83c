"""Runs the manual's code samples, each page's in order, as one script."""

import re

import mxnet as mx
import numpy as np
import pytest
from harness.launch import ROOT
from kit import array, assert_identical, sequence, weights
from mxnet import autograd, gluon

import kvstore_hvd

pytestmark = pytest.mark.splits

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
        if not sample.startswith(("# Wrong", "# Before")):
            exec(code, names)
    kvstore_hvd.checkpoint.exists(folder)  # waits for a save in the background
    if names["net"] is not trained and "trainer" in names:  # the page has made its own
        trained = names["net"]
    if any(p._trainer is not None for p in trained.collect_params().values()):
        assert_identical(kv, weights(trained))


@pytest.mark.ranks(1)
def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.ranks(1)
def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    owners = kvstore_hvd, kvstore_hvd.nn, kvstore_hvd.checkpoint
    classes = kvstore_hvd.Horovod, kvstore_hvd.Pipeline, kvstore_hvd.DistributedSampler
    names = [name for owner in owners for name in owner.__all__]
    names += [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
