"""A job that trains, and goes wrong in the way that its first argument names."""

import ctypes
import os
import signal
import sys
import time

import horovod.mxnet as hvd
import mxnet as mx
from kit import Side, mlp

import kvstore_hvd

fault, *arguments = sys.argv[1:]
kv = mx.kv.create("horovod")
side = Side(kv, sharded="sharded" in fault)
net = side.start(mlp())
trainer = side.trainer(net)
if "LATER_TIMEOUT" in os.environ:  # a short one would not cover the start on a busy machine
    os.environ["KVSTORE_HVD_TIMEOUT"] = os.environ["LATER_TIMEOUT"]
    mx.kv.create("horovod")


def train(steps):
    for step in range(steps):
        side.backward(net, step)
        trainer.step(1)


def go_wrong():
    print(f"going wrong at {time.time()}", flush=True)
    if fault == "exception":
        raise ZeroDivisionError("a bad sample")
    if fault == "engine error":
        with mx.autograd.record():
            noise = mx.nd.random.normal(0, -1, (4, 5))  # fails later, in MXNet's engine
            net(noise.as_np_ndarray() if mx.util.is_np_array() else noise).backward()
        trainer.step(1)
    if fault in ("SIGKILL", "SIGINT", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "SIGSEGV":
        queued = mx.nd.ones((300, 300))
        for _ in range(40):
            queued = mx.nd.dot(queued, queued) / 300
        ctypes.string_at(0)
    if fault == "early exit":
        sys.exit(0)
    if fault == "stall":
        time.sleep(1000)


if fault == "queued work":
    train(3)
    kv.pushpull("last", mx.nd.ones(1_000_000))
elif fault == "uneven batches":
    train([4, 4, 5][kv.rank])
elif fault.startswith("rank 0 alone"):
    train(3)
    if kv.rank == 0:
        if "validates" in fault:
            time.sleep(3)
            trainer.save_states(os.path.join(arguments[0], "states"))
            print(f"saved by rank {kv.rank} of {kv.num_workers}, local rank {kv.local_rank}")
        elif "sharded" in fault:
            trainer.save_states(os.path.join(arguments[0], "states"))
        elif "hvd" in fault:
            hvd.allreduce(mx.nd.ones(1)).wait_to_read()
        else:
            kv.allreduce(mx.nd.ones(1))
else:
    train(117 if fault == "stall" else 2)
    if arguments:
        kvstore_hvd.checkpoint.save(arguments[0], net, trainer, extra="after step 2")
    if kv.rank == 1:
        go_wrong()
    train(1_000_000)
