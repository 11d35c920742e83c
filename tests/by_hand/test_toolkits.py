"""Unmodified scripts of three toolkits. `make toolkits` installs those, and runs this."""

import json
import os
import random
import re
import sys

import mxnet as mx
import pytest
from harness.launch import ROOT, run
from kit import assert_array_equal
from split import runs

pytestmark = pytest.mark.by_hand
EXAMPLES = ROOT / "examples" / "toolkits"


def python(*arguments, cwd, ranks=0):
    launcher = "horovodrun", "-np", ranks, "kvstore-hvd", "run", "--replace", "device"
    env = {"PYTHONPATH": os.pathsep.join([os.environ["TOOLKITS"], str(EXAMPLES)])}
    command = *(launcher if ranks else [sys.executable]), *arguments
    return run(*command, cwd=cwd, env=env, bare=True).check()


def test_gluonts_stays_in_step_through_all_its_decisions(tmp_path):
    python(ROOT / "tests" / "jobs" / "forecaster.py", tmp_path, cwd=tmp_path, ranks=3)
    for ranks in zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))):
        alike = ranks[0]["alike"]
        assert [one["alike"] for one in ranks] == [alike] * 3
        assert (len(alike["losses"]), alike["steps"]) == (8, 8 * 3 - 1)
        assert alike["rates"][-1] < alike["rates"][0]
        assert len({window for one in ranks for window in one["windows"]}) == 9


def test_gluonts_gives_each_rank_a_gpu_of_its_own(tmp_path):
    """It only names the GPUs, so none is needed."""
    (tmp_path / "choose.py").write_text(
        "import mxnet\n"
        "mxnet.context.num_gpus = lambda: 4\n"
        "from gluonts.mx.trainer import Trainer\n"
        "print(*(Trainer(ctx=given).ctx for given in (None, 'gpu', 'gpu(3)')))\n"
    )
    output = python("choose.py", cwd=tmp_path, ranks=2)
    assert all(f"gpu({rank}) gpu({rank}) gpu(3)" in output for rank in range(2))


def test_gluoncv_is_split(tmp_path):
    output = python(EXAMPLES / "resnet.py", cwd=tmp_path, ranks=2)
    epochs = re.findall(r"Epoch (\d): last loss \S+, accuracy (\S+)", output)
    assert [epoch for epoch, _ in epochs] == list("0123")
    assert float(epochs[-1][1]) > 0.85
    assert "kvstore_hvd: --split" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["resnet.params"]


@pytest.mark.parametrize("prepared", [False, True], ids=["text", "prepared"])
def test_sockeye_learns_to_copy(tmp_path, prepared):
    chance = random.Random(0)
    for name, count in (("train", 2000), ("valid", 50)):
        lines = (" ".join(chance.choices("abcdefgh", k=chance.randint(2, 6))) for _ in range(count))
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    (tmp_path / "train.py").write_text("from sockeye.train import main\nmain()\n")
    data = "--source", "train", "--target", "train", "--max-seq-len", 8
    if prepared:
        python(
            "-m", "sockeye.prepare_data", *data, "--output", "data", "--shared-vocab", cwd=tmp_path
        )
        data = "--prepared-data", "data"
    flags = """--validation-source valid --validation-target valid --output model --use-cpu
        --num-layers 1 --num-embed 32 --transformer-model-size 32 --transformer-attention-heads 2
        --transformer-feed-forward-num-hidden 64 --batch-size 20 --batch-type sentence
        --initial-learning-rate 0.005 --checkpoint-interval 100 --decode-and-evaluate 0"""
    for updates in (200, 400):  # the second run resumes
        output = python(
            "train.py", *data, *flags.split(), "--max-updates", updates, cwd=tmp_path, ranks=2
        )
    assert "Resuming from saved state" in output
    rows = [
        (tmp_path / "model" / folder / "metrics").read_text().splitlines()[-1]
        for folder in (".", "secondary_workers/1")
    ]
    figures = [dict(re.findall(r"(\S+)=(\S+)", row)) for row in rows]
    assert figures[0]["perplexity-train"] != figures[1]["perplexity-train"]
    assert figures[0]["epoch"] in ("7", "8")  # 400 steps of 40, through 2,000 sentences and padding
    assert float(figures[0]["perplexity-val"]) < 2
    first, second = (
        mx.nd.load(str(tmp_path / "model" / folder / "params.00004"))
        for folder in (".", "secondary_workers/1")
    )
    for name in first:
        assert_array_equal(first[name].asnumpy(), second[name].asnumpy())


def test_pandas_and_netcdf_leave_one_processs_files_under_split(tmp_path):
    script = """
        import netCDF4, pandas, pickle, tables
        from kvstore_hvd import job
        rank = job.running.world.rank if job.running else 0

        for step in range(3):
            row = pandas.DataFrame({"step": [step], "rank": [rank]})
            row.to_hdf("log.h5", "log", append=True)
            seen = pandas.read_hdf("log.h5", "log").values.tolist()
            with netCDF4.Dataset("log.nc", mode="a" if step else "w") as file:
                if not step:
                    file.createVariable("rank", "i4", file.createDimension("step"))
                file["rank"][len(file["rank"])] = rank
                assert isinstance(file.createGroup(f"group {step}"), netCDF4.Dataset)
            with netCDF4.Dataset(filename="log.nc") as file:
                seen += file["rank"][:].tolist()
                assert type(file) is pickle.loads(pickle.dumps(netCDF4.Dataset))
            assert not job.running or job.running.world.gather_objects(seen) == [seen] * 3
            print(seen)
        with tables.open_file("new.h5", "w") as file:
            print(file.filename, file.create_array("/", "rank", [rank]).read())
            try:
                tables.open_file("new.h5")
            except ValueError as error:
                print(error)
        print(tables.is_hdf5_file("new.h5"))
    """
    env = {"PYTHONPATH": os.environ["TOOLKITS"]}
    alone, split = (way(tmp_path, script, env=env).check() for way in (runs.alone, runs.split))
    assert (split.stdout, split.files()) == (alone.stdout, alone.files())
    assert "[[0, 0], [1, 0], [2, 0], 0, 0, 0]" in alone.stdout
