"""The README's and the tutorial's scripts, put together and launched as those pages say."""

import re

import mxnet as mx
import pytest
from harness.launch import LOCAL_MPIRUN, ROOT, run
from ranks.test_docs import SAMPLE
from split.runs import NUMBER


def samples(page):
    return SAMPLE.findall((ROOT / page).read_text())


def on_two_ranks(script, folder):
    (folder / "train.py").write_text(script)
    output = run("horovodrun", "-np", 2, "python", "train.py", cwd=folder, bare=True).check()
    assert "UserWarning" not in output, output
    return output


@pytest.mark.once
def test_the_readme(tmp_path):
    (tmp_path / "train.py").write_text(samples("README.md")[0])
    alone = run("python", "train.py", cwd=tmp_path, bare=True).check()
    command = re.search(r"^kvstore-hvd launch[^#]*", (ROOT / "README.md").read_text(), re.M)[0]
    output = run(*command.split(), cwd=tmp_path, bare=True).check()
    got, expected = ([float(n) for n in re.findall(NUMBER, text)] for text in (output, alone))
    assert got == pytest.approx(expected, 1e-5)
    assert got == pytest.approx([1, 1, 1, 1], 0.2)
    assert "kvstore_hvd" not in output  # as it would be, had nothing been split


@pytest.mark.once
@pytest.mark.long
def test_the_tutorial_goes_on_where_it_was_stopped(tmp_path):
    def losses(script):
        return re.findall(r"Epoch (\d+): loss (\S+)", on_two_ranks(script, tmp_path))

    start, _, two_ranks, saving = samples("docs/tutorial.md")
    unstopped = losses(start + two_ranks)
    resuming = start + "".join(two_ranks.splitlines(keepends=True)[:-2]) + saving
    first = losses(resuming + "    if epoch == 2:\n        break\n")
    second = losses(resuming)
    assert (len(unstopped), len(first), len(second)) == (5, 3, 7)
    assert (first + second)[:5] == unstopped
    assert float(second[-1][1]) < float(first[0][1]) / 2

    run("kvstore-hvd", "export", "run", "model.params", cwd=tmp_path, bare=True).check()
    net = mx.gluon.nn.Dense(4)
    net.load_parameters(str(tmp_path / "model.params"))
    assert net.weight.data().asnumpy().argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.once
def test_a_write_on_one_rank_fails_the_tutorials_job(tmp_path):
    """Only the check at the job's end can see it, among all the other exit handlers."""
    start, _, two_ranks, _ = samples("docs/tutorial.md")
    (tmp_path / "train.py").write_text(start + two_ranks + "net.bias.data()[:] += kv.rank\n")
    job = run(*LOCAL_MPIRUN, "-np", 2, "python", "train.py", cwd=tmp_path, bare=True)
    assert job.status != 0
    assert "The replicas have drifted apart" in job.output
