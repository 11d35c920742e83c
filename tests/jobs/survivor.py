"""Trains with dropout and noisy DataLoader workers, and resumes from its checkpoint.

Rank 0 leaves the final weights and each step's samples in the folder. Each rank leaves its pid.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

import mxnet as mx
import numpy as np
from kit import sequence, weights
from mxnet import gluon

from kvstore_hvd import DistributedSampler, checkpoint, create, preempted

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--save-every", type=int, default=3)
parser.add_argument("--pause", type=float, default=0, help="seconds in each step")
parser.add_argument("--hurry-on", type=int, help="the number of ranks that makes no pause")
parser.add_argument("--last-words", type=float, default=0, help="seconds before the last save")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--timeout", type=float)
args = parser.parse_args()


def sample(index):
    features = np.sin(index * np.arange(1, 6)) + np.random.normal(0, 0.1, 5) + random.random()
    return features.astype("float32"), np.float32(index)


kv = create()
mx.random.seed(kv.rank)
np.random.seed(kv.rank)
random.seed(kv.rank)
sampler = DistributedSampler(96, kv)
data = gluon.data.SimpleDataset(range(96)).transform(sample)
loader = gluon.data.DataLoader(data, 2, sampler=sampler, num_workers=1, prefetch=3)
net = sequence(gluon.nn.Dense(256, "tanh"), gluon.nn.Dropout(0.3), gluon.nn.Dense(1))
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "adam", kvstore=kv, update_on_kvstore=args.sharded)
state = args.folder / "checkpoint", net, trainer, sampler
steps = checkpoint.load(*state) if checkpoint.exists(state[0]) else []
create(timeout=args.timeout)
preempted(kv)
(args.folder / f"rank{kv.rank}-{os.getpid()}.pid").touch()

for epoch in range(sampler.epoch, args.epochs):
    for x, indices in loader:
        with mx.autograd.record():
            loss = (net(x).reshape(-1) - indices / 96 + np.random.rand()) ** 2
        loss.backward()
        trainer.step(len(x) * kv.num_workers)
        everyones = kv.allgather_object(indices.asnumpy().astype(int).tolist())
        steps.append([epoch, everyones])
        time.sleep(0 if kv.num_workers == args.hurry_on else args.pause)
        if preempted(kv):
            time.sleep(args.last_words)
            checkpoint.save(*state, extra=steps)
            print(f"rank {kv.rank} has saved step {len(steps)}")
            raise SystemExit
        if len(steps) % args.save_every == 0:
            checkpoint.save(*state, extra=steps, keep=2, background=len(steps) % 2)

final = {name: value.tobytes().hex() for name, value in weights(net).items()}
if kv.rank == 0:
    (args.folder / "result.json").write_text(json.dumps({"weights": final, "steps": steps}))
