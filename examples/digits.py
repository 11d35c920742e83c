"""Trains a small CNN on handwritten digits.

    horovodrun -np 2 python examples/digits.py

With a checkpoint, it saves and leaves on SIGTERM, and survives a crash:

    kvstore-hvd launch --restarts 3 -np 2 examples/digits.py --checkpoint run

The data is scikit-learn's copy of UCI's "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import argparse

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from tqdm import tqdm

from kvstore_hvd import DistributedSampler, checkpoint, preempted, reduce_metric

COMPRESSION = {
    "fp16": {"type": "fp16"},
    "2bit": {"type": "2bit", "threshold": 1},
    "1bit": {"type": "1bit", "threshold": 0},
    "powersgd": {"type": "powersgd", "rank": 4},
}


def parse_arguments():
    parser = argparse.ArgumentParser(description="Trains a small CNN on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--mnist", action="store_true", help="download MNIST and train on that")
    parser.add_argument("--shard", action="store_true", help="shard the optimizer")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--compression", type=str.lower, choices=COMPRESSION)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def digits():
    images, labels = load_digits(return_X_y=True)
    images = (images.reshape(-1, 1, 8, 8) / 16).astype("float32")
    held_out = np.arange(len(labels)) % 5 == 0
    return [(images[part], labels[part].astype("int32")) for part in (~held_out, held_out)]


def mnist(kv):
    def read():
        parts = [gluon.data.vision.MNIST(train=train)[:] for train in (True, False)]
        return [(x.asnumpy().reshape(-1, 1, 28, 28).astype("float32") / 255, y) for x, y in parts]

    return kv.broadcast_object(read() if kv.rank == 0 else None)  # one download


def make_net():
    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(32, 3, padding=1, activation="relu"),
        nn.Conv2D(32, 3, padding=1, activation="relu"),
        nn.MaxPool2D(),
        nn.Dense(128, activation="relu"),
        nn.Dense(10),
    )
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def accuracy(net, images, labels, kv):
    sampler = DistributedSampler(labels, kv, shuffle=False, pad=False)
    metric = getattr(gluon, "metric", None) or mx.metric  # MXNet 2.0 has moved it
    right = metric.Accuracy()
    for x, y in gluon.data.DataLoader(
        gluon.data.ArrayDataset(images, labels), 256, sampler=sampler
    ):
        right.update(y, net(x))
    return reduce_metric(right, kv)[1]


def main():
    args = parse_arguments()
    kv = mx.kv.create("horovod")
    train, test = mnist(kv) if args.mnist else digits()
    sampler = DistributedSampler(len(train[1]), kv, seed=args.seed)
    loader = gluon.data.DataLoader(
        gluon.data.ArrayDataset(*train), args.batch_size, sampler=sampler
    )

    mx.random.seed(args.seed)
    net, loss_of = make_net(), gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(
        net.collect_params(),
        "adam",
        kvstore=kv,
        update_on_kvstore=args.shard,
        compression_params=COMPRESSION.get(args.compression),
    )
    state = args.checkpoint, net, trainer, sampler
    if args.checkpoint and checkpoint.exists(args.checkpoint):
        checkpoint.load(*state)
        if kv.rank == 0:
            print(f"Resuming after epoch {sampler.epoch}")

    epochs = tqdm(range(sampler.epoch, args.epochs), unit="epoch", disable=kv.rank > 0)
    loss = None
    for epoch in epochs:
        trainer.set_learning_rate(0.005 * 0.85**epoch)
        for images, labels in loader:
            with autograd.record():
                loss = loss_of(net(images), labels)
            loss.backward()
            trainer.step(len(images) * kv.num_workers)
            if args.checkpoint and preempted(kv):
                checkpoint.save(*state, keep=2)
                return
        if loss is not None:  # a run that was stopped at an epoch's last batch resumes here
            epochs.set_postfix(loss=loss.asnumpy().mean())
        if args.checkpoint:
            checkpoint.save(*state, keep=2, background=True)

    result = accuracy(net, *test, kv)
    if kv.rank == 0:
        print(f"Test accuracy: {result:.2%} ({kv.stats()['bytes_sent'] / 1e6:.1f} MB sent)")


if __name__ == "__main__":
    main()
