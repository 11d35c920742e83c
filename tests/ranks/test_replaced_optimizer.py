"""A compiled rule or a divided update never stands in for code that would have done otherwise."""

import functools

import mxnet as mx
import pytest
from kit import MXNET_2, Side, SparseEmbedding, array, assert_close, compare, mlp, weights
from mxnet import gluon

import kvstore_hvd

pytestmark = pytest.mark.ranks(3)
# The store's options, whether it is sharded, and an optimizer that then gets this partition.
PARTITIONS = {
    "HostShard": ({}, False, "adam"),
    "Replicated": ({"shared_memory": False}, False, "adam"),
    "FlatShard": ({"reduce_scatter": True}, True, "adam"),
    "TensorShard": ({}, True, "nadam"),
}


def halving(stock, place):
    """Halves the gradients, which are the argument at that place."""

    @functools.wraps(stock)
    def replacement(*args):
        given = args[place]
        halved = [one / 2 for one in given] if isinstance(given, (list, tuple)) else given / 2
        return stock(*args[:place], halved, *args[place + 1 :])

    return replacement


def replace(where, trainer, patch):
    optimizer, updater = trainer.optimizer, trainer._updaters[0]
    if where == "object":
        patch.setitem(vars(optimizer), "update", halving(optimizer.update, 2))
    elif where == "class":
        patch.setattr(type(optimizer), "update", halving(type(optimizer).update, 3))
    elif where == "rates":
        patch.setitem(vars(optimizer), "_get_lrs", lambda keys: [0.01 * len(keys)] * len(keys))
    elif where == "updater's class":
        patch.setattr(type(updater), "__call__", halving(type(updater).__call__, 2))
    else:
        kind = type("Halving", (type(updater),), {"__call__": halving(type(updater).__call__, 2)})
        trainer._updaters[0] = new = kind(optimizer)
        new.states, new.states_synced = updater.states, updater.states_synced


@pytest.mark.filterwarnings("ignore:The script has replaced")
@pytest.mark.parametrize("where", ["object", "class", "rates", "updater's class", "updater"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_replaced_method_takes_effect(partition, where):
    """From the first step or from a later one, and only until it is put back."""
    options, sharded, name = PARTITIONS[partition]

    def scenario(side):
        found = {}
        for steps_before in (0, 2):
            with mx.name.NameManager():  # Nadam depends on the order of the names
                net = side.start(mlp())
            trainer = side.trainer(net, name, {"epsilon": 1})
            side.train(net, trainer, steps_before)
            if steps_before and not side.alone and side.kv._group.one_host:
                assert type(trainer._horovod_replica.update.partition).__name__ == partition
            with pytest.MonkeyPatch.context() as patch:
                replace(where, trainer, patch)
                side.train(net, trainer, [2, 3])
            for label, value in side.train(net, trainer, [4]).items():
                found[f"{label} after {steps_before}"] = value
        return found

    compare(kvstore_hvd.create(**options), scenario, sharded=sharded)


def test_a_method_that_one_rank_replaces_is_refused(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    side.train(net, trainer, 2)
    if kv.rank == 1:
        replace("object", trainer, pytest.MonkeyPatch())
    with pytest.raises(ValueError, match="replaced other methods of the optimizer on rank 1"):
        side.train(net, trainer, 1)


def test_an_updater_that_is_a_function_is_refused(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    trainer._updaters[0] = functools.partial(trainer._updaters[0])
    with pytest.raises(TypeError, match=r"subclass of mx\.optimizer\.Updater"):
        side.train(net, trainer, 1)


@pytest.mark.parametrize("partition", ["HostShard", "FlatShard"])
def test_adamw_skips_a_step_whose_scale_is_zero_or_not_finite(partition):
    options, sharded, _ = PARTITIONS[partition]

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "adamw", {"wd": 0.1, "epsilon": 0.01})
        before = side.train(net, trainer, 1)
        for size in (float("nan"), float("inf")):
            side.backward(net, 1)
            trainer.step(size)
        assert_close(weights(net), before, 0)
        return side.train(net, trainer, [2])

    compare(kvstore_hvd.create(**options), scenario, sharded=sharded)


@pytest.mark.skipif(not MXNET_2, reason="only its AdamW turns the scale into an array")
def test_sharded_adamw_beside_a_tensor_that_mxnet_updates():
    def scenario(side):
        net = gluon.nn.Sequential()
        net.add(SparseEmbedding(9, 2), gluon.nn.Dense(1, in_units=10))
        trainer = side.trainer(side.start(net), "adamw", {"epsilon": 0.01})
        for step in range(2):
            x, y = side.batch(step)
            with mx.autograd.record():
                loss = (net(array(abs(x.asnumpy() * 2).astype(int))) - y) ** 2
            loss.backward()
            trainer.step(12)
        return weights(net)

    compare(kvstore_hvd.create(reduce_scatter=True), scenario, sharded=True)
