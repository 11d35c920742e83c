"""A Module whose ranks do not all make a backward pass for each update."""

import gc
import os

import mxnet as mx
import numpy as np
import pytest
from kit import assert_close, only_mxnet_1

import kvstore_hvd
from kvstore_hvd import DistributedLoader, checkpoint
from kvstore_hvd.data_parallel import drift

pytestmark = [only_mxnet_1, pytest.mark.ranks(3)]
SETTINGS = {"learning_rate": 0.1, "rescale_grad": 0.2}


@pytest.fixture(params=["replicated", "scattered"])
def store(request, monkeypatch):
    scatters = request.param == "scattered"
    monkeypatch.setitem(os.environ, "MXNET_UPDATE_ON_KVSTORE", str(int(scatters)))
    return kvstore_hvd.create(reduce_scatter=scatters)


def symbol_for(is_deep):
    hidden = mx.sym.var("data")
    if is_deep:
        hidden = mx.sym.FullyConnected(hidden, num_hidden=4, name="deep").tanh()
    scores = mx.sym.FullyConnected(hidden, num_hidden=2, name="out")
    return mx.sym.SoftmaxOutput(scores, name="softmax"), ["data"], ["softmax_label"]


class Batches(mx.io.DataIter):
    """Takes pairs of a size and a bucket."""

    def __init__(self, *kinds):
        self.kinds, self.taken = kinds, 0
        self.provide_data, self.provide_label = [("data", (6, 4))], [("softmax_label", (6,))]

    def reset(self):
        self.taken = 0

    def next(self):
        if self.taken == len(self.kinds):
            raise StopIteration
        (size, key), self.taken = self.kinds[self.taken], self.taken + 1
        x = mx.nd.array(np.random.default_rng(self.taken).normal(size=(size, 4)))
        shapes = [("data", x.shape)], [("softmax_label", (size,))]
        return mx.io.DataBatch([x], [x[:, 0] > 0], 0, None, key, *shapes)


def started(module, store, batches):
    """Returns the batches as this rank gets them."""
    batches = DistributedLoader(batches, store) if store else batches
    module.bind(batches.provide_data, batches.provide_label)
    mx.random.seed(0)
    module.init_params(mx.init.Normal(0.5))
    module.init_optimizer(store, "sgd", SETTINGS)
    return batches


def weights(module):
    return {name: value.asnumpy() for name, value in module.get_params()[0].items()}


def test_a_rank_without_a_sample_adds_nothing_of_its_last_batch(store):
    def train(store):
        module = mx.mod.BucketingModule(symbol_for, 1)
        for batch in started(module, store, Batches((6, 1), (6, 1), (2, 1), (2, 0), (6, 1))):
            if batch.data[0].size:
                module.forward_backward(batch)
            module.update()
        module.update()
        return weights(module)

    assert_close(train(store), train(None))


def test_a_pass_that_no_update_followed_gives_way_to_a_tiny_batch(store):
    """A GAN's critic makes such a pass for the generator."""

    def train(store):
        module = mx.mod.Module(symbol_for(1)[0])
        for batch in started(module, store, Batches((6, 1), (2, 1), (6, 1))):
            for updates in (True, False):
                if batch.data[0].size:
                    module.forward_backward(batch)
                if updates:
                    module.update()
        return weights(module)

    assert_close(train(store), train(None))


def test_gradients_that_the_script_writes_are_summed_unless_a_rank_has_no_data(store):
    def train(store, *sizes):
        module, helper = (mx.mod.Module(symbol_for(1)[0]) for _ in range(2))
        batches = started(module, store, Batches(*[(size, 1) for size in sizes]))
        held_out = DistributedLoader(Batches((2, 1)), store) if store else Batches((2, 1))
        helper.bind(batches.provide_data, batches.provide_label)
        for batch in batches:
            helper.set_params(*module.get_params())
            if batch.data[0].size:
                helper.forward_backward(batch)
            found = (one._exec_group.grad_arrays for one in (helper, module))
            for (source,), (target,) in zip(*found):
                source.copyto(target)
            module.update()
            module.score(held_out, "acc")
        return weights(module)

    assert_close(train(store, 6, 6, 6), train(None, 6, 6, 6))
    with pytest.raises(RuntimeError, match="unclear whose gradients count"):
        train(store, 6, 2)


def test_fit_calls_back_on_all_ranks_around_a_tiny_batch_and_score_skips_it(store, folder):
    def train(store):
        module, metric = mx.mod.BucketingModule(symbol_for, 1), mx.metric.create("ce")
        batches, numbers = started(module, store, Batches((6, 1), (2, 0), (6, 1), (1, 1))), []

        held_out = Batches((6, 1), (1, 1), (6, 1), (6, 1))
        held_out = DistributedLoader(held_out, store) if store else held_out

        def call_back(progress):
            numbers.append(progress.nbatch)
            module.score(held_out, "acc", num_batch=2)
            if store:
                checkpoint.save(folder, module, sampler=batches)

        module.fit(batches, None, metric, None, call_back, store, num_epoch=2)
        assert numbers == [0, 1, 2, 3] * 2
        trained = metric.get_global()[1]
        module.score(batches, metric)
        scored = kvstore_hvd.reduce_metric(metric, store) if store else metric.get()
        return {**weights(module), "losses": np.array([trained, scored[1]])}

    assert_close(train(store), train(None))


def test_the_parts_of_a_sequential_module_take_batches_of_any_size(kv):
    def train(store, batches):
        first = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="first")
        module = mx.mod.SequentialModule().add(mx.mod.Module(first, label_names=None))
        module.add(mx.mod.Module(symbol_for(0)[0]), take_labels=True, auto_wiring=True)
        for batch in started(module, store, batches):
            module.forward_backward(batch)
            module.update()
        return weights(module)

    # These shares differ from those that the Module was bound to, as under balance.
    ours, alone = Batches((7, 0), (7, 0)), Batches((7, 0), (7, 0))
    alone.provide_data, alone.provide_label = [("data", (7, 4))], [("softmax_label", (7,))]
    assert_close(train(kv, ours), train(None, alone))


@pytest.mark.parametrize("is_another", [False, True], ids=["optimizer", "sharing Module"])
def test_no_drift_whenever_an_earlier_one_is_collected(kv, is_another):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=37, name="wide")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    batches = started(module, kv, Batches(*[(6, 1)] * 3))
    for step, batch in enumerate(batches):
        module.forward_backward(batch)
        module.update()
        if not step:
            old = [module._updater, module]
            if is_another:
                module.optimizer_initialized = False  # or the next would borrow the optimizer
                module = mx.mod.Module(module.symbol)
                module.bind(batches.provide_data, batches.provide_label, shared_module=old[1])
            module.init_optimizer(kv, "sgd", SETTINGS, force_init=True)
        if step == kv.rank:
            old.clear()
        gc.collect()
    del module
    gc.collect()
    drift.enter_dropped()
    ledgers = [e.trained.asscalar() for e in drift._ledger.values() if e.label == "wide_weight"]
    assert ledgers
    assert kv.allgather_object(ledgers) == [ledgers] * 3
