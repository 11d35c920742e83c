"""Which ranks draw the same noise, and passes that are repeated."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    array,
    assert_array_equal,
    assert_close,
    assert_identical,
    parameters,
    weights,
)
from mxnet import autograd, gluon

import kvstore_hvd
from kvstore_hvd import Mesh, Pipeline, checkpoint, nn
from kvstore_hvd.model_parallel.recomputation import Recomputation

pytestmark = pytest.mark.splits


def seed(number):
    mx.random.seed(number)
    np.random.seed(number)
    random.seed(number)


def chain(*blocks):
    net = gluon.nn.Sequential()
    net.add(*blocks)
    return net


def assert_independent(masks):
    """Each keeps half of its many units."""
    for index, one in enumerate(masks):
        for other in masks[:index]:
            assert abs(np.mean(one == other) - 0.5) < 0.06


class Spy(gluon.Block):
    """Keeps the masks of a Dropout."""

    def __init__(self, masks):
        super().__init__()
        self.inner, self.keep = gluon.nn.Dropout(0.5), masks.append

    def forward(self, x):
        self.keep(self.inner(x * 0 + 1).asnumpy() > 0)
        return x


class Noisy(gluon.Block):
    """Draws from every kind of generator, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.calls, self.own = 0, np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        shuffled = mx.nd.shuffle(mx.nd.arange(9))[0].asscalar()
        draws = np.random.rand(), random.random(), self.own.random(), shuffled / 9, 1 / self.calls
        return x * float(1 + sum(draws) / 10)


@pytest.mark.ranks(2, 3)
def test_stages_with_one_seed_draw_independent_masks(kv):
    masks = []
    model = Pipeline([Spy(masks) for _ in range(kv.num_workers)], lambda y: y.sum(1), kvstore=kv)
    for _ in range(2):
        seed(1)
        model.forward_backward(array(np.ones((64, 128))))
    assert_array_equal(masks[:4], masks[4:])
    assert_independent([mask for own in kv.allgather_object(masks[:4]) for mask in own])
    following = mx.nd.random.uniform(shape=3).asnumpy()
    seed(1)
    assert_array_equal(following, mx.nd.random.uniform(shape=3).asnumpy())


@pytest.mark.ranks(2, 3)
def test_stages_with_one_seed_draw_different_deferred_weights(kv):
    blocks = [gluon.nn.Dense(4) for _ in range(kv.num_workers)]
    model = Pipeline(blocks, kvstore=kv)
    seed(1)
    model.initialize()
    model.predict(array(np.ones((4, 4))))
    own = weights(blocks[kv.rank])["weight"].tobytes()
    assert len(set(kv.allgather_object(own))) == len(blocks)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("init", ["ones", "uniform"])
def test_slices_draw_apart_and_whole_arrays_alike(kv, compiled, init):
    column = nn.ColumnDense(64 * kv.num_workers + 1, weight_initializer=init, kvstore=kv)
    row, drop = nn.RowDense(64, flatten=False, kvstore=kv), gluon.nn.Dropout(0.5)
    inner = gluon.nn.HybridSequential()
    inner.add(gluon.nn.Dropout(0.5))
    inner.hybridize(compiled)
    seed(1)
    chain(column, row).initialize()
    x = array(np.random.default_rng(0).normal(size=(64, 64)))
    with autograd.record():
        own = column(x)
        slices = [inner(own), inner(own)]
        wholes = [drop(x)] if init == "uniform" else []  # a branch beside the slices
        wholes.append(drop(row(own)))
        slices += [drop(own)] if init == "uniform" else []  # a slice that was set aside
        column(x)  # the pass ends on a slice
    wholes.append(mx.nd.random.uniform(shape=(64, 64)) > 0.5)
    masks = [y.asnumpy()[:, :64] != 0 for y in slices]
    whole_masks = [y.asnumpy() != 0 for y in wholes]
    assert_identical(kv, dict(enumerate(whole_masks)))
    assert_independent([*whole_masks, *(m for own in kv.allgather_object(masks) for m in own)])


