import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    array,
    assert_allclose,
    assert_close,
    assert_identical,
    compare,
    sequence,
    weights,
)
from models import HEADS, UNITS, PlainAttention, assert_parts_close
from mxnet import gluon

from kvstore_hvd import nn

pytestmark = pytest.mark.splits


def normal(*shape, seed=0):
    return array(np.random.default_rng(seed).normal(size=shape))


def run(net, seed, inputs):
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier())
    inputs = [x.copy() for x in inputs]
    floats = [x for x in inputs[:2] if x.dtype == np.float32]
    for x in floats:
        x.attach_grad()
    with mx.autograd.record():
        output = net(*inputs)
    output.backward(normal(*output.shape, seed=9))
    return [found.asnumpy() for found in (output, *(x.grad for x in floats))]


def assert_same_layer(kv, sliced, plain, *inputs):
    for found, expected in zip(run(sliced, kv.rank, inputs), run(plain, 0, inputs)):
        assert_allclose(found, expected, 1e-4, 1e-5)
    assert_parts_close(sliced, plain, "data", 0)
    assert_parts_close(sliced, plain, "grad")


@pytest.mark.parametrize("in_units", [0, 8])
@pytest.mark.parametrize("kind", ["column", "row", "pair"])
def test_dense(kv, kind, in_units):
    bias = "ones" if kind == "row" else "uniform"  # a whole bias is made alike by the Trainer
    shared = {"kvstore": kv, "in_units": in_units, "bias_initializer": bias}
    sliced = {
        "column": lambda: [nn.ColumnDense(7, "tanh", gather=True, **shared)],
        "row": lambda: [nn.RowDense(7, "tanh", scatter=True, **shared)],
        "pair": lambda: [nn.ColumnDense(7, "tanh", **shared), nn.RowDense(1, kvstore=kv)],
    }[kind]()
    plain = [gluon.nn.Dense(7, "tanh", in_units=in_units, bias_initializer=bias)]
    sliced, plain = sequence(*sliced), sequence(*plain, *[gluon.nn.Dense(1)][: len(sliced) - 1])
    sliced.hybridize()
    assert_same_layer(kv, sliced, plain, normal(3, 2, 4))


def test_attention_drops_the_same_however_it_is_sliced(kv):
    results, x = [], normal(2, 4, 10)
    for store in (kv, None):
        mx.random.seed(0)
        layer = nn.MultiHeadAttention(10, 5, True, kvstore=store, dropout=0.4)
        layer.initialize(mx.init.Xavier())
        x.attach_grad()
        with mx.autograd.record():
            first, second = layer(x), layer(x)
        first.backward()
        found = {"first": first, "second": second, "gradient": x.grad, "inference": layer(x)}
        found["drawn next"] = mx.nd.Dropout(mx.nd.ones(64), mode="always")
        results.append({name: value.asnumpy() for name, value in found.items()})
    assert_close(*results)
    assert np.abs(results[0]["first"] - results[0]["second"]).max() > 0.01
    with mx.autograd.train_mode():
        mean = layer(array(np.tile(x.asnumpy(), (4000, 1, 1)))).asnumpy().reshape(-1, 2, 4, 10)
    assert np.abs(mean.mean(0) - results[0]["inference"]).max() < 0.08


def test_embedding(kv):
    words = array([[0, 6, 6], [3, 1, 4]], "int32")
    assert_same_layer(kv, nn.SlicedEmbedding(7, 2, kvstore=kv), gluon.nn.Embedding(7, 2), words)


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
def test_cross_entropy_with_large_logits(kv, shape):
    loss = nn.SlicedSoftmaxCrossEntropyLoss(kvstore=kv)
    labels = array(np.arange(np.prod(shape)).reshape(shape) + 1)
    sample_weight = normal(*shape, 1)
    results = []
    for function in (lambda x, *rest: loss(nn.scatter(x, kv), *rest), gluon.loss.SoftmaxCELoss()):
        logits = normal(*shape, 7) + 200
        logits.attach_grad("add")
        with mx.autograd.record():
            found = function(logits, labels, sample_weight)
        found.backward()
        results.append({"loss": found.asnumpy(), "gradient": logits.grad.asnumpy()})
    assert_close(*results, 1e-4)


@pytest.mark.parametrize("kind", ["self", "causal", "masked memory"])
def test_attention(kv, kind):
    inputs = [normal(2, 3, UNITS)]
    if kind == "masked memory":
        inputs += [normal(2, 4, UNITS, seed=1), array(np.arange(24).reshape(2, 3, 4) % 3 > 0)]
    sliced = nn.MultiHeadAttention(UNITS, HEADS, kind == "causal", kvstore=kv)
    assert_same_layer(kv, sliced, PlainAttention(kind == "causal"), *inputs)


