"""Three models in turn. In the first, rank 1 is slow for as long as it has an even share.

Under --split, it tells on stderr how many samples rank 1 had in each model's last call.
"""

import os
import sys
import time

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from split import scenarios

np.random.seed(0)
mx.random.seed(0)
X, Y = (np.random.normal(size=(48, width)).astype("float32") for width in (4, 2))
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y).transform(lambda *xy: xy), 24, True)
shares = []

if exchange := sys.modules.get("kvstore_hvd.split.exchange"):

    def join(division, *arguments, original=exchange.Division.join):
        shares.append(division._spans[1][1] - division._spans[1][0])
        return original(division, *arguments)

    exchange.Division.join = join


def slowly(_, hidden):
    if os.environ.get("OMPI_COMM_WORLD_RANK") == "1" and len(hidden) == 8:
        time.sleep(0.15)
    return hidden


def in_eights(_, hidden):
    if len(hidden) % 8:
        raise ValueError("This block takes its samples in eights.")
    return hidden


def train(net, epochs):
    trainer = scenarios.trainer_for(net)
    for _ in range(epochs):
        for x, y in loader:
            with autograd.record():
                loss = ((net(x) - y) ** 2).mean()
            loss.backward()
            trainer.step(1)
    return scenarios.weights(net)


def report(name, arrays):
    print(name, *(f"{value:.6f}" for array in arrays for value in array.asnumpy().flat))
    print(f"{name}: {shares[-1:]}", file=sys.stderr)
    shares.clear()


net = gluon.nn.Sequential()
net.add(scenarios.Around(slowly), gluon.nn.BatchNorm())
report("Gluon", train(net, 8))
report("eights", train(scenarios.Around(in_eights), 2))
if not scenarios.MXNET_2:
    scores = mx.sym.SoftmaxOutput(scenarios.scores_of(mx.sym.var("data")), name="softmax")
    module = mx.mod.Module(scores)
    module.fit(mx.io.NDArrayIter(X, Y[:, 0] > 0, 24), num_epoch=2, initializer=mx.init.Xavier())
    report("Module", [array for _, array in sorted(module.get_params()[0].items())])
