"""Two hosts of two ranks, talking TCP."""

import re
import sys
import threading
import time

import pytest
from harness.launch import JOB_PATH, run

pytestmark = pytest.mark.once
TRAINS = """
import pathlib, sys, kvstore_hvd
from kit import Side, compare, mlp
kv = kvstore_hvd.create(bucket_bytes=256)
def scenario(side, steps=3):
    net = side.start(mlp(deferred=True))
    return side.train(net, side.trainer(net), steps)
"""


def train(hosts, code, *arguments, ranks=(2, 2), **variables):
    env = {"PYTHONPATH": JOB_PATH, "OMPI_MCA_btl_tcp_if_include": "eth0", **variables}
    return run(*hosts.mpirun(*ranks), sys.executable, "-c", TRAINS + code, *arguments, env=env)


def test_training_across_hosts(hosts):
    code = """
assert kv.allgather_object((kv.local_rank, kv.local_size)) == [(0, 2), (1, 2)] * 2
for sharded in (False, True):
    compare(kv, scenario, sharded=sharded)
from kvstore_hvd.reduce.reducers import messages
messages._MOST_BYTES = 0  # so that the tiny model goes the way of a large one
compare(kv, scenario)
"""
    assert "(reducescatter, " in train(hosts, code, KVSTORE_HVD_LOG="1").check()


@pytest.mark.parametrize("ranks", [(2, 2), (1, 2)], ids=["equal", "unequal"])
def test_a_host_sends_one_models_worth(hosts, ranks):
    code = """
import mxnet as mx, psutil
from fuzz import campaign
from kit import sequence
def sent():
    mx.nd.waitall()
    kv.barrier()
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
side = Side(kv, shape=(1000,))
net = side.start(sequence(mx.gluon.nn.Dense(1000), mx.gluon.nn.Dense(1)))
trainer = side.trainer(net)
side.train(net, trainer, 1)
before = sent()
side.train(net, trainer, 4)
assert 0.9 < (sent() - before) / (4 * 4e6) < 1.1, sent() - before
if kv.num_workers == 4:  # the tester's tiny models then go the way of large ones
    from kvstore_hvd.reduce.reducers import messages
    messages._MOST_BYTES = 0
outcomes = campaign.run(kv, range(kv.num_workers, kv.num_workers + 6), 1, print)
assert not any(outcome.failed for outcome in outcomes.values())
"""
    train(hosts, code, ranks=ranks).check()


def test_a_cut_link_ends_the_job(hosts, tmp_path):
    def cut_once_training():
        while not (tmp_path / "training").exists():
            time.sleep(0.1)
        cut_at.append(time.time())
        hosts.cut(1)

    cut_at = []
    threading.Thread(target=cut_once_training, daemon=True).start()
    code = """
scenario(Side(kv))
kvstore_hvd.create(timeout=6)
pathlib.Path(sys.argv[1]).touch()
scenario(Side(kv), 10**6)
"""
    job = train(hosts, code, tmp_path / "training")
    assert job.status != 0
    assert not job.survivors
    assert "heard nothing from ranks 2 and 3" in job.output
    assert "its link is down" in job.output
    assert job.ended - cut_at[0] < 6 + 10


GATED = """
import mxnet as mx
from kit import sequence
def wide(side):
    net = side.start(sequence(*(mx.gluon.nn.Dense(n, "tanh") for n in (*[600] * 5, 1))))
    net.hybridize(static_alloc=True)
    return side.train(net, side.trainer(net, "sgd", {"momentum": 0.9}), 4)
"""


@pytest.mark.parametrize("hosts", [{"rate": "200mbit"}], indirect=True, ids=["slow"])
@pytest.mark.parametrize("ranks", [(1, 1), (2, 1)], ids=["alone", "leaders"])
def test_a_slow_link_keeps_the_result_and_a_tiny_model_goes_by_messages(hosts, ranks):
    code = """
compare(kvstore_hvd.create(bucket_bytes=1 << 20), wide)
compare(kv, scenario)
weight = mx.gluon.Parameter("weight", shape=(1,), dtype="float16", init="ones")
weight.initialize()
trainer = mx.gluon.Trainer([weight], "sgd", kvstore=kv)
terms = [40000, 40000, -40000][-kv.num_workers :]
with mx.autograd.record():
    loss = weight.data() * terms[kv.rank]
loss.backward()
trainer.allreduce_grads()
assert weight.grad().asnumpy() == sum(terms)
mx.nd.CachedOp(sym=-mx.sym.var("data"))
"""
    job = train(hosts, GATED + code, ranks=ranks, KVSTORE_HVD_LOG="1")
    assert re.search(r"trainer 0.bucket\S* \(allreduce, ", job.check())
    assert re.search(r"trainer 1.bucket\S* \(message, ", job.check())


@pytest.mark.parametrize("hosts", [{"round_trip_ms": 10}], indirect=True, ids=["far"])
def test_distant_hosts_get_few_buckets_and_a_resumed_run_keeps_them(hosts, tmp_path):
    code = """
from kvstore_hvd import checkpoint, job
from kvstore_hvd.frontends.horovod_trainer import replica_of
def sums_in_a_step(side, net, trainer):
    side.train(net, trainer, 1)
    return len(replica_of(trainer).gradients.buckets.all)
def start():
    side = Side(kvstore_hvd.create(), shape=(600,))
    net = side.start(sequence(*(mx.gluon.nn.Dense(n, "tanh") for n in (*[600] * 4, 1))))
    return side, net, side.trainer(net)
far = start()
assert sums_in_a_step(*far) == 2
checkpoint.save(sys.argv[1], *far[1:])
job.current().round_trip = 3e-3
near = start()
assert sums_in_a_step(*near) == 5
checkpoint.load(sys.argv[1], *near[1:])
assert sums_in_a_step(*near) == 2
sums_in_a_step(*far)
assert all(map(np.array_equal, weights(far[1]).values(), weights(near[1]).values()))
"""
    imports = "import numpy as np\nfrom kit import weights\n"
    train(hosts, GATED + imports + code, tmp_path / "run", ranks=(1, 1)).check()
