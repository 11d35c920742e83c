"""Broken installations, made by leaving files out of a linked copy of this environment."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness.launch import JOB_PATH, run

from kvstore_hvd.cli import build, probe

pytestmark = pytest.mark.once
SITE = Path(sysconfig.get_path("purelib"))


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.site = folder, folder / SITE.relative_to(sys.prefix)
        for entry in SITE.iterdir():
            (self.site / entry.name).symlink_to(entry)
        for library in Path(sys.prefix, "lib").iterdir():  # Open MPI's
            if not (folder / "lib" / library.name).exists():
                (folder / "lib" / library.name).symlink_to(library)

    def remove(self, pattern):
        for path in list(self.site.glob(pattern)):
            # Turns each linked folder on the way into a folder of links, to spare the real one.
            for parent in reversed(path.parents):
                if parent.is_symlink() and self.site in parent.parents:
                    real = parent.resolve()
                    parent.unlink()
                    parent.mkdir()
                    for entry in real.iterdir():
                        (parent / entry.name).symlink_to(entry)
            path.unlink()

    def write(self, name, text):
        self.remove(name)
        (self.site / name).parent.mkdir(exist_ok=True)
        (self.site / name).write_text(text)

    def python(self, *arguments, **env):
        env = {"PYTHONPATH": JOB_PATH, **env}
        return run(str(self.folder / "bin" / "python"), *arguments, env=env, cwd=self.folder)

    def doctor_finds(self, *phrases, **env):
        job = self.python("-m", "kvstore_hvd", "doctor", **env)
        assert job.status == 1, job.output
        for phrase in phrases:
            assert phrase in job.output


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_doctor_passes_a_good_installation():
    output = run("kvstore-hvd", "doctor", env={"PYTHONPATH": JOB_PATH}).check()
    assert "with MPI, Gloo" in output
    assert output.count("a broadcast and a sum are right") == 2
    assert output.count("and so is a step of Adam") == 2
    assert "ok      Update kernels" in output
    assert "backward pass: replaced" in output
    assert output.count("1 of 1 buckets in shared memory") == 2
    at_import, _, later = output.partition("Changed at import:")[2].partition("\n\n")
    assert "Trainer.__init__\n      Makes a Trainer" in at_import
    assert all(name in later for name in ("horovod_shutdown", "Block.save_parameters", "os.fork"))


def test_missing_native_code_a_numpy_that_is_too_old_and_no_mpi_are_all_reported(environment):
    environment.write("hide.pth", "import sys; sys.modules['kvstore_hvd.native._native'] = None")
    environment.remove("numpy-*.dist-info")
    environment.write("numpy-1.19.5.dist-info/METADATA", "Name: numpy\nVersion: 1.19.5\n")
    environment.doctor_finds(
        *("PROBLEM Update kernels", "MXNet's own, which is slower"),
        "A sparse Embedding keeps MXNet's slower backward pass",
        "PROBLEM NumPy: 1.19.5 is older than 1.20",
        "PROBLEM MPI: there is no mpirun",
        PATH=os.fspath(environment.folder / "bin"),
    )


def test_no_mxnet(environment):
    environment.remove("mxnet*")
    environment.doctor_finds("PROBLEM MXNet", "kvstore-hvd install")


@pytest.mark.parametrize(
    ("missing", "cause"),
    [("horovod/mxnet/mpi_lib*.so", "extension does not load"), ("horovod*", "is not installed")],
)
def test_without_horovod_mxnet_works_and_the_store_says_what_to_do(environment, missing, cause):
    environment.remove(missing)
    code = """
import kvstore_hvd, mxnet as mx
print("local store of", mx.kv.create("local").num_workers, flush=True)
mx.kv.create("horovod")
"""
    output = environment.python("-c", code).output
    assert "local store of 1" in output
    assert "Run `kvstore-hvd install`" in output
    environment.doctor_finds(cause, "kvstore-hvd install")


@pytest.mark.parametrize(
    ("frameworks", "cause"),
    [({}, "without its MXNet extension"), ({"mxnet": "1.8.0"}, "MXNet 1.8.0")],
)
def test_a_horovod_built_for_something_else(environment, frameworks, cause):
    environment.write("horovod/metadata.json", json.dumps(frameworks))
    environment.doctor_finds(cause, "kvstore-hvd install")


def test_a_rank_that_crashes(environment):
    in_a_rank = "os.environ.keys() & {'OMPI_COMM_WORLD_RANK', 'HOROVOD_RANK'}"
    environment.write("crash.pth", f"import os; {in_a_rank} and os.kill(os.getpid(), 11)")
    environment.doctor_finds("a rank crashed", "install --rebuild")


def test_install_never_overwrites_a_cuda_build(environment):
    environment.remove("mxnet-*.dist-info")
    environment.write("mxnet_cu112-1.9.1.dist-info/METADATA", "Name: mxnet-cu112\nVersion: 1.9.1\n")
    arguments = ["-m", "kvstore_hvd", "install", "--mxnet", "2.0.0b1"]
    job = environment.python(*arguments, XDG_CACHE_HOME=str(environment.folder))
    assert job.status == 1
    assert "would overwrite your own build (mxnet-cu112 1.9.1)" in job.output


def test_build_settings_ask_for_nccl_with_cuda_and_yield_to_the_user():
    assert build.settings(True, {}, {})["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert "HOROVOD_GPU_OPERATIONS" not in build.settings(False, {}, {})
    user = {"HOROVOD_GPU_ALLREDUCE": "MPI", "HOROVOD_WITHOUT_GLOO": "1", "CXXFLAGS": "-O1"}
    chosen = build.settings(True, user, {"pytorch": "2.0"})
    assert not {"HOROVOD_GPU_OPERATIONS", "HOROVOD_WITH_GLOO"} & chosen.keys()
    assert chosen["CXXFLAGS"].endswith("-O1")
    assert chosen["HOROVOD_WITH_PYTORCH"] == "1"


@pytest.mark.parametrize(
    ("cuda", "user", "built_before", "hidden"),
    [
        (False, {}, {}, True),
        (True, {}, {}, False),
        (False, {"HOROVOD_GPU": "CUDA"}, {}, False),
        (False, {}, {"pytorch": "2.0"}, False),
    ],
)
def test_cuda_is_hidden_from_a_build_that_cannot_need_it(cuda, user, built_before, hidden):
    text = build.toolchain(build.settings(cuda, user, built_before))
    assert ("DISABLE_FIND_PACKAGE_CUDAToolkit" in text) == hidden


def test_a_horovod_that_uses_a_freed_name_is_told_from_ours(environment):
    """The crash itself needs a thread to stall at one instruction, so it cannot be staged."""
    assert not build.lacks_mend(), "Run `kvstore-hvd install`."
    (library,) = probe.package_folder("horovod").glob("mxnet/mpi_lib*.so")
    environment.write(library.relative_to(SITE).as_posix(), "Enqueued ")
    code = "from kvstore_hvd.cli import build; print(build.lacks_mend())"
    assert environment.python("-c", code).check().strip() == "True"
    assert environment.python("-c", code, CMAKE_TOOLCHAIN_FILE="own").check().strip() == "False"
