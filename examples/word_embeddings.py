"""Trains skip-gram word embeddings with sparse gradients.

    horovodrun -np 2 python examples/word_embeddings.py

The ranks divide one batch between them, so any number of ranks prints the same losses.
"""

import argparse

import corpus
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import kvstore_hvd  # noqa: F401

WINDOW, NEGATIVES, WIDTH = 3, 5, 32


def pairs(text, random, count):
    """Words, and for each one true neighbour followed by some words drawn from anywhere."""
    places = random.integers(WINDOW, len(text) - WINDOW, count)
    offsets = random.integers(1, WINDOW + 1, count) * random.choice([-1, 1], count)
    others = np.column_stack([text[places + offsets], random.choice(text, (count, NEGATIVES))])
    return text[places, None], others


def look_up(table, words):
    # Gluon's own Embedding(sparse_grad=True) does this on MXNet 1.9; 2.0 has only the operator.
    return mx.nd.Embedding(mx.nd.array(words), table.data(), *table.shape, sparse_grad=True)


def main():
    parser = argparse.ArgumentParser(description="Trains word embeddings with sparse gradients.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=512, help="over all ranks")
    args = parser.parse_args()

    mx.npx.reset_np()  # NumPy mode has no sparse arrays
    kv = mx.kv.create("horovod")
    vocabulary, text = corpus.load(3000)
    mx.random.seed(0)
    tables = [
        gluon.Parameter(name, shape=(len(vocabulary), WIDTH), grad_stype="row_sparse")
        for name in ("word_weight", "neighbour_weight")
    ]
    for table in tables:
        table.initialize(mx.init.Normal(0.1))
    trainer = gluon.Trainer(
        tables, "adam", {"learning_rate": 0.02, "lazy_update": True}, kvstore=kv
    )

    random = np.random.default_rng(0)
    signs = mx.nd.array([-1] + [1] * NEGATIVES)
    total = mx.nd.zeros(1)
    for step in range(1, args.steps + 1):
        own = [part[kv.rank :: kv.num_workers] for part in pairs(text, random, args.batch_size)]
        with autograd.record():
            scores = (look_up(tables[0], own[0]) * look_up(tables[1], own[1])).sum(axis=2)
            loss = mx.nd.Activation(scores * signs, "softrelu").sum()
        loss.backward()
        trainer.step(args.batch_size)
        total += loss
        if step % 100 == 0:
            mean = kv.allreduce(total).asscalar() / (100 * args.batch_size)
            total[:] = 0
            if kv.rank == 0:
                print(f"step {step}: loss {mean:.4f}", flush=True)

    if kv.rank == 0:
        vectors = mx.nd.L2Normalization(tables[0].data()).asnumpy()
        for word in ("integer", "exception", "dictionary"):
            nearest = np.argsort(-vectors @ vectors[vocabulary.index(word)])[1:6]
            print(f"{word}: {', '.join(vocabulary[index] for index in nearest)}")


if __name__ == "__main__":
    main()