def test_the_differentiable_collectives(kv):
    ranks, own = kv.num_workers, kv.rank + 1
    total = ranks * (ranks + 1) / 2
    for function, x, expected, gradient in [
        (nn.allreduce, [own], [total], [total]),
        (nn.add_parts, [own], [total], [own]),
        (nn.share, [5], [5], [total]),
        (nn.gather, [own] * own, [r + 1 for r in range(ranks) for _ in range(r + 1)], [own] * own),
        (nn.scatter, list(range(ranks)), [kv.rank], [rank + 1 for rank in range(ranks)]),
    ]:
        x = array(x)
        x.attach_grad("add")
        with mx.autograd.record():
            y = function(x, kv)
            loss = y * own
        loss.backward()
        assert (y.asnumpy().tolist(), x.grad.asnumpy().tolist()) == (expected, gradient)


@pytest.mark.first_cpu
def test_sliced_layers_load_and_save_the_unsliced_file(kv, folder):
    plain = Side(kv, alone=True).start(sequence(gluon.nn.Dense(7), gluon.nn.Dense(2)))
    expected = plain(normal(3, 4)).asnumpy()
    plain.save_parameters(str(folder / f"plain{kv.rank}"))
    sliced = sequence(nn.ColumnDense(7, kvstore=kv), nn.RowDense(2, kvstore=kv))
    sliced.load_parameters(str(folder / f"plain{kv.rank}"))
    assert_allclose(sliced(normal(3, 4)).asnumpy(), expected, 1e-5, 1e-6)
    sliced.save_parameters(str(folder / f"sliced{kv.rank}"))
    again = sequence(gluon.nn.Dense(7), gluon.nn.Dense(2))
    again.load_parameters(str(folder / f"sliced{kv.rank}"))
    assert_close(weights(again), weights(plain), 0)


@pytest.mark.ranks(2, 3)
def test_misuse_of_sliced_layers_is_refused(kv):
    with pytest.raises(ValueError, match=f"1 parts to slice, too few for {kv.num_workers} ranks"):
        nn.ColumnDense(1, kvstore=kv)
    layer = Side(kv).start(nn.ColumnDense(4, in_units=2, kvstore=kv))
    with pytest.raises(ValueError, match="gave a sliced layer different inputs"):
        layer(normal(3, 2, seed=kv.rank))
    with pytest.raises(ValueError, match=r"kvstore=mesh\.data"):
        Side(kv).trainer(layer)


@pytest.mark.parametrize("options", [{}, {"scale": False, "axis": -1, "momentum": 0.5}])
@pytest.mark.parametrize("shape", [(3,), (2, 3, 3)])
def test_sync_batch_norm_with_uneven_batches(kv, shape, options):
    def scenario(side):
        norm = (
            gluon.nn.BatchNorm(**options) if side.alone else nn.SyncBatchNorm(kvstore=kv, **options)
        )
        first = gluon.nn.Conv2D(3, 1) if len(shape) > 1 else gluon.nn.Dense(3)
        net = side.start(sequence(first, norm, gluon.nn.Activation("tanh"), gluon.nn.Dense(1)))
        net.hybridize()
        trainer = side.trainer(net, "sgd")
        x, y = side.batch(9)
        x.attach_grad()
        with mx.autograd.record():
            output = net(x)
            loss = (output - y) ** 2
        loss.backward()
        trainer.step(sum(side.sizes))
        by_sample = {"output": output, "gradient": x.grad}
        found = {k: (v if side.alone else kv.allgather(v)).asnumpy() for k, v in by_sample.items()}
        found.update(side.train(net, trainer, 2))
        return {**found, "prediction": net(normal(2, *shape)).asnumpy()}

    compare(kv, scenario, 2e-4, sizes=[3, 1, 2][: kv.num_workers], shape=shape)


def test_sync_batch_norm_between_convolutions_with_mkldnns_layouts(kv):
    def scenario(side):
        def norm():
            return gluon.nn.BatchNorm() if side.alone else nn.SyncBatchNorm(kvstore=kv)

        def convolution():
            return gluon.nn.Conv2D(32, 3, padding=1, use_bias=False)

        layers = convolution(), norm(), gluon.nn.Activation("tanh"), convolution(), norm()
        net = side.start(sequence(*layers, gluon.nn.GlobalAvgPool2D(), gluon.nn.Dense(1)))
        net.hybridize()
        return side.train(net, side.trainer(net, "sgd"), 3)

    compare(kv, scenario, 2e-4, sizes=[3, 1, 2][: kv.num_workers], shape=(16, 6, 6))


@pytest.mark.ranks(2, 3)
def test_averaging_plain_running_statistics(kv):
    side = Side(kv)
    net = side.start(sequence(gluon.nn.BatchNorm(), gluon.nn.Dense(1)))
    trainer = side.trainer(net)
    for step in range(3):
        with mx.autograd.record():
            loss = net(side.batch(step)[0] + (5 if kv.rank else -5)) ** 2
        loss.backward()
        trainer.step(1)
    means = kv.allgather_object(weights(net)["0.running_mean"])
    assert means[0].max() < 0 < means[1].min()
    nn.average_running_statistics(net, kv)
    assert_allclose(weights(net)["0.running_mean"], np.mean(means, axis=0), 1e-5, 1e-6)
    assert_identical(kv, {**weights(net), "prediction": net(normal(2, 5)).asnumpy()})
