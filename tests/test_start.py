"""The ways in which a script comes by the store."""

import json
import os
import re

import psutil
import pytest
from harness.launch import JOB_PATH, launch, launcher, run

TRAINS = """
from kit import Side, compare, mlp
def scenario(side):
    net = side.start(mlp(deferred=True))
    return side.train(net, side.trainer(net), 3)
"""


def test_mxnet_loads_the_plugin_which_starts_nothing_and_warns_of_nothing(tmp_path):
    code = """
import importlib.util, sys, warnings
assert importlib.util.find_spec("mxnet") and not {"mxnet", "kvstore_hvd"} & set(sys.modules)
with warnings.catch_warnings(record=True) as given:
    import mxnet
assert not [one for one in given if "kvstore_hvd" in one.filename]
assert "kvstore_hvd" in sys.modules and not {"horovod", "mpi4py"} & set(sys.modules)
kv = mxnet.kv.create("horovod")
assert (type(kv), kv.rank, kv.num_workers) == (sys.modules["kvstore_hvd"].Horovod, 0, 1)
"""
    program = f"{code}{TRAINS}compare(kv, scenario)"
    launch(1, "-c", program, controller=None, cwd=tmp_path).check()


def test_the_name_alone_trains_in_shared_memory(tmp_path):
    code = """
import mxnet as mx
from kit import Side, assert_close, mlp
net = mlp()
net.initialize(mx.init.One())
trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05}, "horovod")
kv, plain = mx.kv.create("horovod"), mlp()
plain.initialize(mx.init.One())
alone = Side(kv, alone=True)
assert_close(Side(kv).train(net, trainer, 2), alone.train(plain, alone.trainer(plain), 2))
"""
    output = launch(2, "-c", code, env={"KVSTORE_HVD_LOG": "1"}, cwd=tmp_path).check()
    assert output.count("1 of 1 buckets in shared memory") == 2


@pytest.mark.once
def test_the_switch_keeps_the_plugin_out():
    code = """
import os, sys, pytest, mxnet
from _kvstore_hvd_autoload import load_plugin
assert "kvstore_hvd" not in sys.modules
os.environ["KVSTORE_HVD_AUTOLOAD"] = "never"
with pytest.raises(ImportError, match="must be true or false, not 'never'"):
    load_plugin()
"""
    launch(1, "-c", code, controller=None, env={"KVSTORE_HVD_AUTOLOAD": " Off"}).check()


def test_after_the_users_own_init():
    code = "import horovod.mxnet as hvd, kvstore_hvd; hvd.init(); kv = kvstore_hvd.create()"
    launch(2, "-c", f"{code}{TRAINS}compare(kv, scenario)").check()


@pytest.mark.once
def test_a_communicator_as_the_whole_job():
    code = """
from mpi4py import MPI
import kvstore_hvd
kv = kvstore_hvd.create(comm=MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 0))
assert kv.allgather_object(MPI.COMM_WORLD.rank) in ([0], [1, 2])
"""
    launch(3, "-c", f"{code}{TRAINS}compare(kv, scenario)").check()


def test_an_unmodified_script_runs_under_a_replaced_name(tmp_path):
    (tmp_path / "neighbour.py").write_text(TRAINS)
    script = tmp_path / "old script.py"
    script.write_text("""
import sys, mxnet as mx
from neighbour import compare, mlp, scenario, Side
assert __name__ == "__main__" and sys.argv[1:] == ["--replace", "$HOME; x"]
kv = mx.kv.create("dist_sync")
assert (kv.type, kv.num_workers, mx.kv.create("local").num_workers) == ("dist_sync", 2, 1)
compare(kv, scenario)
assert Side(kv).trainer(Side(kv).start(mlp()), kvstore="dist_sync")._update_on_kvstore
""")
    command = ["kvstore-hvd", "run", "--replace", "dist_sync", script, "--replace", "$HOME; x"]
    run(*launcher(2, "mpirun"), *command, env={"PYTHONPATH": JOB_PATH}).check()


def test_an_asynchronous_store_cannot_be_replaced():
    job = run("kvstore-hvd", "run", "--replace", "dist_async", "setup.py")
    assert job.status == 1
    assert "synchronous" in job.output


