"""A rank's threads under a container's CPU quota. The control groups are folders of the test's."""

import os

import psutil
import pytest
from harness.launch import launch

from kvstore_hvd.process import cpu_quota
from kvstore_hvd.process.tuning import Allowance

pytestmark = pytest.mark.once
V1 = "4:cpuset:/other\n3:cpu,cpuacct:/pod/box\n0::/"


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b:c", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "max 100000"}, [2]),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, [2, 4]),
        ("0::/a", {"a/b/cpu.max": "200000 100000", "c/cpu.max": "200000 100000"}, []),
        (V1, {**version_1("pod", "150000"), **version_1("pod/box", "-1")}, [3]),
        (V1, version_1(".", "25000"), [0.5]),  # Docker mounts only the container's own group
        (V1, version_1("other", "25000"), []),
        (None, {}, []),
    ],
)
def test_the_quotas_of_a_group_and_its_parents(tmp_path, monkeypatch, memberships, files, expected):
    for name, text in {**files, **({"own": memberships} if memberships else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpu_quota, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cpu_quota, "MOUNT", tmp_path)
    assert sorted(cpu_quota.quotas().values()) == expected


def test_a_quota_is_divided_among_the_ranks_under_it():
    pod, box, other_box = range(3)
    quotas = {pod: 12, box: 4}, {pod: 12, box: 4}, {pod: 12, other_box: 8}, {}
    ranks = [Allowance(set(range(64)), own) for own in quotas]
    assert [rank.time_among(ranks) for rank in ranks] == [2, 2, 4, float("inf")]


@pytest.mark.skipif(
    min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1) < 2,
    reason="needs more cores than the quota",
)
@pytest.mark.parametrize("chosen", [None, 2])
def test_threads_follow_the_quota_unless_the_user_chose(tmp_path, chosen):
    code = """
import pathlib, sys, mxnet as mx, threadpoolctl, kvstore_hvd
from kvstore_hvd.process import cpu_quota, tuning
cpu_quota.MOUNT = pathlib.Path(sys.argv[1])
cpu_quota.MEMBERSHIPS = cpu_quota.MOUNT / "own"
kv = kvstore_hvd.create()
pools = threadpoolctl.ThreadpoolController().lib_controllers
task = tuning.Task(lambda *_: print("THREADS", max(pool.num_threads for pool in pools), flush=True))
tuning.run_on_worker(task, mx.cpu())
mx.nd.waitall()
"""
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    env = {"OMP_NUM_THREADS": str(chosen)} if chosen else {}
    assert f"THREADS {chosen or 1}\n" in launch(1, "-c", code, tmp_path, env=env).check()
