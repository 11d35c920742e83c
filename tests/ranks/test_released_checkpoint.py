"""Checkpoints that releases wrote, which every later one must load. Never write them again."""

import collections
import itertools

import mxnet as mx
import numpy as np
import pytest
from harness.launch import ROOT
from kit import MXNET_2, Side, array, assert_close, parameters, sequence, weights
from mxnet.gluon import nn

from kvstore_hvd import DistributedLoader, DistributedSampler, checkpoint
from kvstore_hvd.nn import ShardedEmbedding
from kvstore_hvd.plans import epochs
from kvstore_hvd.training import sampler as samplers

# Written by `first_half` on 3 ranks, at commit 4c1fe1a.
VERSION_1 = ROOT / "tests" / "checkpoints" / f"version1-mxnet{2 if MXNET_2 else 1}"
# Written by `train_table(kv, 5, [0, 1])` on 2 ranks.
VERSION_2 = ROOT / "tests" / "checkpoints" / f"version2-mxnet{2 if MXNET_2 else 1}"
# Written by `train_pair(kv, 5, [0, 1])` on 3 ranks, in the background, with keep=2.
VERSION_3 = ROOT / "tests" / "checkpoints" / f"version3-mxnet{2 if MXNET_2 else 1}"
# Written by `train_in_pools(kv, 5, save_to=...)` on 3 ranks.
VERSION_4 = ROOT / "tests" / "checkpoints" / f"version4-mxnet{2 if MXNET_2 else 1}"
# Written by `load_batches(kv, 5, save_to=...)` on 3 ranks.
VERSION_5 = ROOT / "tests" / "checkpoints" / f"version5-mxnet{2 if MXNET_2 else 1}"


def start(kv, seed):
    side = Side(kv, sharded=True, shape=(12,))
    net = side.start(sequence(nn.Dense(10, "tanh", in_units=12), nn.Dense(1, in_units=10)), seed)
    trainer = side.trainer(net, compression_params={"type": "powersgd", "rank": 1})
    return side, (net, trainer, DistributedSampler(24, kv, seed=seed))


def first_half(kv, folder):
    side, (net, trainer, sampler) = start(kv, 5)
    side.train(net, trainer, 3)
    list(sampler)
    checkpoint.save(folder, net, trainer, sampler, extra={"best": (0.5, "ü"), "seen": np.arange(3)})
    return side, (net, trainer, sampler)


@pytest.mark.ranks(3)
def test_version_1_resumes(kv, folder):
    def second_half(side, net, trainer, sampler):
        side.train(net, trainer, [3, 4, 5])
        return {**weights(net), "samples": np.array(list(sampler))}

    side, state = first_half(kv, folder)
    expected = second_half(side, *state)
    side, state = start(kv, 6)
    extra = checkpoint.load(VERSION_1, *state)
    assert (extra["best"], extra["seen"].tolist()) == ((0.5, "ü"), [0, 1, 2])
    assert_close(second_half(side, *state), expected, 1e-4)


def train_table(kv, seed, steps, resume_from=None):
    """Rank 0 has all the ids, so that the number of ranks does not matter."""
    side = Side(kv)
    net = side.start(ShardedEmbedding(11, 3, kvstore=kv), seed)
    trainer = side.trainer(net, "adagrad")
    if resume_from:
        checkpoint.load(resume_from, net, trainer)
    for step in steps:
        with mx.autograd.record():
            loss = (net(array([step, 4, 9 - step], "int32")) - 1) ** 2 * (kv.rank == 0)
        loss.backward()
        trainer.step(3)
    return net, trainer


@pytest.mark.ranks(3)
def test_version_2_resumes(kv):
    found, _ = train_table(kv, 6, [2, 3], VERSION_2)
    assert_close(weights(found), weights(train_table(kv, 5, range(4))[0]))


def train_pair(kv, seed, steps, resume_from=None):
    side = Side(kv)
    nets = [sequence(nn.Dense(4, in_units=5), nn.Dropout(0.5)), nn.Dense(1, in_units=4)]
    both = side.start(sequence(*nets), seed)
    trainers = [side.trainer(nets[0]), side.trainer(nets[1], "sgd", {"momentum": 0.9})]
    if resume_from:
        checkpoint.load(resume_from, nets, trainers)
    for step in steps:
        side.backward(both, step)
        for trainer in trainers:
            trainer.step(12)
    return nets, trainers


