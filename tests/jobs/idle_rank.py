"""Trains a GAN, whose second batch has one sample. Its arguments name what it does besides."""

import sys
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from kvstore_hvd import DistributedLoader

kv = mx.kv.create("horovod")
data = gluon.data.DataLoader(np.ones((5, 3), "float32"), 4)
batches = iter(DistributedLoader(data, kv))
if "thread" in sys.argv:
    batches = ThreadPoolExecutor(1).submit(list, batches).result()
critic, generator = nets = [gluon.nn.Dense(3, in_units=3) for _ in range(2)]
for net in nets:
    net.initialize()
trainers = [gluon.Trainer(net.collect_params(), "sgd", kvstore=kv) for net in nets]
for x, size in zip(batches, (4, 1)):
    for net, trainer in zip(nets, trainers):
        if len(x):
            with autograd.record():
                loss = critic(x if net is critic else generator(x)) ** 2
            loss.backward()
        if "scaling" in sys.argv:
            net.weight.grad()[:] *= 0.5
        trainer.step(size)
