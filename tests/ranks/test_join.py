import time

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, assert_identical, both_modes, compare, mlp, weights
from mxnet import gluon

import kvstore_hvd
from kvstore_hvd import DistributedSampler

pytestmark = pytest.mark.by_horovod


@pytest.mark.parametrize("drop_last", [False, True])
def test_shards_are_equal_and_reshuffled(kv, drop_last):
    sampler = DistributedSampler(range(25), kv, drop_last=drop_last)
    loader = gluon.data.DataLoader(np.arange(25), 4, sampler=sampler)
    passes = [[int(index) for batch in loader for index in batch.asnumpy()] for _ in range(2)]
    share = 25 // kv.num_workers if drop_last else -(-25 // kv.num_workers)
    assert passes[0] != passes[1]
    for own in passes:
        shards = kv.allgather_object(own)
        assert list(map(len, shards)) == [share] * kv.num_workers
        assert len(set().union(*shards)) == min(25, share * kv.num_workers)
    sampler.set_epoch(0)
    assert list(sampler) == passes[0]


@both_modes
@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("batches", [(4, 4, 5), (1, 3, 2), (0, 2, 3), (3, 1, 0)])
@pytest.mark.under_gloo
def test_join_equals_one_process_on_each_steps_samples(small_buckets, sharded, batches, clipped):
    kv = small_buckets

    def train(side, net, trainer):
        for step in range(max(batches[rank] for rank in side.ranks)):
            parts = [side.samples(step, rank) for rank in side.ranks if step < batches[rank]]
            x, y = (array(np.concatenate(part)) for part in zip(*parts))
            with mx.autograd.record():
                loss = (net(x) - y) ** 2
            loss.backward()
            trainer.set_learning_rate(0.1 / (step + 1))
            if clipped:
                trainer.allreduce_grads()
                gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 2)
            size = len(x) * (1 if side.alone else kv.num_workers)
            (trainer.update if clipped else trainer.step)(size)

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd", {"momentum": 0.9})
        for _epoch in range(2):
            if side.alone:
                train(side, net, trainer)
            else:
                with kvstore_hvd.join(trainer):
                    train(side, net, trainer)
        return weights(net)

    compare(kv, scenario, sharded=sharded, sizes=[5, 3, 2][: kv.num_workers])


@pytest.mark.ranks(2, 3)
def test_another_collective_inside_join_is_named(kv):
    side = Side(kv)
    trainer = side.trainer(side.start(mlp()))
    with pytest.raises(RuntimeError, match=r"cannot take part in kv.allreduce"):  # noqa: SIM117
        with kvstore_hvd.join(trainer):
            if kv.rank == 0:
                kv.allreduce(mx.nd.ones(1))


@pytest.mark.ranks(2)
@pytest.mark.once
@pytest.mark.long
def test_thousands_of_steps_mixed_with_metrics_and_a_slow_validation(kv):
    side = Side(kv)
    net = side.start(gluon.nn.Dense(1))
    trainer = side.trainer(net, "sgd")
    for step in range(2000):
        side.backward(net, step)
        trainer.step(8)
        if step % 20 == 0:
            assert kv.allreduce(mx.nd.array([step])).asscalar() == 2 * step
            assert hvd.allreduce(mx.nd.array([step]), name="metric").asscalar() == step
        if step % 500 == 0 and kv.rank == 0:
            time.sleep(0.2)
    assert_identical(kv, weights(net))
