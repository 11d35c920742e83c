"""Holds each cell of docs/combinations.md true, with one model that takes any two features."""

import contextlib
import re

import mxnet as mx
import numpy as np
import pytest
from harness.launch import ROOT
from kit import (
    MXNET_2,
    SparseEmbedding,
    amp,
    array,
    assert_close,
    assert_identical,
    parameter,
    parameters,
    weights,
)
from models import assert_parts_close, own_part
from mxnet import gluon

import kvstore_hvd
from kvstore_hvd import nn

pytestmark = pytest.mark.splits

PAGE = (ROOT / "docs" / "combinations.md").read_text()
ERRORS = dict(re.findall(r"^\| (\d+) \| `(.*?)` \|", PAGE, re.M))
SETTINGS = {"learning_rate": 0.1, "momentum": 0.9}
LAMB_SETTINGS = {"learning_rate": 0.02, "epsilon": 0.1}
LOSSY = [
    {"type": "2bit", "threshold": 0.05},
    {"type": "1bit", "threshold": 0},
    {"type": "powersgd", "rank": 1},
]
WORDS, SAMPLES, STEPS = 20, 4, 4


def cells():
    """The features of each cell that this MXNet can run, and the cell's text."""
    lines = re.search(r"(^\|.*\n)+", PAGE, re.M)[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    table = {name: dict(zip(header[1:], texts)) for name, *texts in rows}
    alone = table["MXNet 2.0" if MXNET_2 else "MXNet 1.9"]
    yield from (pytest.param({name}, text, id=name) for name, text in alone.items())
    for place, first in enumerate(header[1:]):
        for second in header[place + 2 :]:
            if alone[first] == alone[second] == "yes" and table[second][first]:
                yield pytest.param({first, second}, table[second][first], id=f"{first}+{second}")


class SparseTable(gluon.Block):
    def __init__(self):
        super().__init__()
        parameter(self, "weight", shape=(WORDS, 6), grad_stype="row_sparse")

    def forward(self, words):
        return mx.nd.Embedding(words, self.weight.data(), WORDS, 6, sparse_grad=True)


class LegacyDense(gluon.Block):
    """MXNet 2's own layers need its NumPy mode, which has no sparse arrays."""

    def __init__(self, units, activation=None, *, in_units):
        super().__init__()
        self.activation = activation
        parameter(self, "weight", shape=(units, in_units))
        parameter(self, "bias", shape=(units,), init="zeros")

    def forward(self, x):
        weight, bias = self.weight.data(), self.bias.data()
        y = mx.nd.FullyConnected(x, weight, bias, num_hidden=len(weight))
        return mx.nd.Activation(y, self.activation) if self.activation else y


class Run:
    """The features on the ranks of `mesh`. Without one it is the oracle: one process, with those
    features that change what one process computes."""

    def __init__(self, features, replicas, mesh=None, compression=None, schedule="1f1b"):
        self.schedule = schedule
        self.optimizer = ("lamb", LAMB_SETTINGS) if "LAMB" in features else ("sgd", SETTINGS)
        self.features, self.mesh, self.compression = features, mesh, compression
        self.dense = LegacyDense if MXNET_2 and "sparse" in features else gluon.nn.Dense
        self.ranks = [mesh.data.rank] if mesh else range(replicas)
        self.steps = [STEPS] + [STEPS // 2 if "join" in features else STEPS] * (replicas - 1)

    def spreads(self, feature):
        return bool(self.mesh) and feature in self.features

    def batches(self):
        for step in range(max(self.steps[rank] for rank in self.ranks)):
            active = [rank for rank in self.ranks if step < self.steps[rank]]
            draws = [np.random.default_rng([step, r]).integers(0, WORDS, SAMPLES) for r in active]
            words = np.concatenate(draws)
            labels = np.cos(words)[:, None]
            if "AMP" in self.features and step == 1 and 0 in active:
                labels[0] = np.inf  # one rank's overflow makes all skip the step
            yield array(words), array(labels)

    def table(self):
        if self.spreads("tables"):
            return nn.ShardedEmbedding(WORDS, 6, kvstore=self.mesh.data)
        if "tables" in self.features and not MXNET_2:  # whose SGD is not lazy unless asked
            return SparseEmbedding(WORDS, 6)
        return SparseTable() if "sparse" in self.features else gluon.nn.Embedding(WORDS, 6)

    def hidden_layers(self):
        if not self.spreads("slicing"):
            return self.dense(16, "tanh", in_units=6), self.dense(9, in_units=16)
        return (
            nn.ColumnDense(16, "tanh", in_units=6, kvstore=self.mesh.tensor),
            nn.RowDense(9, in_units=16, kvstore=self.mesh.tensor),
        )

    def joined(self, trainer):
        return kvstore_hvd.join(trainer) if self.spreads("join") else contextlib.nullcontext()

    def train(self):
        mx.random.seed(self.ranks[0])
        return self.train_module() if "Module" in self.features else self.train_gluon()

    def train_gluon(self):
        def loss_of(outputs, labels):
            loss = (outputs - labels) ** 2
            if "AMP" not in self.features:
                return loss
            with amp.scale_loss(loss, trainer) as scaled:
                return scaled

        self.model = model = gluon.nn.Sequential()
        model.add(self.table(), *self.hidden_layers(), self.dense(1, in_units=9))
        if self.spreads("pipeline"):
            stages = {"kvstore": self.mesh.pipeline, "schedule": self.schedule}
            self.model = model = kvstore_hvd.Pipeline(model, loss_of, **stages)
        model.initialize(mx.init.Xavier())
        store = self.mesh and self.mesh.data
        trainer = gluon.Trainer(
            model.collect_params(),
            *self.optimizer,
            store,
            self.compression,
            self.spreads("sharding"),
        )
        if "AMP" in self.features:
            amp.init_trainer(trainer)
        with self.joined(trainer):
            for words, labels in self.batches():
                if self.spreads("pipeline"):
                    model.forward_backward(words, labels)
                else:
                    with mx.autograd.record():
                        loss = loss_of(model(words), labels)
                    loss.backward()
                trainer.step(len(words) * (store.num_workers if store else 1))
        return weights(model)

    def train_module(self):
        module_class, size = mx.mod.Module, SAMPLES * len(self.ranks)
        table = {"input_dim": WORDS, "output_dim": 6, "sparse_grad": "sparse" in self.features}
        hidden = mx.sym.Embedding(mx.sym.var("data"), name="table", **table)
        if self.spreads("slicing"):
            hidden = self.hidden_layers()[0](hidden)
        if self.spreads("tables"):
            hidden = self.table()(mx.sym.var("data"))
        hidden = mx.sym.FullyConnected(hidden, num_hidden=16, name="hidden").tanh()
        output = mx.sym.FullyConnected(hidden, num_hidden=1, name="output")
        symbol = mx.sym.LinearRegressionOutput(output, mx.sym.var("label"))
        module = module_class(symbol, ["data"], ["label"], compression_params=self.compression)
        if self.spreads("pipeline"):
            kvstore_hvd.Pipeline([module], kvstore=self.mesh.pipeline)
        module.bind([("data", (size,))], [("label", (size, 1))])
        module.init_params(mx.init.Xavier())
        module.init_optimizer(self.mesh.data if self.mesh else "local", *self.optimizer)
        if "AMP" in self.features:
            amp.init_trainer(module)
        with self.joined(module):
            for words, labels in self.batches():
                module.forward_backward(mx.io.DataBatch([words], [labels]))
                module.update()
        return {name: value.asnumpy() for name, value in module.get_params()[0].items()}


def check(features, mesh, compression, schedule):
    ours = Run(features, mesh.data.num_workers, mesh, compression, schedule)
    found = ours.train()
    assert_identical(mesh.data, found)
    oracle = Run(features, mesh.data.num_workers)
    expected = oracle.train()
    assert all(np.isfinite(value).all() for value in found.values())

    def compare(tolerance):
        if "Module" in features:
            assert_close(found, expected, tolerance)
        else:
            assert_parts_close(ours.model, oracle.model, "data", tolerance)

    if "lossy" not in features:
        compare(1e-3 if compression else 1e-5)
        return
    with pytest.raises(AssertionError):  # or nothing was compressed
        compare(1e-4)
    untrained = Run(features, mesh.data.num_workers)
    untrained.steps = [0] * mesh.data.num_workers
    start = untrained.train()
    if "Module" not in features:
        own = parameters(ours.model)
        found = {name: one.list_data()[0].asnumpy() for name, one in own.items()}
        expected, start = (
            {n: own_part(p, parameters(run.model)[n].data().asnumpy()) for n, p in own.items()}
            for run in (oracle, untrained)
        )
    lossy, exact = (
        np.concatenate([(end[name] - start[name]).ravel() for name in found])
        for end in (found, expected)
    )
    products = mesh.world.allreduce(np.array([lossy @ exact, lossy @ lossy, exact @ exact]))
    cosine = products[0] / np.sqrt(products[1] * products[2])
    assert cosine > 0.2, "the weights must move the way that the exact ones do"


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("features", "cell"), list(cells()))
def test_a_combination(features, cell, small_buckets, monkeypatch, request):
    if "sparse" in features:
        request.getfixturevalue("legacy_mode")
    # amp.init() itself would rewrite all operators for the rest of the job.
    monkeypatch.setattr(amp, "_amp_initialized", True)
    monkeypatch.setattr(amp, "_amp_loss_scale_initialized", True)
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", str(int(features == {"sharding", "Module"})))
    sizes = {"tensor": 1 + ("slicing" in features), "pipeline": 1 + ("pipeline" in features)}
    compressions = [{"type": "fp16"}] if "fp16" in features else [None]
    for compression in LOSSY if "lossy" in features else compressions:
        mesh = kvstore_hvd.Mesh(**sizes, kvstore=small_buckets)
        if cell == "yes" or (cell.startswith("1.9 only") and not MXNET_2):
            for schedule in ["1f1b"] + ["interleaved"] * ("pipeline" in features):
                check(features, mesh, compression, schedule)
        else:
            error = ERRORS[re.fullmatch(r"(?:no|1.9 only) \((\d+)\)", cell)[1]]
            with pytest.raises(Exception, match=re.escape(error)):
                Run(features, mesh.data.num_workers, mesh, compression).train()
