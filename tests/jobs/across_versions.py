"""Saves a run for another Python and NumPy, and resumes those that others have saved in the folder.

across_versions.py FOLDER NAME
"""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from kit import array, assert_close, weights

from kvstore_hvd import DistributedSampler, checkpoint


class Noisy(mx.lr_scheduler.LRScheduler):
    """The rate depends on one of each kind of NumPy's objects."""

    def __init__(self, seed):
        super().__init__()
        self.generators = np.random.default_rng(seed), np.random.RandomState(seed)
        self.bits, self.last, self.scale = np.random.Philox(seed), np.zeros(2), np.float32(1)
        self.mean, self.updates = np.mean, 0

    def __call__(self, updates):
        if updates > self.updates:
            self.last += [generator.random() for generator in self.generators]
            self.scale = np.float32(0.1 + self.bits.random_raw() % 7 / 100)
            self.updates = updates
        return float(self.mean(self.last)) * float(self.scale) / 100


def start(seed):
    mx.random.seed(seed)
    np.random.seed(seed)
    net = mx.gluon.nn.Dense(np.int64(2), in_units=np.int64(3))
    net.initialize()
    settings = {"lr_scheduler": Noisy(seed), "momentum": 0.9, "wd": np.float64(0.1)}
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", settings, kv)
    return net, trainer, DistributedSampler(3, kv, seed=1)


def train(net, trainer, sampler, noise):
    for sample, value in zip(list(sampler), noise):
        with mx.autograd.record():
            loss = net(array([[sample, value, 1]])) ** 2
        loss.backward()
        trainer.step(1)
    return weights(net)


kv = mx.kv.create("horovod")
folder, name = Path(sys.argv[1]), sys.argv[2]
others = list(folder.iterdir())
own = folder / name
own.mkdir()
net, trainer, sampler = state = start(1)
train(*state, np.random.rand(3))
checkpoint.save(own / "checkpoint", *state)
net.save_parameters(str(own / "params"))
trainer.save_states(str(own / "states"))
noise = np.random.rand(3)
expected = train(*state, noise)

for other in others:
    checkpoint.load(other / "checkpoint", *(state := start(2)))
    assert_close(train(*state, np.random.rand(3)), expected)

    net, trainer, sampler = state = start(2)
    net.load_parameters(str(other / "params"))
    trainer.load_states(str(other / "states"))
    list(sampler)
    assert_close(train(*state, noise), expected)
print(f"Resumed {len(others)} runs.")