@pytest.mark.ranks(3)
def test_version_3_resumes_with_its_random_numbers(kv):
    found, _ = train_pair(kv, 6, [2, 3], VERSION_3)
    assert_close(weights(sequence(*found)), weights(sequence(*train_pair(kv, 5, range(4))[0])))


class Shrinking(mx.lr_scheduler.LRScheduler):
    def __init__(self):
        super().__init__()
        self.seen = collections.deque(maxlen=9)

    def __call__(self, updates):
        if updates not in self.seen:
            self.seen.append(updates)
        return self.base_lr / len(self.seen)


class SortedPools:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        samples = iter(self.sampler)
        while pool := sorted(itertools.islice(samples, 8)):
            yield from (pool[start : start + 2] for start in range(0, len(pool), 2))


def train_in_pools(kv, seed, save_to=None, resume_from=None):
    """The save comes in mid-accumulation, while the batch sampler holds samples back."""
    side, sampler = Side(kv), DistributedSampler(48, kv, seed=3)
    net = side.start(sequence(nn.BatchNorm(in_channels=5), nn.Dense(1, in_units=5)), seed)
    for number, parameter in enumerate(parameters(net).values()):
        parameter.set_data(array(np.full(parameter.shape, 0.1 * (seed + number))))
        parameter.grad_req = parameter.grad_req.replace("write", "add")
    trainer = side.trainer(net, "sgd", {"lr_scheduler": Shrinking(), "learning_rate": 0.002})
    done = checkpoint.load(resume_from, net, trainer, sampler) if resume_from else 0
    for batch in mx.gluon.data.DataLoader(np.arange(48), batch_sampler=SortedPools(sampler)):
        side.backward(net, int(batch.asnumpy().sum()))
        done += 1
        if done % 2 == 0:
            trainer.step(24)
        if done == 5 and save_to:
            checkpoint.save(save_to, net, trainer, sampler, extra=done)
    return weights(net)


@pytest.mark.ranks(3)
def test_version_4_resumes_with_what_is_each_ranks_own(kv):
    assert_close(train_in_pools(kv, 6, resume_from=VERSION_4), train_in_pools(kv, 5))


def load_batches(kv, seed, save_to=None, resume_from=None):
    """The batches after the sixth, of an iterator that shuffles when it is made and of a loader."""
    np.random.seed(seed)
    numbers, net = np.arange(20, dtype="float32"), Side(kv).start(nn.Dense(1, in_units=1))
    sources = mx.io.NDArrayIter(numbers, None, 5, True), mx.gluon.data.DataLoader(numbers, 5, True)
    found = []
    for name, source in zip(("iterator", "loader"), sources):
        loader, seen = DistributedLoader(source, kv), []
        if resume_from:
            checkpoint.load(resume_from / name, net, sampler=loader, kvstore=kv)
        for _ in range(loader.epoch, 3):
            for part in loader:
                seen.append((part.data[0] if name == "iterator" else part).asnumpy().tolist())
                if len(seen) == 6 and save_to:
                    checkpoint.save(save_to / name, net, sampler=loader, kvstore=kv)
        found.append(seen if resume_from else seen[6:])
    return found


@pytest.mark.ranks(3)
def test_version_5_resumes_with_its_loaders(kv):
    assert load_batches(kv, 6, resume_from=VERSION_5) == load_batches(kv, 5)


@pytest.mark.ranks(3)
def test_a_large_data_set_keeps_an_old_versions_order_until_its_epoch_ends(kv, monkeypatch):
    sampler, expected = DistributedSampler(24, kv), list(DistributedSampler(24, kv))
    monkeypatch.setattr(epochs, "LARGEST_TABLE", 0)
    saved = {"length": 24, "seed": 0, "epoch": 0, "drawn": 6}
    samplers.resume(sampler, saved, samplers.resumed_position(sampler, [saved]), [])
    assert list(sampler) == expected[2:]
