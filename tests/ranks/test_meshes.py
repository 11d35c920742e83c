"""Every mesh against the unsliced model in one process."""

import mxnet as mx
import numpy as np
import pytest
from kit import array, assert_allclose, assert_close, parameters, sequence, weights
from models import assert_parts_close, language_model, sentences
from mxnet import gluon

import kvstore_hvd
from kvstore_hvd import Mesh, Pipeline, checkpoint, nn

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo, pytest.mark.splits]

SETTINGS = {"learning_rate": 0.3, "momentum": 0.9}


def grid(data, tensor, pipeline, **options):
    marks = pytest.mark.ranks(data * tensor * pipeline)
    name = "-".join(map(str, [data, tensor, pipeline, *options.values()]))
    return pytest.param((data, tensor, pipeline), options, marks=marks, id=name)


class Plain:
    def __init__(self, replicas, seed=0):
        self.model, self.loss = language_model()
        self.ranks = range(replicas)
        mx.random.seed(seed)
        self.model.initialize(mx.init.Xavier())
        self.trainer = gluon.Trainer(self.unique(), "sgd", SETTINGS, kvstore=None)

    def unique(self):
        return list(dict.fromkeys(parameters(self.model).values()))

    def backward(self, step):
        x, y = sentences(step, self.ranks)
        with mx.autograd.record():
            loss = self.loss(self.model(x), y)
        loss.backward()
        return loss.asnumpy()

    def clip(self):
        return gluon.utils.clip_global_norm([p.grad() for p in self.unique()], 5)


class Spread(Plain):
    def __init__(self, sizes, seed=0, sharded=True, **options):
        self.mesh = mesh = Mesh(*sizes, kvstore=kvstore_hvd.create(bucket_bytes=512))
        self.model, self.loss = language_model(mesh.tensor)
        self.ranks = [mesh.data.rank]
        if sizes[2] > 1:
            self.model = Pipeline(self.model, self.loss, kvstore=mesh.pipeline, **options)
        mx.random.seed(seed + mesh.world.rank)
        self.model.initialize(mx.init.Xavier())
        self.trainer = gluon.Trainer(
            self.model.collect_params(), "sgd", SETTINGS, mesh.data, None, sharded
        )

    def backward(self, step):
        if isinstance(self.model, Pipeline):
            return self.model.forward_backward(*sentences(step, self.ranks)).asnumpy()
        return super().backward(step)

    def clip(self):
        return nn.clip_global_norm(self.model, 5)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        grid(1, 1, 1),
        grid(1, 2, 1),
        grid(1, 3, 1),
        *(grid(1, 1, stages, schedule=name) for stages in (2, 3) for name in ("gpipe", "1f1b")),
        grid(1, 1, 3, microbatches=2, recompute=True),
        grid(1, 1, 2, microbatches=20, balance=(3, 1)),
        grid(1, 2, 2, schedule="interleaved", microbatches=3),
        grid(2, 2, 1),
        grid(2, 1, 2),
        grid(1, 2, 2),
        grid(2, 2, 2, sharded=False),
        grid(2, 2, 2, schedule="gpipe", recompute=True),
    ],
)
def test_outputs_gradients_and_weights(sizes, options):
    spread, plain = Spread(sizes, **options), Plain(sizes[0])
    own_rows = slice(7 * spread.ranks[0], 7 * spread.ranks[0] + 7)
    for step in range(3):
        assert_allclose(spread.backward(step), plain.backward(step)[own_rows], 1e-4)
        spread.trainer.allreduce_grads()
        assert_parts_close(spread.model, plain.model, "grad", 1e-4)
        norm = plain.clip()
        assert spread.clip() == pytest.approx(norm, 1e-4)
        assert step or norm > 5
        for run in (spread, plain):
            run.trainer.update(7 * sizes[0])
    assert_parts_close(spread.model, plain.model, "data")
    x, _ = sentences(9, [0])
    logits = getattr(spread.model, "predict", spread.model)(x)
    assert_allclose(
        nn.gather(logits, spread.mesh.tensor).asnumpy(), plain.model(x).asnumpy(), 0, 1e-4
    )


def train(run, steps, replicas):
    for step in steps:
        run.backward(step)
        run.trainer.step(7 * replicas)


def move(first, second):
    marks = pytest.mark.ranks(np.prod(first))
    return pytest.param(first, second, marks=marks, id=f"{first} to {second}")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        move((1, 3, 1), (1, 1, 3)),
        move((1, 1, 3), (3, 1, 1)),
        move((2, 1, 1), (1, 2, 1)),
        move((2, 2, 1), (2, 1, 2)),
        move((2, 2, 2), (2, 4, 1)),
    ],
)
def test_a_checkpoint_resumes_on_another_mesh_and_in_a_plain_model(first, second, folder):
    before, expected = Spread(first), Plain(first[0])
    for run in (before, expected):
        train(run, [0, 1], first[0])
    checkpoint.save(folder, before.model, before.trainer)
    expected.ranks = range(second[0])
    train(expected, [2], second[0])
    for after in (Spread(second, seed=50), Plain(second[0], seed=50)):
        checkpoint.load(folder, after.model, after.trainer)
        train(after, [2], second[0])
        assert_parts_close(after.model, expected.model, "data")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sliced", [False, True])
