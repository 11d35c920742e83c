"""What a script sees of its process under --split: no other rank, and one GPU."""

import pytest
from harness.launch import launch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.plans import gpus
from split import runs

STORES = """
import sys
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

X = np.arange(24, dtype="float32").reshape(6, 4) / 24
new = mx.np.array if mx.npx.is_np_array() else mx.nd.array

def train(store):
    net = gluon.nn.Dense(1, in_units=4)
    net.initialize(mx.init.One())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}, kvstore=store())
    for _ in range(3):
        with autograd.record():
            loss = (net(new(X)) - 1) ** 2
        loss.backward()
        trainer.step(6)
    print(net.weight.data().asnumpy().tolist())
    if hasattr(mx, "mod"):
        layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="layer")
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(layer, name="softmax"))
        batches = mx.io.NDArrayIter(X, X[:, 0], 6)
        module.fit(batches, None, "mse", kvstore=store(), num_epoch=3, initializer=mx.init.One())
        print(module.get_params()[0]["layer_weight"].asnumpy().tolist())

for name in sys.argv[1:]:
    kv, total = mx.kv.create(name), new([2.0])
    kv.init("total", total)
    kv.pushpull("total", total)
    print(kv.rank, kv.num_workers, getattr(kv, "local_rank", 0), getattr(kv, "local_size", 1))
    print(total.asnumpy().tolist())
    train(lambda: name)
    train(lambda: mx.kv.create(name))

import horovod.mxnet as hvd
print(hvd.is_initialized())
"""


def test_every_store_is_rank_0_of_1(tmp_path):
    names = "dist_sync", "dist_async", "dist_device_sync", "nccl", "horovod"
    expected = runs.alone(tmp_path, STORES, *["local"] * len(names)).check()
    got = runs.split(tmp_path, STORES, *names, ranks=2).check()
    runs.assert_same_text(got.stdout, expected.stdout)


@pytest.mark.once
def test_a_script_that_distributes_itself_is_refused(tmp_path):
    script = """
    try:
        from mpi4py import MPI
    except ImportError as error:
        print(error, flush=True)
    import horovod.mxnet as hvd
    hvd.init()
    """
    done = runs.split(tmp_path, script, ranks=2)
    assert done.status != 0
    assert "imports mpi4py under --split" in done.stdout
    assert "calls hvd.init() under --split" in done.stderr


@pytest.mark.once
def test_ranks_divide_the_users_gpus_and_a_listing_starts_no_job():
    code = """
import os
import kvstore_hvd
from kvstore_hvd import hooks, job, split
hooks.install_all()
assert not job.running
kv = kvstore_hvd.create()
split.gpus.show_own_gpu(job.current().world)
assert kv.allgather_object(os.environ["CUDA_VISIBLE_DEVICES"]) == ["5", "3"]
"""
    launch(2, "-c", code, env={"CUDA_VISIBLE_DEVICES": "5, 3,7"}).check()


@pytest.mark.parametrize(
    ("values", "is_scheduled", "chosen"),
    [
        ([None] * 3, False, ["0", "1", "2"]),
        (["GPU-a1, MIG-b2 ,"] * 3, False, ["GPU-a1", "MIG-b2", ""]),
        (["2,3", "4,5", "2, 3", "4,5"], False, ["2", "4", "3", "5"]),
        (["1", "0"], False, ["1", "0"]),
        (["0", "0"], False, ["0", ""]),
        (["0", "0"], True, ["0", "0"]),
        (["0,1", "0,1"], True, ["0", "1"]),
        (["", ""], True, ["", ""]),
        (["1,-1,0"] * 2, False, ["1", ""]),
    ],
)
def test_the_choice_of_a_gpu(values, is_scheduled, chosen):
    assert [gpus.choose(values, rank, is_scheduled) for rank in range(len(values))] == chosen


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 15).map(str), unique=True), st.integers(1, 8))
def test_ranks_take_the_users_first_gpus_and_no_others(listed, ranks):
    chosen = [gpus.choose([",".join(listed)] * ranks, rank, False) for rank in range(ranks)]
    assert list(filter(None, chosen)) == listed[:ranks]


def test_all_ranks_have_one_gpu_or_none():
    hosts = "a", "b", "b", "b"
    assert gpus.fault([1] * 4, hosts) is None
    assert gpus.fault([0] * 4, hosts) is None
    assert "the 3 ranks on b have 2" in gpus.fault([1, 1, 1, 0], hosts)
    assert "CUDA had started" in gpus.fault([4] * 4, hosts)
