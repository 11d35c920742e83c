"""A GluonCV script for one process, which knows nothing of the plugin.

    kvstore-hvd launch --split -np 2 examples/toolkits/resnet.py

The data is scikit-learn's copy of UCI's "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import gluoncv
import mxnet as mx
from mxnet import autograd, gluon
from sklearn.datasets import load_digits

BATCH_SIZE, EPOCHS = 64, 4

gluoncv.utils.random.seed(0)
images, labels = load_digits(return_X_y=True)
images = (images.reshape(-1, 1, 8, 8).repeat(3, 1) / 16).astype("float32")
train = gluon.data.ArrayDataset(images[300:], labels[300:].astype("int32"))

net = gluoncv.model_zoo.get_model("cifar_resnet20_v1", classes=10)
net.initialize(mx.init.MSRAPrelu())
net.hybridize()
steps = len(train) // BATCH_SIZE
schedule = gluoncv.utils.LRScheduler("cosine", 0.05, nepochs=EPOCHS, iters_per_epoch=steps)
trainer = gluon.Trainer(net.collect_params(), "nag", {"lr_scheduler": schedule, "momentum": 0.9})
loss_of, best = gluon.loss.SoftmaxCrossEntropyLoss(), 0

for epoch in range(EPOCHS):
    for x, y in gluon.data.DataLoader(train, BATCH_SIZE, shuffle=True, last_batch="discard"):
        with autograd.record():
            loss = loss_of(net(x), y)
        loss.backward()
        trainer.step(BATCH_SIZE)
    accuracy = (net(mx.nd.array(images[:300])).argmax(1).asnumpy() == labels[:300]).mean()
    print(f"Epoch {epoch}: last loss {loss.mean().asscalar():.5f}, accuracy {accuracy:.4f}")
    if accuracy > best:
        best = accuracy
        net.save_parameters("resnet.params")
