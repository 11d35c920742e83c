"""The ranks of scripts/soak.py: soak.py STEPS TRAINERS"""

import gc
import sys

import horovod.mxnet as hvd
import mxnet as mx
import psutil
from kit import Side, assert_identical, mlp, weights

import kvstore_hvd

ALLOWED_GROWTH_MB = 5


def train(steps):
    kv = kvstore_hvd.create(check_every=1000)
    sides = [Side(kv, sharded=sharded) for sharded in (False, True)]
    nets = [side.start(mlp()) for side in sides]
    trainers = [
        side.trainer(net, "adam", {"learning_rate": 1e-3}) for side, net in zip(sides, nets)
    ]
    loss_of = mx.gluon.loss.L2Loss()
    for block in (*nets, loss_of):
        block.hybridize()
    batches = [sides[0].batch(step) for step in range(101)]
    memory = []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        with mx.autograd.record():
            loss = loss_of(nets[step % 2](x), y)
        loss.backward()
        trainers[step % 2].step(8)
        if step % 10 == 0:
            assert kv.allreduce(mx.nd.array([step])).asscalar() == 2 * step
            assert hvd.allreduce(mx.nd.array([step]), name="metric").asscalar() == step
        if (step + 1) % (steps // 10) == 0:
            memory.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    for net in nets:
        assert_identical(kv, weights(net))
    print(f"Rank {kv.rank}: {steps} steps, identical replicas, MB at each tenth: {memory}")
    assert memory[-1] - memory[0] < ALLOWED_GROWTH_MB


def replace_trainers(count):
    memory = []
    for number in range(count):
        side = Side(kvstore_hvd.create(), sharded=number % 2 == 0)
        net = side.start(mlp())
        side.train(net, side.trainer(net), 2)
        if (number + 1) % (count // 10) == 0:
            gc.collect()
            memory.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    print(f"{count} stores, models and Trainers made and dropped, MB at each tenth: {memory}")
    assert memory[-1] - memory[0] < ALLOWED_GROWTH_MB


for soak, count in zip((train, replace_trainers), map(int, sys.argv[1:])):
    if count:
        soak(count)