def test_seven_rows_and_one_bias_saved_on_three_ranks_load_on_two_and_one(kv, folder, sliced):
    def start(store, seed):
        slicer, summer = (store, store.split(store.rank)) if sliced else (None, store)
        net = sequence(nn.ColumnDense(7, "tanh", kvstore=slicer), nn.RowDense(1, kvstore=slicer))
        mx.random.seed(seed)
        net.initialize()
        return net, gluon.Trainer(net.collect_params(), "adam", None, summer, None, True), summer

    def step(net, trainer, summer):
        with mx.autograd.record():
            loss = net(array([[1, 2, 3]])) ** 2
        loss.backward()
        trainer.step(summer.num_workers)
        return weights(net)

    run = start(kv, 0)
    saved = step(*run)
    checkpoint.save(folder, *run[:2], kvstore=kv)
    expected = step(*run)
    subset = kv.split(kv.rank == 0)
    run = start(subset, 1)
    checkpoint.load(folder, *run[:2], kvstore=subset)
    assert_close(weights(run[0]), saved, 0)
    assert_close(step(*run), expected, 1e-6)


@pytest.mark.ranks(2, 3)
def test_a_rank_allocates_only_its_stage_and_the_file_holds_all(kv, folder):
    net, _ = language_model()
    pipeline, plain = Pipeline(net, kvstore=kv), Plain(1)
    mx.random.seed(kv.rank)
    pipeline.initialize(mx.init.Xavier())
    allocated = {name for name, p in parameters(net).items() if p._data is not None}
    assert allocated == set(parameters(pipeline)) < set(parameters(net))
    assert pipeline.balance == {2: [2, 2], 3: [2, 1, 1]}[kv.num_workers]
    pipeline.save_parameters(folder / "whole")
    other = Plain(1, seed=5)
    other.model.load_parameters(str(folder / "whole"))
    assert_close(weights(other.model), weights(plain.model), 0)
    loaded = Pipeline(language_model()[0], kvstore=kv)
    loaded.load_parameters(folder / "whole")
    assert_parts_close(loaded, plain.model, "data", 0)


class Fork(gluon.Block):
    """Passes on a float it made, a float it was given, and integers."""

    def __init__(self):
        super().__init__()
        self.dense, self.words = gluon.nn.Dense(3, "tanh"), gluon.nn.Embedding(5, 3)

    def forward(self, x, skipped, words):
        return self.dense(x) + self.words(words), skipped, words


@pytest.mark.ranks(2, 3)
def test_several_arrays_and_integers_between_stages(kv):
    def loss(x, skipped, _words, label):
        return ((x + skipped - label) ** 2).sum(axis=1)

    random = np.random.default_rng(0)
    x, skipped, label = (array(random.normal(size=(5, 3))) for _ in range(3))
    inputs = x, skipped, array(range(5), "int64")
    nets = [gluon.nn.Sequential() for _ in range(2)]
    for net in nets:
        net.add(Fork(), Fork(), Fork())
        mx.random.seed(0)
        net.initialize()
        for block in net:
            block(*inputs)
    outputs = inputs
    with mx.autograd.record():
        for block in nets[0]:
            outputs = block(*outputs)
        expected = loss(*outputs, label)
    expected.backward()
    pipeline = Pipeline(nets[1], loss, kvstore=kv, microbatches=2)
    for _ in range(2):  # the second call must not add to the first
        first, last = kv.rank == 0, kv.rank == kv.num_workers - 1
        found = pipeline.forward_backward(inputs if first else None, label if last else None)
        assert_allclose(found.asnumpy(), expected.asnumpy(), 1e-5)
        assert_parts_close(pipeline, nets[0], "grad")
    assert pipeline.predict(inputs)[2].asnumpy().tolist() == list(range(5))


@pytest.mark.ranks(2)
def test_recomputation_repeats_dropout_and_counts_batch_statistics_once(kv):
    first = [gluon.nn.BatchNorm(), gluon.nn.Dense(8, use_bias=False), gluon.nn.Dropout(0.5)]
    net = sequence(*first, gluon.nn.Dense(1, use_bias=False))
    pipeline = Pipeline(
        net, lambda y: y, kvstore=kv, microbatches=2, balance=[3, 1], recompute=True
    )
    pipeline.initialize(mx.init.Xavier())
    total = pipeline.forward_backward(array([[1, 5], [3, 1]] * 2)).asnumpy().sum()
    # The loss is linear in each weight, so with the same mask weight . gradient is the loss.
    weight = net[1 if kv.rank == 0 else 3].weight
    assert (weight.data() * weight.grad()).asnumpy().sum() == pytest.approx(total, 1e-4, 1e-6)
    if kv.rank == 0:
        assert_allclose(net[0].running_mean.data().asnumpy(), [2 * 0.19, 3 * 0.19], 1e-5)


@pytest.mark.ranks(2)
def test_misuse_of_a_pipeline_is_refused(kv):
    net, loss = language_model()
    for options, words in [
        ({"schedule": "zigzag"}, "1f1b, gpipe, interleaved"),
        ({"chunks": 2}, "needs schedule="),
        ({"schedule": "interleaved", "chunks": 0}, "whole number from 1"),
        ({"schedule": "interleaved", "chunks": 3}, "too few for a pipeline of 6 stages"),
        ({"microbatches": 0}, "whole number from 1"),
        ({"balance": [4, 0]}, "each of the 2 stages at least one of the 4 blocks"),
    ]:
        with pytest.raises(ValueError, match=words):
            Pipeline(net, loss, kvstore=kv, **options)
    pipeline = Pipeline(net, loss, kvstore=kv)
    x, y = sentences(0, [0])
    with pytest.raises(RuntimeError, match=r"initialize\(\)"):
        pipeline.predict(x)
    pipeline.initialize()
    with pytest.raises(ValueError, match="7 samples and 3 labels"):
        pipeline.forward_backward(x, y[:3])
    with pytest.raises(ValueError, match=r"kvstore=mesh\.data"):
        gluon.Trainer(pipeline.collect_params(), "sgd", kvstore=kv)
