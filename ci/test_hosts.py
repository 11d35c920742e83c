"""Two hosts of two ranks, talking TCP."""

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
