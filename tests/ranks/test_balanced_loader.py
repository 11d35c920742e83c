"""A DistributedLoader gives a slow rank fewer samples, and the result stays one process's."""

import time

import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, assert_close, assert_identical, mlp, only_mxnet_1, sequence, weights
from mxnet import autograd
from mxnet.gluon import nn
from mxnet.gluon.data import ArrayDataset, DataLoader

from kvstore_hvd import DistributedLoader, checkpoint
from kvstore_hvd.nn import SyncBatchNorm
from kvstore_hvd.plans import shares

pytestmark = [pytest.mark.ranks(3), pytest.mark.once]
RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(50, width)).astype("float32") for width in (5, 1))


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(shares, "ROUND_SECONDS", 0)


@pytest.fixture
def changing_speeds(monkeypatch):
    """Each review makes another rank the slow one, and so the test need not wait for that."""

    def note(self, _everyones):
        self.speeds = (9.0, 0.1, 4.0) if len(set(self.speeds)) == 1 else self.speeds
        self.speeds = (*self.speeds[1:], self.speeds[0])
        return True

    monkeypatch.setattr(shares.Shares, "note", note)


def train_on(net, x, y):
    with autograd.record():
        loss = (net(x) - y) ** 2
    loss.backward()


def start(side, net):
    return side.start(net), side.trainer(net, "sgd", {"learning_rate": 0.02, "momentum": 0.5})


def test_a_slow_rank_is_found_although_the_others_wait_inside_batch_norm(kv):
    def model(norm):
        return sequence(nn.Dense(4, in_units=5), norm, nn.Dense(1, in_units=4))

    net, trainer = start(Side(kv), model(SyncBatchNorm(in_channels=4, kvstore=kv)))
    batch = array(X[:24]), array(Y[:24])
    sizes = []
    for x, y in DistributedLoader([batch] * 100, kv, balance=True):
        time.sleep(0.01 * len(x) * (kv.rank == 1))
        train_on(net, x, y)
        trainer.step(len(x) * kv.num_workers)
        sizes.append(kv.allgather_object(len(x)))
        if sum(slow < 8 for _, slow, _ in sizes) == 3:
            break
    assert sizes[0] == [8, 8, 8]
    assert 2 <= sizes[-1][1] < 8
    alone, trainer = start(Side(kv, alone=True), model(nn.BatchNorm(in_channels=4)))
    for _ in sizes:
        train_on(alone, *batch)
        trainer.step(24)
    assert_close(weights(net), weights(alone), 1e-4)


@pytest.mark.usefixtures("changing_speeds")
@pytest.mark.parametrize("workers", [0, 2])
def test_shares_that_change_with_batches_ahead_an_empty_part_and_a_resume(kv, folder, workers):
    def run(side, stop=None, load=False):
        np.random.seed(0)
        net, trainer = start(side, mlp())
        dataset = ArrayDataset(X, Y).transform(lambda *sample: sample)
        loader = DataLoader(dataset, 12, True, num_workers=workers, thread_pool=True)
        if not side.alone:
            loader = DistributedLoader(loader, kv, balance=True)
        if load:
            checkpoint.load(folder, net, trainer, loader)
        for _ in range(getattr(loader, "epoch", 0), 5):
            for x, y in loader:  # the last batch has two samples
                if len(x):
                    train_on(net, x, y)
                trainer.step(len(x) * (1 if side.alone else kv.num_workers))
                sizes.append(len(x))
                if len(sizes) == stop:
                    return checkpoint.save(folder, net, trainer, loader)
        return weights(net)

    sizes = []
    run(Side(kv), stop=12)
    found = run(Side(kv), load=True)
    assert {0, 2, 4, 7} <= set().union(*kv.allgather_object(sizes))
    assert_identical(kv, found)
    assert_close(found, run(Side(kv, alone=True)))


@only_mxnet_1
@pytest.mark.usefixtures("changing_speeds")
def test_module_fit(kv):
    def fit(batches, store):
        hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="layer")
        module = mx.mod.Module(mx.sym.SoftmaxOutput(hidden, name="softmax"))
        options = {"initializer": mx.init.One(), "optimizer_params": {"learning_rate": 0.3}}
        module.fit(batches, kvstore=store, num_epoch=4, batch_end_callback=note_size, **options)
        return {name: value.asnumpy() for name, value in module.get_params()[0].items()}

    def note_size(progress):
        sizes.add(len(progress.locals["data_batch"].data[0]))

    sizes, whole = set(), mx.io.NDArrayIter(X, Y[:, 0] > 0, 12)
    expected = fit(whole, None)
    whole.reset()
    assert_close(fit(DistributedLoader(whole, kv, balance=True), kv), expected)
    assert sizes == {12, 4, 2, 3, 7}


def test_all_ranks_must_ask_for_it(kv):
    with pytest.raises(ValueError, match="balance"):
        list(DistributedLoader([X], kv, balance=kv.rank == 1))
