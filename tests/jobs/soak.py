"""Many steps, and many Trainers, must leave no memory behind: soak.py STEPS TRAINERS"""

import ctypes
import gc
import sys

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from kit import Side, assert_identical, mlp, weights

import kvstore_hvd

PARTS = 10


class MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def in_use():
    """malloc's bytes and Python's objects, which unlike the resident size show a small leak."""
    mx.nd.waitall()
    gc.collect()
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    fields = ask().fields
    return fields[4] + fields[7], sys.getallocatedblocks()


def assert_flat(what, work, count, most_bytes, most_objects):
    """By the median part, since caches and pools still grow in a few."""
    sizes = []
    for part in np.array_split(np.arange(count), PARTS):
        for number in part.tolist():
            work(number)
        sizes.append(in_use())
    leaked_bytes, objects = np.median(np.diff(sizes, axis=0), axis=0) * PARTS / count
    print(f"{count} {what}: {leaked_bytes:.1f} bytes and {objects:.2f} objects more for each")
    assert leaked_bytes < most_bytes
    assert objects < most_objects


def train(steps):
    kv, loss_of = kvstore_hvd.create(check_every=1000), mx.gluon.loss.L2Loss()
    sides = [Side(kv, sharded=number == 1) for number in range(4)]
    nets = [side.start(mlp()) for side in sides]
    for net in nets[2:]:
        kvstore_hvd.shard_parameters(net, kv)
    trainers = [
        side.trainer(net, "adam", {"learning_rate": 1e-3}) for side, net in zip(sides, nets)
    ]
    for block in (*nets[:3], loss_of):
        block.hybridize()
    batches = [sides[0].batch(step) for step in range(101)]

    def step(number):
        x, y = batches[number % len(batches)]
        for net, trainer in zip(nets, trainers):
            with mx.autograd.record():
                loss = loss_of(net(x), y)
            loss.backward()
            trainer.step(8)
        if number % 10 == 0:
            assert kv.allreduce(mx.nd.array([number])).asscalar() == 2 * number
            assert hvd.allreduce(mx.nd.array([number]), name="metric").asscalar() == number

    assert_flat("steps of 4 models", step, steps, 200, 0.5)
    for net in nets:
        assert_identical(kv, weights(net))


def replace_trainers(count):
    def train_briefly(number):
        side = Side(kvstore_hvd.create(), sharded=number % 3 == 1)
        net = side.start(mlp())
        if number % 3 == 2:
            kvstore_hvd.shard_parameters(net, side.kv)
        side.train(net, side.trainer(net), 2)

    assert_flat("stores, models and Trainers", train_briefly, count, 5000, 30)


for soak, count in zip((train, replace_trainers), map(int, sys.argv[1:])):
    if count:
        soak(count)
