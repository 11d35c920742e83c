"""Trains a GAN, whose second batch has one sample. Its arguments name what it does besides."""

import sys
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
from kit import MXNET_2, array
from mxnet import autograd, gluon

from kvstore_hvd import DistributedLoader

kv = mx.kv.create("horovod")
data = gluon.data.DataLoader(np.ones((5, 3), "float32"), 4)
batches = iter(DistributedLoader(data, kv))
if "thread" in sys.argv:
    with ThreadPoolExecutor(1, initializer=mx.npx.set_np if MXNET_2 else None) as thread:
        batches = thread.submit(list, batches).result()
if "far ahead" in sys.argv:
    batches = list(batches)
    list(DistributedLoader(gluon.data.DataLoader(np.ones((40, 3), "float32"), 4), kv))
if "own parts" in sys.argv:
    batches = [array([[1, 2, 3]] * 2), [] if kv.rank else array([[1, 2, 3]])]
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
