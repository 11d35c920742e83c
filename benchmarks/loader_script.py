"""The training of plain_script.py, on the store: `loader_script.py BATCH PIXELS [balance]`."""

import sys
import time

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import kvstore_hvd

size, pixels = map(int, sys.argv[1:3])
kv = kvstore_hvd.create()
np.random.seed(0)
images = np.random.normal(size=(4 * size, 3, pixels, pixels)).astype("float32")
dataset = gluon.data.ArrayDataset(images, np.random.randint(1000, size=len(images)))
whole = gluon.data.DataLoader(dataset, size, shuffle=True)
loader = kvstore_hvd.DistributedLoader(whole, kv, balance="balance" in sys.argv)

net, settings = gluon.model_zoo.vision.resnet18_v1(), {"learning_rate": 0.01, "momentum": 0.9}
net.initialize(mx.init.Xavier())
net.hybridize(static_alloc=True)
trainer = gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=kv)
loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

start = time.perf_counter()
while True:
    for x, y in loader:
        with autograd.record():
            loss = loss_of(net(x), y.astype("float32"))
        loss.backward()
        trainer.step(loader.batch_size)
        mx.nd.waitall()
        last, start = start, time.perf_counter()
        if kv.rank == 0:
            print("step", 1000 * (start - last), flush=True)
