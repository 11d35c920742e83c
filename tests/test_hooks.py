"""The import changes little, and hooks that come late reach what is older than they are.

Each case has a fresh process, since a long-lived job has installed them all.
"""

import pytest
from harness.launch import launch


@pytest.mark.parametrize("env", [{}, {"HOROVOD_SIZE": "2"}], ids=["alone", "as a rank"])
def test_the_import_changes_at_most_15_attributes_and_the_register_has_them_all(env):
    env = {**env, "KVSTORE_HVD_AUTOLOAD": "0"}
    launch(1, "tests/jobs/changes.py", controller=None, env=env).check()


def test_what_a_script_has_imported_defined_or_made_before_its_store():
    launch(2, "tests/jobs/before_the_store.py").check()


def test_a_module_that_is_older_than_its_store_and_a_pickled_trainer(tmp_path):
    saves = """
import pickle, sys, mxnet as mx, numpy as np
if mx.__version__ >= "2":  # it has no Module, and cannot pickle a Trainer
    sys.exit()
out = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1))
module = mx.mod.Module(out, label_names=[out.list_arguments()[-1]])
x = np.random.rand(8, 3)
data = mx.io.NDArrayIter(x, x[:, 0], 4, label_name=module.label_names[0])
module.fit(data, eval_metric="mse", kvstore="horovod", num_epoch=1)
kv = mx.kv.create("horovod")
first, second = kv.allgather_object([w.asnumpy().tolist() for w in module.get_params()[0].values()])
assert first == second
weight = mx.gluon.Parameter("weight", shape=(1,), init="zeros")
weight.initialize()
trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 1}, kv)
if kv.rank == 0:
    with open(sys.argv[1], "wb") as file:
        pickle.dump((weight, trainer), file)
"""
    loads = """
import pickle, sys, mxnet as mx
with open(sys.argv[1], "rb") as file:
    weight, trainer = pickle.load(file)
assert type(trainer) is mx.gluon.Trainer
weight.reset_ctx(mx.cpu())  # a copy is not marked for autograd
with mx.autograd.record():
    loss = weight.data() * 1
loss.backward()
trainer.step(1)
assert weight.data().asscalar() == -int(sys.argv[2])
"""
    file = tmp_path / "trainer"
    launch(2, "-c", saves, file).check()
    if not file.exists():
        pytest.skip("MXNet 2 has no Module, and cannot pickle a Trainer")
    launch(2, "-c", loads, file, "2").check()
    launch(1, "-c", loads, file, "1", controller=None, env={"KVSTORE_HVD_AUTOLOAD": "0"}).check()
