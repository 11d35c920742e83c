"""A resumed sampler loses and repeats nothing, whatever makes the batches."""

import itertools
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from kit import Side, mlp
from mxnet import gluon

from kvstore_hvd import DistributedSampler, checkpoint

pytestmark = [pytest.mark.ranks(3), pytest.mark.once]
LENGTH = 42


class Pooled(gluon.data.Sampler):
    """Sorts pools of eight samples, and gives out their batches in the order that `mix` makes."""

    def __init__(self, sampler, mix):
        self.sampler, self.mix = sampler, mix

    def __iter__(self):
        samples = iter(self.sampler)
        while pool := sorted(itertools.islice(samples, 8)):
            batches = [pool[start : start + 3] for start in range(0, len(pool), 3)]
            self.mix(batches)
            yield from batches


class Eager(Pooled):
    def __iter__(self):
        return iter(list(super().__iter__()))


BATCHES = {
    "keep": lambda sampler: gluon.data.BatchSampler(sampler, 4),
    "rollover": lambda sampler: gluon.data.BatchSampler(sampler, 4, "rollover"),
    "pooled": lambda sampler: Pooled(sampler, random.shuffle),
    "eager": lambda sampler: Eager(sampler, np.random.shuffle),
    "unrepeatable": lambda sampler: Pooled(sampler, random.SystemRandom().shuffle),
}


def run(store, kind, folder, load=None, stop=None, epochs=2, **options):
    """The batches, and a mark for the code after each epoch, up to the batch number `stop`."""
    sampler, net = DistributedSampler(LENGTH, store, pad=False), gluon.nn.Dense(1, in_units=1)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=store)
    loader = gluon.data.DataLoader(
        np.arange(LENGTH), batch_sampler=BATCHES[kind](sampler), **options
    )
    random.seed(store.rank)
    np.random.seed(store.rank)
    if load:
        checkpoint.load(folder, net, trainer, sampler)
    seen = []
    for epoch in range(sampler.epoch, epochs):
        for batch in loader:
            seen.append(batch.asnumpy().tolist())
            if len(seen) == stop:
                checkpoint.save(folder, net, trainer, sampler)
                return seen
        seen.append(f"end of {epoch}")
    return seen


def samples(kv, seen):
    own = [sample for batch in seen if isinstance(batch, list) for sample in batch]
    return sorted(itertools.chain(*kv.allgather_object(own)))


@pytest.mark.parametrize(
    ("kind", "stops"), [("keep", [4]), ("rollover", [3]), ("pooled", [1, 1, 3]), ("eager", [2])]
)
def test_the_same_batches_and_the_rest_of_the_epochs_code(kv, folder, kind, stops):
    parts = [run(kv, kind, folder, load=n > 0, stop=stop) for n, stop in enumerate([*stops, None])]
    assert list(itertools.chain(*parts)) == run(kv, kind, folder)


def test_batches_that_cannot_be_made_again_lose_nothing(kv, folder):
    options = {"epochs": 1, "num_workers": 1, "thread_pool": True}
    parts = [
        run(kv, "unrepeatable", folder, load=n > 0, stop=stop, **options)
        for n, stop in enumerate([2, 1, None])
    ]
    assert samples(kv, itertools.chain(*parts)) == list(range(LENGTH))


@pytest.mark.parametrize("kind", ["keep", "pooled"])
def test_on_other_ranks_each_sample_comes_once(kv, folder, kind):
    pair, seen = kv.split(kv.rank // 2), run(kv, kind, folder, stop=1, epochs=1)
    if kv.rank < 2:
        seen += run(pair, kind, folder, load=True, stop=2, epochs=1)
    kv.barrier()
    seen += run(kv, kind, folder, load=True, epochs=1)
    assert samples(kv, seen) == list(range(LENGTH))


def test_more_samples_than_a_batch_roll_over_to_one_rank(kv, folder):
    seen = run(kv, "rollover", folder, stop=3)
    if kv.rank == 0:
        sampler = DistributedSampler(LENGTH, SimpleNamespace(rank=0, num_workers=1))
        (net := gluon.nn.Dense(1, in_units=1)).initialize()
        checkpoint.load(folder, net, sampler=sampler)
        batches = BATCHES["rollover"](sampler)
        seen += [*batches, *batches]
    assert samples(kv, seen) == sorted([*range(LENGTH)] * 2)


@pytest.mark.parametrize("options", [None, {}, {"num_workers": 1, "thread_pool": True}])
def test_a_loop_that_runs_out_ends_the_epoch_and_one_that_is_left_does_not(kv, options):
    source = sampler = DistributedSampler(LENGTH, kv)
    if options is not None:
        source = gluon.data.DataLoader(np.arange(LENGTH), 7, sampler=sampler, **options)
    for _ in zip(range(len(source)), source):
        assert sampler.epoch == 0
    assert sampler.epoch == 1
    for number, _ in enumerate(source, 1):
        if number == len(source):
            break
    assert sampler.epoch == 1


def test_a_generator_that_runs_out_ends_the_epoch_also_once_python_has_optimised_its_loop(kv):
    sampler = DistributedSampler(LENGTH, kv)

    def take(samples):
        for _ in range(len(sampler)):
            yield next(samples)

    for epoch in range(20):
        for _ in take(iter(sampler)):
            pass
        assert sampler.epoch == epoch + 1


def test_the_length_is_a_whole_epochs_and_an_old_iterator_is_refused(kv, folder):
    net, sampler = Side(kv).start(mlp()), DistributedSampler(LENGTH, kv)
    loader = gluon.data.DataLoader(np.arange(LENGTH), 4, sampler=sampler)
    next(old := iter(loader))
    next(old)
    checkpoint.save(folder, net, sampler=sampler, kvstore=kv)
    checkpoint.load(folder, net, sampler=sampler, kvstore=kv)
    with pytest.raises(RuntimeError, match="Make the iterator after the load"):
        next(old)
    assert (len(sampler), len(loader), [len(loader) for _ in loader]) == (14, 4, [4, 4])


@pytest.mark.parametrize("differing", ["seed", "length", "epoch", "one more"])
def test_samplers_that_differ_between_the_ranks_are_refused(kv, differing):
    side, odd = Side(kv), kv.rank == 1
    net = side.start(mlp())
    trainer = side.trainer(net)
    length, seed = 42 + (odd and differing == "length"), odd and differing == "seed"
    sampler, validation = DistributedSampler(length, kv, seed=seed), DistributedSampler(5, kv)
    sampler.set_epoch(odd and differing == "epoch")
    next(iter(sampler))
    if differing == "one more":
        list(validation if odd else ())
        side.train(net, trainer, 1)
    else:
        with pytest.raises(ValueError, match=r"samplers differ.*rank 0 has 42 samples.*rank 1 has"):
            side.train(net, trainer, 1)


@pytest.mark.ranks(1)
def test_a_rank_holds_its_share_of_a_small_data_set_and_nothing_of_a_large_one():
    for length in (1_000_000, 10**9):
        tracemalloc.start()
        next(begun := iter(DistributedSampler(length, SimpleNamespace(rank=1, num_workers=64))))
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 0 <= next(begun) < length
        assert (held < 4e6, peak < 8e6) == (True, True)
