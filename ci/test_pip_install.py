"""pip, then `kvstore-hvd install`, then a job, in a new environment outside the checkout.

CI tries a wheel on the newest Python and NumPy, and runs some tests there.
`pytest ci/test_pip_install.py -m by_hand` tries an sdist and a git URL, on older Pythons too.
"""

import os
import shutil
import sys
import sysconfig

import pytest
from harness.launch import JOB_PATH, ROOT, launch, run
from kit import MXNET_2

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
NEWEST = "3.13"
# What reads Python's bytecode, or leans most on NumPy's rules and private names.
RANK_TESTS = "collectives", "released_checkpoint", "sampler_resume"


class Environment:
    """A new virtual environment with the plugin, MXNet and Horovod."""

    def __init__(self, folder, python, source, has_foreign_mpi=False):
        self.folder, self.programs = folder, folder / "environment" / "bin"
        self.hidden = None if has_foreign_mpi else sysconfig.get_path("scripts")
        found = run("sh", "scripts/find_python.sh", python, timeout=900).check().splitlines()[-1]
        run(found, "-m", "venv", self.programs.parent).check()
        self.run("pip", "install", self.package(source))
        self.run("kvstore-hvd", "install", "--mxnet", "2.0.0b1" if MXNET_2 else "1.9.1")

    def package(self, source):
        if source == "git":
            return f"git+{ROOT.as_uri()}"
        copy = self.folder / "source"
        leave_out = shutil.ignore_patterns(".*", "*.egg-info", "*.so", "build")
        shutil.copytree(ROOT, copy, ignore=leave_out)
        if source == "wheel":
            self.run("pip", "wheel", "--no-deps", "--wheel-dir", copy / "dist", copy)
        else:
            run(sys.executable, "-m", "build", "--sdist", copy, timeout=300).check()
        return next((copy / "dist").iterdir())

    def run(self, program, *arguments, **env):
        others = [one for one in os.environ["PATH"].split(os.pathsep) if one != self.hidden]
        env |= {"PATH": os.pathsep.join([str(self.programs), *others]), "PIP_NO_COMPILE": "0"}
        command = str(self.programs / program), *arguments
        return run(*command, env=env, cwd=self.folder, timeout=900).check()

    def train(self):
        """Returns the version of its NumPy."""
        (self.folder / "train.py").write_text(SCRIPT)
        self.run("horovodrun", "-np", "2", "python", "train.py")
        return self.run("python", "-c", "import numpy; print(numpy.__version__)")


@pytest.mark.once
def test_the_newest_python(tmp_path):
    new = Environment(tmp_path, NEWEST, "wheel")
    assert new.train().startswith("2.")

    # In a copy, the tests see the installed package and not the source beside them.
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    new.run("pip", "install", "pytest", "hypothesis")
    files = [f"tests/ranks/test_{name}.py" for name in RANK_TESTS]
    new.run("pytest", "tests/test_numpy_versions.py", *files, "-k", "[3 or numpy_versions")

    (tmp_path / "runs").mkdir()
    job = ROOT / "tests/jobs/across_versions.py", tmp_path / "runs"
    launch(1, *job, "old", controller=None).check()
    assert "Resumed 1 " in new.run("python", *job, "new", PYTHONPATH=JOB_PATH)
    assert "Resumed 2 " in launch(1, *job, "old again", controller=None).check()


@pytest.mark.by_hand
@pytest.mark.parametrize(
    ("source", "python", "numpy"),
    [("git", NEWEST, "2."), ("sdist", "3.12", "1.26"), ("wheel", "3.9", "1.23")],
)
def test_other_sources_and_pythons(source, python, numpy, tmp_path):
    assert Environment(tmp_path, python, source).train().startswith(numpy)


@pytest.mark.by_hand
def test_an_mpi_of_another_environment_on_the_path(tmp_path):
    new = Environment(tmp_path, "3.11", "wheel", has_foreign_mpi=True)
    assert not (new.programs / "mpirun").exists()
    new.run("horovodrun", "-np", "2", "python", "-c", "from mpi4py import MPI")
    new.train()
