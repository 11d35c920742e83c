"""The job that `doctor` runs on 2 ranks. The first leaves its findings in a file."""

from __future__ import annotations

import json
from pathlib import Path

import mxnet as mx

import kvstore_hvd
from kvstore_hvd import hooks
from kvstore_hvd.frontends.horovod_trainer import replica_of


def run(report: str) -> None:
    kv = mx.kv.create("horovod")
    first, total = mx.nd.zeros(3), mx.nd.zeros(3)
    kv.broadcast("first", mx.nd.ones(3) * (kv.rank + 5), out=first)
    kv.pushpull("total", mx.nd.ones(3) * (kv.rank + 1), out=total)
    found = first.asnumpy().tolist(), total.asnumpy().tolist()
    if found != ([5] * 3, [3] * 3):
        raise SystemExit(f"The broadcast and the sum gave {found}, not 5 and 3")

    weight = mx.gluon.Parameter("weight", shape=(64,), init="ones")
    weight.initialize()
    trainer = mx.gluon.Trainer([weight], "adam", {"learning_rate": 0.25}, kvstore=kv)
    with mx.autograd.record():
        loss = weight.data() * (kv.rank + 1)
    loss.backward()
    trainer.step(1)
    if not abs(weight.data().asnumpy() - 0.75).max() < 1e-4:
        raise SystemExit(f"A step of Adam gave {weight.data()}, not 0.75")

    kvstore_hvd.preempted(kv)  # for its hooks
    hooks.install_all()
    if kv.rank == 0 and (replica := replica_of(trainer)):
        dense = replica.gradients.dense
        shared = dense.shared_memory is not None and not dense.shared_memory.refused
        facts = {"way": dense.way, "shared": shared, "hooks": hooks.listing()}
        Path(report).write_text(json.dumps(facts))