@pytest.mark.parametrize("chosen", [None, 1, 3])
def test_ranks_share_the_cores_unless_the_user_chose(chosen):
    code = """
import json, os, mxnet as mx, threadpoolctl, kvstore_hvd
from kvstore_hvd.process import tuning
kv = kvstore_hvd.create()
found = []
pools = threadpoolctl.ThreadpoolController().lib_controllers
task = tuning.Task(lambda *_: found.extend(pool.num_threads for pool in pools))
tuning.run_on_worker(task, mx.cpu())
mx.nd.waitall()
print("FOUND", json.dumps([max(found), os.environ["HOROVOD_FUSION_THRESHOLD"]]), flush=True)
"""
    env = {"OMP_NUM_THREADS": str(chosen), "HOROVOD_FUSION_THRESHOLD": "99"} if chosen else {}
    output = launch(2, "-c", code, env=env).check()
    cores = len(os.sched_getaffinity(0)) * psutil.cpu_count(logical=False) // psutil.cpu_count()
    expected = [chosen, "99"] if chosen else [max(cores // 2, 1), "0"]
    assert list(map(json.loads, re.findall(r"FOUND (\[.*?\])", output))) == [expected] * 2


@pytest.mark.once
def test_a_restart_on_another_number_of_ranks(tmp_path):
    code = """
import sys, kvstore_hvd
from kit import Side, assert_close, mlp
kv, folder = kvstore_hvd.create(bucket_bytes=256), sys.argv[1]
def start(side, seed=0):
    net = side.start(mlp(deferred=True), seed)
    return net, side.trainer(net)
alone, side = Side(kv, alone=True), Side(kv, sharded=True)
net, trainer = start(side, 3 - kv.num_workers)
if kv.num_workers == 3:
    side.train(net, trainer, 3)
    kvstore_hvd.checkpoint.save(folder, net, trainer)
else:
    kvstore_hvd.checkpoint.load(folder, net, trainer)
    reference = start(alone)
    alone.ranks, alone.sizes = [0, 1, 2], [4] * 3
    alone.train(*reference, 3)
    expected = Side(kv, alone=True).train(*reference, [3, 4, 5])
    assert_close(side.train(net, trainer, [3, 4, 5]), expected)
"""
    for ranks in (3, 2):
        launch(ranks, "-c", code, tmp_path).check()


@pytest.mark.once
def test_a_launcher_whose_ranks_horovod_does_not_see():
    code = """
import os, pytest, kvstore_hvd
for variable in ("PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"):
    os.environ[variable] = "4"
    with pytest.raises(RuntimeError, match=f"{variable}=4 .* would train alone"):
        kvstore_hvd.create()
    del os.environ[variable]
os.environ.update(PMI_SIZE="4", HOROVOD_SIZE="1")
assert kvstore_hvd.create().num_workers == 1
"""
    launch(1, "-c", code, controller=None).check()


@pytest.mark.once
def test_gloo_under_mpirun_is_refused():
    env = {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    job = launch(2, "-c", "import kvstore_hvd; kvstore_hvd.create()", env=env)
    assert job.status != 0
    assert "OMPI_COMM_WORLD_SIZE=2 says" in job.output, job.output


DRAWS = """
import mxnet as mx, numpy as np
from kit import array, assert_close, assert_identical, weights
from mxnet import autograd, gluon
def draw():
    return tuple(mx.nd.random.uniform(shape=4).asnumpy())
class FromNumPy(mx.init.Initializer):
    def _init_weight(self, _, array):
        array[:] = np.random.normal(size=array.shape)
def model(init=None):
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(4, in_units=3, weight_initializer=init), gluon.nn.Dropout(0.5))
    net.add(gluon.nn.Dense(4, weight_initializer=init), gluon.nn.Dense(1))
    net.initialize()
    return net
def started(net, rows=1):
    with autograd.record() if rows > 1 else autograd.pause():
        net(array(np.ones((rows, 3))))
    return weights(net)
"""
SEEDING = {
    "never": """
import kvstore_hvd
early = gluon.nn.Dense(2, in_units=2, weight_initializer=FromNumPy())
early.initialize()
kv = kvstore_hvd.create()
first = kv.allgather_object(draw())
assert first[0] != first[1]
plain, from_numpy = model(), model(FromNumPy())
found = started(plain, 2 + kv.rank)
assert_identical(kv, found)
assert_identical(kv, started(from_numpy, 2 + kv.rank))
assert len(set(kv.allgather_object(np.random.rand()))) == 2
gluon.Trainer(plain[3].collect_params(), "sgd", kvstore=kv)
assert_identical(kv, weights(early))

kvstore_hvd.nn.ColumnDense(4, kvstore=kv)
second = kv.allgather_object(draw())
assert second[0] == second[1] not in first

mx.random.seed(0)  # as every process starts
assert_close(started(model()), found, 0)
np.random.seed(kv.rank)
seeded = weights(model(FromNumPy()))["0.weight"]
assert np.allclose(seeded, np.random.RandomState(kv.rank).normal(size=(4, 3)))
""",
    "never, with a mesh": """
import kvstore_hvd
mesh = kvstore_hvd.Mesh(tensor=2)
found = mesh.world.allgather_object(draw())
assert found[0] == found[1] != found[2] == found[3]
assert_identical(mesh.world, started(model(), 2 + mesh.data.rank))
""",
    "before the store": """
from mxnet.random import seed
seed(0)
found = mx.kv.create("horovod").allgather_object(draw())
seed(0)
assert found == [draw()] * 2
""",
    "before the plugin, with the switch": """
mx.random.seed(7)
import kvstore_hvd
kv = kvstore_hvd.create()
assert len(set(kv.allgather_object(draw()))) == 2
found = started(model())
mx.random.seed(7)
assert_close(started(model()), found, 0)
""",
}


@pytest.mark.parametrize(
    "seeding", [pytest.param(s, marks=[pytest.mark.once] * ("with" in s)) for s in SEEDING]
)
def test_ranks_draw_the_same_weights_and_their_own_noise(seeding):
    env = {"KVSTORE_HVD_AUTOLOAD": "0"} if "switch" in seeding else {}
    launch(4 if "mesh" in seeding else 2, "-c", DRAWS + SEEDING[seeding], env=env).check()


def test_under_the_naive_engine_collectives_work_and_a_pipeline_is_refused():
    code = """
import mxnet as mx, pytest, kvstore_hvd
kv = kvstore_hvd.create()
own = mx.nd.array([1, 2]) * (kv.rank + 1)
for _ in range(2):  # before and after Horovod's restart
    assert kv.allreduce(own).asnumpy().tolist() == [3, 6]
    assert kv.allgather(own).asnumpy().tolist() == [1, 2, 2, 4]
    assert kv.reducescatter(own).asnumpy().tolist() == [[3], [6]][kv.rank]
    assert kv.alltoall(own).asnumpy().tolist() == [[1, 2], [2, 4]][kv.rank]
    assert kv.broadcast_object(kv.rank, 1) == 1
    running = kvstore_hvd.job.current()
    running.runtime.allow_process_sets(running.world)
with pytest.raises(RuntimeError, match="NaiveEngine"):
    kvstore_hvd.Pipeline([mx.gluon.nn.Dense(2), mx.gluon.nn.Dense(2)], kvstore=kv)
"""
    launch(2, "-c", code, env={"MXNET_ENGINE_TYPE": "NaiveEngine"}, timeout=60).check()


def test_the_naive_engine_and_weights_that_differ_at_the_end():
    code = """
import kvstore_hvd
from kit import Side, array, assert_identical, mlp, weights
def main(side):
    net = side.start(mlp())
    trainer = side.trainer(net._collect_params_with_prefix())
    with kvstore_hvd.join(trainer):
        side.train(net, trainer, 2 + side.kv.rank)
    assert_identical(side.kv, side.train(net, trainer, 1))
    net[2].bias.set_data(array([side.kv.rank]))
main(Side(kvstore_hvd.create(bucket_bytes=256), sharded=True))
import gc; gc.collect()
"""
    output = launch(2, "-c", code, env={"MXNET_ENGINE_TYPE": "NaiveEngine"}).check()
    assert output.count("ends with replicas that differ: '2.bias' on rank 1 differs") == 1


@pytest.mark.once
def test_drift_fails_the_job_even_if_its_model_is_gone_or_has_been_loaded_since():
    code = """
import gc, mxnet as mx
from kit import Side, array, mlp
def main(side):
    net = side.start(mlp())
    trainer, bias = side.trainer(net._collect_params_with_prefix()), net[2].bias.data()
    for step in range(4):
        side.backward(net, step)
        bias += side.kv.rank * (step == 3)
        trainer.step(1)
    net[2].bias.set_data(array([0]))
main(Side(mx.kv.create("horovod")))
gc.collect()
print("trained")
"""
    job = launch(2, "-c", code)
    assert job.status
    assert "trained" in job.output
    assert "drifted apart: '2.bias' on rank 1 differs" in job.output


@pytest.mark.once
def test_a_write_to_a_sharded_model_is_no_drift_whenever_each_rank_drops_it():
    code = """
import gc, kvstore_hvd
from kit import Side, mlp
side = Side(kvstore_hvd.create())
kept, written = (side.start(mlp()) for _ in range(2))
kvstore_hvd.shard_parameters(kept, side.kv)
kvstore_hvd.shard_parameters(written, side.kv)
written[2].bias.data()[:] += 1
if side.kv.rank == 0:
    del written
    gc.collect()
    mlp().initialize()
side.backward(kept, 0)
print("ended")
"""
    assert "ended" in launch(2, "-c", code).check()


@pytest.mark.once
@pytest.mark.parametrize(("given", "used"), [("^openib", "^openib,ofi"), ("^tcp", "^tcp")])
def test_one_host_does_without_libfabric_unless_the_user_chose(given, used):
    code = "import os, kvstore_hvd; kvstore_hvd.create(); print('btl', os.environ['OMPI_MCA_btl'])"
    assert f"btl {used}\n" in launch(1, "-c", code, env={"OMPI_MCA_btl": given}).check()