class Jitter(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        out_data[0][:] = mx.nd.random.uniform(shape=in_data[0].shape).asnumpy()


@mx.operator.register("jitter")
class JitterProperties(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Jitter()


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def uniform():
    return mx.nd.random.uniform(shape=8).asnumpy().tobytes()


@pytest.mark.ranks(2, 3)
def test_replicas_draw_apart_in_other_threads(kv):
    Mesh(data=kv.num_workers)  # An earlier test may have left ranks that draw alike.
    ones = mx.nd.ones(64)
    graph = mx.nd.CachedOp(mx.sym.Dropout(mx.sym.var("data"), mode="always"))
    for draw in (
        uniform,
        lambda: mx.np.random.uniform(size=8).asnumpy().tobytes(),
        lambda: graph(ones).asnumpy().tobytes(),
        lambda: mx.nd.Custom(ones, op_type="jitter").asnumpy().tobytes(),
    ):
        drawn = kv.allgather_object(in_a_thread(lambda draw=draw: [draw() for _ in range(3)]))
        # As in one process, two of a CustomOp's threads on one rank begin alike.
        assert len(set().union(*drawn)) == sum(len(set(own)) for own in drawn)


@pytest.mark.ranks(2, 3)
def test_what_stays_alike_in_other_threads(kv):
    def kinds(value):
        return len(set(kv.allgather_object(value)))

    def initial():
        weight = gluon.Parameter("weight", shape=(8,), init="uniform")
        weight.initialize()
        return weight.data().asnumpy().tobytes()

    Mesh(data=kv.num_workers)
    seed(kv.rank)
    first, second, noise = in_a_thread(lambda: (initial(), initial(), uniform()))
    assert first != second
    assert (kinds((first, second)), kinds(noise)) == (1, kv.num_workers)
    assert kinds(in_a_thread(lambda: mx.random.seed(1) or uniform())) == 1
    with ThreadPoolExecutor(1) as older:
        assert kinds(older.submit(uniform).result()) == kv.num_workers
        Mesh(tensor=kv.num_workers)
        assert kinds((older.submit(uniform).result(), in_a_thread(uniform))) == 1


def noisy_model(mesh, deferred=False, **options):
    width, blocks = 0 if deferred else 6, []
    for _ in range(mesh.pipeline.num_workers * options.get("chunks", 1)):
        sliced = {"in_units": width, "kvstore": mesh.tensor}
        norm = gluon.nn.BatchNorm(in_channels=width)
        norm.hybridize()
        blocks.append(
            chain(
                nn.ColumnDense(6, "tanh", **sliced),
                gluon.nn.Dropout(0.3),
                nn.RowDense(6, **sliced),
                norm,
                Noisy(),
                nn.SyncBatchNorm(in_channels=width, kvstore=mesh.data),
                gluon.nn.Dropout(0.3),
            )
        )
    seed(mesh.data.rank)
    model = Pipeline(blocks, gluon.loss.L2Loss(), kvstore=mesh.pipeline, **options)
    model.initialize(mx.init.Xavier())
    return model, gluon.Trainer(model.collect_params(), "sgd", {"momentum": 0.9}, mesh.data)


def train(model, trainer, steps):
    x = array(np.random.default_rng(0).normal(size=(12, 6)))
    for _ in range(steps):
        losses = model.forward_backward(x, x)
        trainer.step(12)
    own = {name: p.list_data()[0].asnumpy() for name, p in model.collect_params().items()}
    following = [np.random.rand(), random.random(), mx.nd.random.uniform().asscalar()]
    return {**own, "losses": losses.asnumpy(), "following": np.array(following)}


def mesh_of(kv):
    tensor = 2 if kv.num_workers == 4 else 1
    return Mesh(tensor=tensor, pipeline=kv.num_workers // tensor)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    "options",
    [{"schedule": "gpipe", "deferred": True}, {}, {"schedule": "interleaved", "chunks": 2}],
    ids=["gpipe", "1f1b", "interleaved"],
)
def test_recomputation_changes_no_bit(kv, options):
    mesh = mesh_of(kv)
    found = [train(*noisy_model(mesh, recompute=r, **options), 2) for r in (True, False)]
    assert_close(*found, 0)


@pytest.mark.ranks(4)
def test_a_checkpoint_holds_the_streams_of_stages_and_slices(kv, folder):
    mesh = mesh_of(kv)
    model, trainer = noisy_model(mesh)
    noisy = [block for block in model._stages.blocks for block in block if isinstance(block, Noisy)]
    train(model, trainer, 1)
    checkpoint.save(folder, model, trainer)
    found = []
    for _ in range(2):
        for block in noisy:  # what a block keeps for itself is not in a checkpoint
            block.calls, block.own = 0, np.random.default_rng(0)
        found.append(train(model, trainer, 1))
        seed(5)
        checkpoint.load(folder, model, trainer)
    assert_close(*found, 0)


@pytest.mark.ranks(1)
def test_a_repeated_pass_equals_the_first_and_leaves_no_trace():
    lstm = gluon.rnn.LSTM(4, 2, dropout=0.5, input_size=4)
    net = chain(gluon.nn.BatchNorm(in_channels=4), gluon.nn.Dropout(0.5), lstm, Noisy())
    net.initialize()
    x, found = array(np.random.default_rng(0).normal(size=(8, 4, 4))), []
    net(x)  # MXNet 2.0 always defers the weights of a recurrent layer
    for repeats in (True, False):
        seed(1)
        net[3].calls, net[3].own = 0, np.random.default_rng(0)
        recomputation = Recomputation([net])
        with autograd.record():
            first, second = net(x), net(x)
        before = {name: p.data().asnumpy() for name, p in parameters(net).items()}
        if repeats:
            with recomputation.again(), autograd.record():
                assert_array_equal(net(x).asnumpy(), first.asnumpy())
        assert_close(weights(net), before, 0)
        with autograd.record():
            found.append([second.asnumpy(), net(x).asnumpy()])
    assert_array_equal(*found)


@pytest.mark.ranks(2, 3)
def test_stages_with_different_batches_are_refused(kv):
    blocks = [gluon.nn.Dense(2, in_units=2) for _ in range(kv.num_workers)]
    model = Pipeline(blocks, gluon.loss.L2Loss(), kvstore=kv)
    model.initialize()
    same, own = array(np.ones((4, 2))), array(np.full((4, 2), kv.rank))
    is_first, is_last = kv.rank == 0, kv.rank == kv.num_workers - 1
    inputs, labels = own if is_first else None, own if is_last else None
    for batch in ((own, own), (own, labels), (inputs, own)):
        with pytest.raises(ValueError, match="different batches"):
            model.forward_backward(*batch)
    with pytest.raises(ValueError, match="different batches"):
        model.predict(own)
    for batch in ((own, same), (same, own), (inputs, labels)):
        model.forward_backward(*batch, accumulate=True)
    model.predict(inputs)


def dropout(x):
    return mx.npx.dropout(x, 0.5) if MXNET_2 else mx.nd.Dropout(data=x, p=0.5)


NOISES = {
    "mx.nd.random": lambda x: x + array(mx.nd.random.normal(shape=x.shape).asnumpy()),
    "NumPy": lambda x: x * float(np.random.rand()),
    "a mask": lambda x: x * dropout(x * 0 + 1),
}


def beside_slices(kv, noise, on_whole):
    """Draws noise between two sliced layers, for an array of the same shape as the slices."""
    store = kvstore_hvd.create()
    column, row = nn.ColumnDense(16 * kv.num_workers, kvstore=store), nn.RowDense(16, kvstore=store)
    seed(1)
    chain(column, row).initialize()
    x = array(np.random.default_rng(0).normal(size=(16, 16)))
    with autograd.record():
        own = column(x)
        return noise(x) + row(own) if on_whole else row(noise(own))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("on_whole", [False, True], ids=["slice", "whole"])
def test_the_dropout_operator_knows_its_input(kv, on_whole):
    masks = []

    def drop(x):
        y = dropout(x)
        masks.append((y.asnumpy() != 0).tobytes())
        return y

    y = beside_slices(kv, drop, on_whole)
    y.backward()
    assert_identical(kv, {"y": y.asnumpy()})
    assert len(set(kv.allgather_object(masks[0]))) == (1 if on_whole else kv.num_workers)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", NOISES)
def test_other_noise_is_right_on_a_slice_and_refused_on_a_whole_array(kv, kind):
    beside_slices(kv, NOISES[kind], on_whole=False).backward()
    with pytest.raises(ValueError, match="different losses after a pass that drew noise"):
        beside_slices(kv, NOISES[kind], on_whole=True).backward()


@pytest.mark.ranks(3)
def test_a_loss_may_have_a_term_for_the_ranks_own_slice(kv):
    store = kvstore_hvd.create()
    net = chain(
        nn.ColumnDense(9, kvstore=store), gluon.nn.Dropout(0.5), nn.RowDense(2, kvstore=store)
    )
    seed(1)
    net.initialize()
    with autograd.record():
        loss = net(array(np.ones((4, 4)))).sum() + (net[0].weight.data() ** 2).sum()
    loss.backward()
    assert len(set(kv.allgather_object(loss.asnumpy().item()))) == kv.num_workers


@pytest.mark.ranks(3)
def test_a_recomputation_that_differs_is_refused(kv):
    calls = itertools.count(1)

    class Scale(gluon.Block):
        def forward(self, x):
            return x * next(calls)

    blocks = [gluon.nn.Dense(1, in_units=2), Scale(), gluon.nn.Dense(1, in_units=1)]
    options = {"microbatches": 2, "schedule": "interleaved", "chunks": 2, "balance": [2, 1]}
    model = Pipeline(blocks, lambda y: y.sum(1), kvstore=None, recompute=True, **options)
    model.initialize(mx.init.One())
    with pytest.raises(RuntimeError, match="Stage 0 gave other outputs when it was recomputed"):
        model.forward_backward(array([[1, 0], [0, 1]]))
