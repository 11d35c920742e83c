"""hybridize() and export() around layers and functions that communicate."""

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, array, assert_near, compare, parameter, sequence
from models import assert_parts_close, dense
from mxnet import gluon

from kvstore_hvd import nn

pytestmark = pytest.mark.splits


def normal(*shape):
    return array(np.random.default_rng(shape).normal(size=shape))


def start(net):
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    return net


class Residual(gluon.HybridBlock):
    """A script's own block, with a weight of its own and a child that can be compiled."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.plain = inner, gluon.nn.Dense(4, "tanh", flatten=False, in_units=4)
        parameter(self, "gain", shape=(1, 4), init="ones")

    if MXNET_2:

        def forward(self, x):
            return x + self.gain.data() * self.plain(self.inner(x))

    else:

        def hybrid_forward(self, operators, x, gain):
            return x + operators.broadcast_mul(gain, self.plain(self.inner(x)))


def pair(kv):
    return sequence(dense(nn.ColumnDense, kv, 7, "tanh"), dense(nn.RowDense, kv, 4))


def train_twice(net, x):
    for _ in range(2):
        with mx.autograd.record():
            y = net(x)
            loss = y * y
        loss.backward()
    return y.asnumpy()


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("options", [{}, {"static_alloc": True, "static_shape": True}])
def test_a_scripts_block_around_sliced_layers(kv, options):
    ours, plain = (sequence(Residual(pair(store))) for store in (kv, None))
    calls = []
    ours.register_forward_hook(lambda *_: calls.append(1))
    found = []
    for net in (ours, plain):
        start(net)(normal(3, 4))  # a graph would draw the deferred weights in another order
        net.hybridize(**options)
        found.append(train_twice(net, normal(3, 4)))
    assert_near(*found)
    assert_parts_close(ours, plain, "grad")
    assert ours[0].plain._cached_op is not None
    assert len(calls) == 3


def test_a_layer_that_is_added_after_hybridize(kv):
    nets = [start(sequence(gluon.nn.Dense(4, in_units=4))) for _ in range(2)]
    for net, store in zip(nets, (kv, None)):
        net.hybridize()
        net(normal(3, 4))
        net.add(start(pair(store)))
        net[1](normal(3, 4))
    assert_near(*(train_twice(net, normal(3, 4)) for net in nets))


def test_a_function_in_a_scripts_block(kv):
    ours = Residual(lambda x: nn.add_parts(nn.share(x, kv) * (kv.rank + 1), kv))
    plain = Residual(lambda x: x * sum(range(kv.num_workers + 1)))
    nets = [start(sequence(gluon.nn.Dense(4, in_units=4), block)) for block in (ours, plain)]
    for net in nets:
        net.hybridize()
    assert_near(*(train_twice(net, normal(3, 4)) for net in nets))
    assert_parts_close(*nets, "grad", 1e-4)


def exported(net, path, *inputs):
    net.hybridize()
    with mx.autograd.record():
        net(*inputs)
    net.export(str(path))
    names = ["data"] if len(inputs) == 1 else [f"data{index}" for index in range(len(inputs))]
    graph, weights = f"{path}-symbol.json", f"{path}-0000.params"
    return gluon.SymbolBlock.imports(graph, names, weights, mx.current_context())


@pytest.mark.ranks(1)
def test_the_one_process_form_is_exported_for_any_batch_and_time(folder):
    net = sequence(
        nn.SlicedEmbedding(9, 4, kvstore=None),
        Residual(nn.MultiHeadAttention(4, 2, True, kvstore=None, dropout=0.5)),
        nn.ColumnDense(6, "relu", flatten=False, kvstore=None),
        nn.RowDense(2, use_bias=False, flatten=False, kvstore=None),
    )
    served = exported(start(net), folder / "model", array([[1, 2]]))
    words = array([[1, 2, 8], [0, 5, 5]])
    assert_near(served(words).asnumpy(), net(words).asnumpy())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_exported_with_its_memory_and_mask(folder, causal):
    layer = start(nn.MultiHeadAttention(4, 2, causal, kvstore=None))
    served = exported(layer, folder / "layer", normal(1, 2, 4), normal(1, 2, 4), normal(1, 2, 2))
    inputs = normal(2, 3, 4), normal(2, 5, 4), array(normal(2, 3, 5).asnumpy() > -0.5)
    assert_near(served(*inputs).asnumpy(), layer(*inputs).asnumpy())


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.first_cpu
def test_sync_batch_norm_trains_hybridized_before_and_after_it_is_exported(kv, folder):
    def scenario(side):
        norm = gluon.nn.BatchNorm() if side.alone else nn.SyncBatchNorm(kvstore=kv)
        net = side.start(sequence(Residual(norm), gluon.nn.Dense(1, in_units=4)))
        trainer = side.trainer(net, "sgd")
        net.hybridize()
        side.train(net, trainer, 2)
        net.export(path := str(folder / f"{kv.rank}{side.alone}"))
        served = gluon.SymbolBlock.imports(f"{path}-symbol.json", ["data"], f"{path}-0000.params")
        return {"served": served(normal(3, 4)).asnumpy(), **side.train(net, trainer, 2)}

    compare(kv, scenario, 1e-4, shape=(4,))


@pytest.mark.ranks(2, 3)
def test_a_slice_is_not_exported(kv, folder):
    net = start(sequence(Residual(pair(kv))))
    with pytest.raises(TypeError, match=r"ColumnDense cannot be exported.*kvstore=None"):
        exported(net, folder / str(kv.rank), normal(3, 4))
    plain = start(sequence(Residual(pair(None))))
    assert_near(*(train_twice(one, normal(3, 4)) for one in (net, plain)))
