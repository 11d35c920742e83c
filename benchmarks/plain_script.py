"""A one-process training script that knows nothing of the plugin: `plain_script.py FRONT_END
BATCH PIXELS`.

It prints the time after each step, for which it waits, as a script that logs its loss does.
"""

import sys
import time

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

front_end, (size, pixels) = sys.argv[1], map(int, sys.argv[2:])
np.random.seed(0)
images = mx.nd.array(np.random.normal(size=(size, 3, pixels, pixels)))
labels = mx.nd.array(np.random.randint(1000, size=size))
net, settings = gluon.model_zoo.vision.resnet18_v1(), {"learning_rate": 0.01, "momentum": 0.9}

if front_end == "Gluon":
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    trainer = gluon.Trainer(net.collect_params(), "sgd", settings)
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

    def step():
        with autograd.record():
            loss = loss_of(net(images), labels)
        loss.backward()
        trainer.step(size)
else:
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax"))
    module.bind([("data", images.shape)], [("softmax_label", labels.shape)])
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params=settings)

    def step():
        module.forward_backward(mx.io.DataBatch([images], [labels]))
        module.update()


while True:
    start = time.perf_counter()
    step()
    mx.nd.waitall()
    print("step", 1000 * (time.perf_counter() - start), flush=True)
