"""Trains a small transformer language model on a mesh of ranks.

    horovodrun -np 4 python examples/transformer.py --tensor 2 --pipeline 2

The ranks that those two flags leave over divide the batch. Every mesh prints the same losses.
"""

import argparse

import corpus
import mxnet as mx
import numpy as np
from mxnet import gluon

import kvstore_hvd
from kvstore_hvd import nn

WORDS, UNITS, HEADS, TIME = 1000, 64, 4, 16


class Input(gluon.HybridBlock):
    def __init__(self, kv):
        super().__init__()
        self.words = nn.SlicedEmbedding(WORDS, UNITS, kvstore=kv)
        self.places = gluon.nn.Embedding(TIME, UNITS)

    def forward(self, words, places):
        return self.words(words) + self.places(places)


class Layer(gluon.HybridBlock):
    def __init__(self, kv):
        super().__init__()
        self.first_norm = gluon.nn.LayerNorm(in_channels=UNITS)
        self.attention = nn.MultiHeadAttention(UNITS, HEADS, causal=True, kvstore=kv)
        self.second_norm = gluon.nn.LayerNorm(in_channels=UNITS)
        self.up = nn.ColumnDense(4 * UNITS, "relu", flatten=False, in_units=UNITS, kvstore=kv)
        self.down = nn.RowDense(UNITS, flatten=False, in_units=4 * UNITS, kvstore=kv)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.down(self.up(self.second_norm(x)))


def parse_arguments():
    parser = argparse.ArgumentParser(description="Trains a transformer on a mesh of ranks.")
    parser.add_argument("--tensor", type=int, default=1, help="ranks that slice each layer")
    parser.add_argument("--pipeline", type=int, default=1, help="stages")
    parser.add_argument("--microbatches", type=int, default=2)
    parser.add_argument("--shard", action="store_true", help="shard the optimizer")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=32, help="over all ranks")
    return parser.parse_args()


def main():
    args = parse_arguments()
    mesh = kvstore_hvd.Mesh(tensor=args.tensor, pipeline=args.pipeline)
    blocks = [
        Input(mesh.tensor),
        *(Layer(mesh.tensor) for _ in range(2)),
        gluon.nn.LayerNorm(in_channels=UNITS),
        nn.ColumnDense(WORDS, flatten=False, in_units=UNITS, kvstore=mesh.tensor),
    ]
    loss = nn.SlicedSoftmaxCrossEntropyLoss(kvstore=mesh.tensor)
    model = kvstore_hvd.Pipeline(
        blocks, loss, kvstore=mesh.pipeline, microbatches=args.microbatches
    )
    mx.random.seed(0)
    model.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(
        model.collect_params(),
        "adam",
        {"learning_rate": 0.003},
        kvstore=mesh.data,
        update_on_kvstore=args.shard,
    )

    _, text = corpus.load(WORDS)
    array = mx.np.array if mx.util.is_np_array() else mx.nd.array
    random = np.random.default_rng(0)
    for step in range(1, args.steps + 1):
        starts = random.integers(len(text) - TIME, size=(args.batch_size, 1))
        own = text[starts[mesh.data.rank :: mesh.data.num_workers] + np.arange(TIME + 1)]
        inputs = array(own[:, :-1]), array(np.tile(np.arange(TIME), (len(own), 1)))
        losses = model.forward_backward(inputs, array(own[:, 1:]))
        trainer.allreduce_grads()
        nn.clip_global_norm(model, args.batch_size)  # of the sum, so 1 for each sample
        trainer.update(args.batch_size)
        if step % 10 == 0:
            mean = mesh.data.allgather(losses).asnumpy().mean()
            if mesh.world.rank == 0:
                print(f"step {step}: loss {mean:.4f}", flush=True)


if __name__ == "__main__":
    main()
