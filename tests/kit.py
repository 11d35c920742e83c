"""Models, data and the oracle: a scenario runs on the ranks, and again as one plain process."""

import hashlib
import importlib
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

MXNET_2 = mx.__version__.startswith("2.")
amp = importlib.import_module("mxnet.amp.amp" if MXNET_2 else "mxnet.contrib.amp.amp")
only_mxnet_1 = pytest.mark.skipif(MXNET_2, reason="MXNet 2 lacks this")
both_modes = pytest.mark.parametrize("sharded", [False, True], ids=["replicated", "sharded"])


def array(values, dtype="float32", context=None):
    """In the class that Gluon uses at the moment."""
    made = mx.nd.array(np.asarray(values), context, dtype)
    return made.as_np_ndarray() if mx.util.is_np_array() else made


def parameter(block, name, **options):
    made = gluon.Parameter(name, **options) if MXNET_2 else block.params.get(name, **options)
    setattr(block, name, made)


class SparseGradient(gluon.Parameter):
    """Gluon refuses to allocate one in NumPy mode, though MXNet's operators work on it."""

    def _init_grad(self):
        with mx.util.np_array(False):
            super()._init_grad()


class SparseEmbedding(gluon.Block):
    """Embedding(sparse_grad=True), which MXNet 2.0 has only as an operator."""

    def __init__(self, rows, width, dtype="float32", init=None):
        super().__init__()
        options = {"shape": (rows, width), "dtype": dtype, "init": init, "grad_stype": "row_sparse"}
        if MXNET_2:
            self.weight = SparseGradient("weight", **options)
        else:
            parameter(self, "weight", **options)

    def forward(self, ids):
        table, options = self.weight.data().as_nd_ndarray(), {"sparse_grad": True}
        rows = mx.nd.Embedding(ids.as_nd_ndarray(), table, *table.shape, table.dtype, **options)
        return rows.as_np_ndarray() if isinstance(ids, mx.np.ndarray) else rows


def parameters(net):
    return net._collect_params_with_prefix()


def weights(net):
    ready = {name: p for name, p in parameters(net).items() if p._data is not None}
    return {name: p._reduce().asnumpy() for name, p in ready.items()}


def scale_losses(trainer):
    """Without amp.init(), which would rewrite all operators for the rest of the job."""
    with mock.patch.multiple(amp, _amp_initialized=True, _amp_loss_scale_initialized=True):
        amp.init_trainer(trainer)


def sequence(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def mlp(deferred=False):
    sizes = (0, 0, 0) if deferred else (5, 7, 11)
    return sequence(
        nn.Dense(7, "tanh", in_units=sizes[0]),
        nn.Dense(11, "tanh", in_units=sizes[1]),
        nn.Dense(1, in_units=sizes[2]),
    )


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_near(found[name], expected[name], tolerance, name)


def assert_near(found, expected, tolerance=1e-5, name=""):
    assert_allclose(found, expected, tolerance, tolerance, name)


def assert_allclose(found, expected, rtol=1e-7, atol=0, err_msg=""):
    """NumPy's function of this name, like its assert_array_equal, takes NaN for equal to NaN."""
    np.testing.assert_allclose(found, expected, rtol, atol, equal_nan=False, err_msg=err_msg)


def assert_array_equal(found, expected):
    if type(found) is type(expected) is np.ndarray and np.array_equal(found, expected):
        return  # the call below makes a dozen passes over a large array
    np.testing.assert_array_equal(found, expected)
    assert not np.isnan(found).any(), "NaN equals nothing"


def assert_identical(kv, values):
    digests = {name: hashlib.sha1(value.tobytes()).hexdigest() for name, value in values.items()}
    assert kv.allgather_object(digests) == [digests] * kv.num_workers


class Side:
    """One rank of `kv` with its own seed and samples, or with `alone` one process that has rank
    0's seed, all the samples and no store."""

    def __init__(self, kv, alone=False, sharded=False, sizes=None, shape=(5,)):
        self.kv, self.alone, self.sharded, self.shape = kv, alone, sharded, shape
        self.sizes = sizes or [4] * kv.num_workers
        self.ranks = list(range(kv.num_workers)) if alone else [kv.rank]

    def start(self, net, seed=0, contexts=None):
        mx.random.seed(100 * seed + self.ranks[0])
        net.initialize(mx.init.Xavier(), contexts)
        return net

    def trainer(self, net, optimizer="adam", settings=None, **options):
        params = net.collect_params() if hasattr(net, "collect_params") else net
        if isinstance(optimizer, str):
            settings = {"learning_rate": 0.05, **(settings or {})}
        ours = {"kvstore": self.kv, "update_on_kvstore": self.sharded or None, **options}
        return gluon.Trainer(
            params, optimizer, settings, **({"kvstore": None} if self.alone else ours)
        )

    def samples(self, step, rank):
        random = np.random.default_rng([step, rank])
        size = self.sizes[rank]
        return random.normal(size=(size, *self.shape)), random.normal(size=(size, 1))

    def batch(self, step, dtype="float32"):
        parts = zip(*(self.samples(step, rank) for rank in self.ranks))
        return [array(np.concatenate(part), dtype) for part in parts]

    def backward(self, net, step, dtype="float32"):
        x, y = self.batch(step, dtype)
        with mx.autograd.record():
            loss = (net(x) - y) ** 2
        loss.backward()

    def train(self, net, trainer, steps, **options):
        for step in range(steps) if isinstance(steps, int) else steps:
            self.backward(net, step)
            trainer.step(sum(self.sizes), **options)
        return weights(net)


def compare(kv, scenario, tolerance=1e-5, **options):
    """`scenario(side)` returns named arrays, which must be one process's, and the same bits on
    all ranks."""
    found = scenario(Side(kv, **options))
    assert_identical(kv, found)
    assert found
    if kv.rank == 0:  # the others hold the same bits
        assert_close(found, scenario(Side(kv, alone=True, **options)), tolerance)
    return found
