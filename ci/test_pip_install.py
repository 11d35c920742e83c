"""pip, then `kvstore-hvd install`, then a job, in a new environment outside the checkout.

CI tries the wheel. `pytest ci/test_pip_install.py -m by_hand` tries an sdist and a git URL.
"""

import os
import shutil
import sys
import sysconfig
import venv

import mxnet as mx
import pytest
from harness.launch import ROOT, run

SCRIPT = """
import sys, mxnet as mx
from mxnet import autograd, gluon
array = mx.np.array if mx.util.is_np_array() else mx.nd.array
kv = mx.kv.create("horovod")
net = gluon.nn.Dense(1, use_bias=False, in_units=1)
net.initialize(mx.init.One())
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}, kvstore=kv)
with autograd.record():
    loss = net(array([[kv.rank + 1]]))
loss.backward()
trainer.step(2)
assert net.weight.data().asnumpy().item() == -0.5
import kvstore_hvd
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libmxnet" in line}
assert all(path.startswith(sys.prefix) for path in (kvstore_hvd.__file__, *libraries))
"""


def package(source, folder):
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    copy = folder / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "*.so", "build"))
    run(sys.executable, "-m", "build", f"--{source}", copy, timeout=300).check()
    return next((copy / "dist").iterdir())


@pytest.mark.once
@pytest.mark.parametrize(
    "source", ["wheel", *(pytest.param(one, marks=pytest.mark.by_hand) for one in ("sdist", "git"))]
)
def test_a_new_environment(source, tmp_path):
    programs = tmp_path / "environment" / "bin"
    venv.create(programs.parent, with_pip=True, symlinks=True)
    others = [d for d in os.environ["PATH"].split(os.pathsep) if d != sysconfig.get_path("scripts")]
    (tmp_path / "train.py").write_text(SCRIPT)
    for program, *arguments in [
        ("pip", "install", "--no-compile", package(source, tmp_path)),
        ("kvstore-hvd", "install", "--mxnet", "2.0.0b1" if mx.__version__[0] == "2" else "1.9.1"),
        ("horovodrun", "-np", "2", "python", "train.py"),
    ]:
        env = {"PATH": os.pathsep.join([str(programs), *others]), "PIP_NO_COMPILE": "0"}
        run(str(programs / program), *arguments, env=env, cwd=tmp_path, timeout=900).check()
