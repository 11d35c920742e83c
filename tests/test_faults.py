"""Faults, each in a job of its own, since it ends that job."""

import re
import sys
import time

import pytest
from harness.launch import JOB_PATH, MPIRUN, Running, launch, launcher, run
from harness.table import JOBS
from kit import mlp

from kvstore_hvd import checkpoint

once = pytest.mark.once
WAYS = [pytest.param(row, id=row.faults, marks=[once] * row.once) for row in JOBS if row.faults]
each_way = pytest.mark.parametrize("way", WAYS)


def start(ranks, *arguments, way=JOBS[0], **variables):
    env = {**way.env, **variables}
    return launch(ranks, *arguments, controller=way.controller, env=env, timeout=90)


def train(ranks, fault, *arguments, **options):
    return start(ranks, "tests/jobs/training.py", fault, *arguments, **options)


def assert_failed(job, *patterns, within=None):
    assert job.status != 0, job.output
    assert not job.survivors
    for pattern in patterns:
        assert re.search(pattern, job.output), job.output
    if within:
        assert job.ended - float(re.search(r"going wrong at ([\d.]+)", job.output)[1]) < within


@each_way
def test_an_exception_ends_the_job_and_leaves_the_checkpoint(way, tmp_path):
    job = train(3, "exception", tmp_path, way=way)
    assert_failed(job, "Rank 1 failed", "in go_wrong", "ZeroDivisionError: a bad sample", within=10)
    net = mlp()
    net.initialize()
    assert checkpoint.load(tmp_path, net) == "after step 2"


@each_way
@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        pytest.param(
            "SIGKILL", r"rank 1 .* signal 9|Process name: 1\s+Exit code: (137|-9)", marks=once
        ),
        pytest.param("SIGINT", r"(?s)Rank 1 failed.*KeyboardInterrupt", marks=once),
        ("early exit", "Rank 1 has ended without reaching step 3 of trainer 0"),
        ("engine error", r"(?s)Rank 1 failed.*scale parameter"),
    ],
)
def test_one_ranks_end_ends_the_job(way, fault, pattern):
    assert_failed(train(2, fault, way=way), pattern, within=10)


@once
@pytest.mark.parametrize(
    ("deed", "cause", "shared_memory"),
    [
        ("thread", "Another thread takes", "0"),
        ("scaling", "The script has written", "1"),
        ("own parts", "have overwritten theirs", "0"),
        ("far ahead", "have overwritten theirs", "1"),
    ],
)
def test_an_idle_ranks_gradient_is_refused_if_it_may_be_stale(deed, cause, shared_memory):
    job = start(2, "tests/jobs/idle_rank.py", deed, KVSTORE_HVD_SHARED_MEMORY=shared_memory)
    assert_failed(job, f"earlier batch's gradient .* {cause}")


@once
@each_way
def test_a_late_rank_is_named_and_then_ends_the_job(way):
    job = train(3, "stall", way=way, LATER_TIMEOUT="5")
    late = "Rank 1 has not reached step 118 of trainer 0 after {} s; ranks 0 and 2 are waiting"
    assert_failed(job, late.format(2.5), late.format(5), r"Rank 1 is at .*training.py, line \d+")


@once
def test_a_frozen_rank_is_named():
    job = train(2, "SIGSTOP", LATER_TIMEOUT="4")
    assert_failed(job, "heard nothing from rank 1")


@once
def test_a_crash_ends_the_job_under_a_launcher_that_lets_the_others_live():
    """With this flag mpirun behaves as srun does by default."""
    command = *MPIRUN, "--enable-recovery", "-np", 3, sys.executable, "tests/jobs/training.py"
    job = run(*command, "SIGSEGV", env={"PYTHONPATH": JOB_PATH, "SLURM_STEP_ID": "0"}, timeout=90)
    assert not job.survivors
    for words in ("Segmentation fault", "in go_wrong", "0 has lost rank 1", "2 has lost rank 0"):
        assert words in job.output, job.output


@once
def test_a_suspended_job_goes_on_and_one_that_holds_the_gil_is_ended(tmp_path):
    code = """
import ctypes, os, time, kvstore_hvd
kv = kvstore_hvd.create()
kvstore_hvd.create(timeout=3)
while not kv.allreduce(os.path.exists("resumed")):
    open("started", "w").close()
    time.sleep(0.05)
print("has gone on", flush=True)
ctypes.PyDLL(None).sleep(1000)
"""
    with Running(*launcher(2, "mpirun"), sys.executable, "-c", code, cwd=tmp_path) as running:
        while running.is_running() and not (tmp_path / "started").exists():
            time.sleep(0.05)
        for process in (processes := running.processes()):
            process.suspend()
        time.sleep(3.5)
        for process in processes:
            process.resume()
        time.sleep(1)
        (tmp_path / "resumed").touch()
        assert_failed(running.wait(60), "has gone on", "3 s in one call that holds Python's GIL")


@once
def test_forks_and_fork_servers_do_not_hang(tmp_path):
    """With no variable for the threads, a task that limits them is queued after every fork."""
    (tmp_path / "job.py").write_text("""
import faulthandler, multiprocessing, os
os.environ.pop("OMP_NUM_THREADS", None)
import mxnet as mx, kvstore_hvd
from kit import Side, mlp, sequence
if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    kv = kvstore_hvd.create()
    net = (side := Side(kv)).start(sequence(mlp(), kvstore_hvd.nn.SyncBatchNorm(kvstore=kv)))
    trainer = side.trainer(net)
    for step in range(3):
        side.backward(net, step)
        trainer.step(1)
        (child := multiprocessing.Process()).start()
        child.join()
    if kv.rank == 0:
        multiprocessing.set_start_method("forkserver", force=True)
        loader = mx.gluon.data.DataLoader(range(4), 2, num_workers=1)
        assert len(list(loader)) == 2
        (worker,) = multiprocessing.active_children()
        os.system(f"kill {worker.pid}")
        assert len(list(loader)) == 2 and worker.is_alive()
        loader._worker_pool.terminate()
        assert not worker.is_alive()
""")
    job = launch(2, tmp_path / "job.py", timeout=90)
    job.check()
    assert not job.survivors


@once
def test_an_mpi_without_threads_is_refused():
    code = """
import mpi4py
mpi4py.rc.thread_level = "single"
from mpi4py import MPI
import kvstore_hvd
kvstore_hvd.create()
"""
    assert_failed(launch(2, "-c", code, timeout=60), "RuntimeError: .* MPI_THREAD_MULTIPLE")


@once
def test_a_rank_that_never_creates_the_store():
    code = """
import os, time, kvstore_hvd
time.sleep(1000) if os.environ["OMPI_COMM_WORLD_RANK"] == "1" else kvstore_hvd.create(timeout=2)
"""
    assert_failed(launch(2, "-c", code), "some rank has not created the store")


@once
@each_way
def test_uneven_batches_without_join(way):
    job = train(3, "uneven batches", way=way)
    assert_failed(job, "has ended without reaching step 5", r"DistributedSampler or join\(\)")


@each_way
def test_rank_0_may_go_on_alone(way, tmp_path):
    job = train(2, "rank 0 alone validates", tmp_path, way=way)
    assert "saved by rank 0 of 2, local rank 0" in job.check()
    assert (tmp_path / "states").exists()


@once
@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ("reduces", r"kv.allreduce\(\)"),
        ("calls hvd", "the script's own hvd.allreduce"),
        ("saves sharded", "save_states .* all ranks must call it"),
    ],
)
def test_a_collective_that_one_rank_calls_is_named(call, pattern, tmp_path):
    job = train(2, f"rank 0 alone {call}", tmp_path)
    assert_failed(job, f"Rank 1 has ended without reaching {pattern}")
    assert not list(tmp_path.iterdir())


@each_way
@pytest.mark.parametrize("turn", range(2))
def test_ending_with_work_queued_is_always_clean(way, turn):
    """scripts/soak.py repeats this a hundred times."""
    train(2, "queued work", way=way).check()


@once
def test_the_log_and_the_timeline_have_names_that_a_user_knows(tmp_path):
    timeline = tmp_path / "timeline.json"
    job = train(2, "queued work", way=JOBS[1], KVSTORE_HVD_LOG="1", HOROVOD_TIMELINE=str(timeline))
    bucket = r"trainer 0\.bucket0\.\w*2[._]bias\+5"
    for rank in range(2):
        assert re.search(rf"kvstore_hvd rank {rank}: {bucket} \(allreduce, \d+ bytes", job.check())
    assert re.search(bucket, timeline.read_text())


def guest(ending, folder, **options):
    """The job, and what its processes wrote to files that they never closed."""
    job = start(2, "tests/jobs/guest.py", ending, folder, **options)
    return job, [path.read_text() for path in folder.iterdir()]


@each_way
def test_a_failed_script_keeps_its_hook_handlers_and_files(way, tmp_path):
    job, diaries = guest("exception", tmp_path, way=way)
    assert_failed(job, "Rank 1 failed, which ends the job.\n.*KeyError")
    assert "hook KeyError\nlate handler\nearly handler\n" in diaries, job.output


@once
@pytest.mark.parametrize("culprit", "01")
def test_one_ranks_exit_status_is_the_jobs(culprit, tmp_path):
    job, diaries = guest("status", tmp_path, CULPRIT=culprit)
    assert_failed(job, f"Rank {culprit} has ended without reaching kv.barrier")
    assert job.status == 3, job.output
    assert "late handler\nearly handler\n" in diaries


@once
def test_a_thread_cannot_keep_a_failed_job_alive(tmp_path):
    assert_failed(guest("thread", tmp_path)[0], "Rank 1 failed", "still running")


def test_threads_children_and_handled_errors_do_not_fail_a_job(tmp_path):
    job, _ = guest("well", tmp_path)
    assert job.status == 4, job.output
    assert "kvstore_hvd:" not in job.output


@once
def test_a_failure_ends_a_job_whose_mpi_the_script_started():
    code = """
from mpi4py import MPI
import kvstore_hvd
kv = kvstore_hvd.create()
1 / (kv.rank - 1)
kv.barrier()
"""
    assert_failed(launch(2, "-c", code, timeout=60), "Rank 1 failed")


@once
def test_the_watchdog_ignores_proxies_and_warns_through_logging(tmp_path):
    code = """
import logging, os, socket, sys, time, kvstore_hvd
closed = socket.socket()
closed.bind(("127.0.0.1", 0))
os.environ.update(http_proxy=f"http://127.0.0.1:{closed.getsockname()[1]}", no_proxy="")
logging.basicConfig(filename=sys.argv[1], format="%(name)s %(levelname)s %(message)s")
kv = kvstore_hvd.create()
kvstore_hvd.create(timeout=12)
while kv.rank and not os.path.getsize(sys.argv[1]):
    time.sleep(0.1)
kv.barrier()
"""
    log = tmp_path / "log"
    launch(2, "-c", code, log, controller="gloo", timeout=90).check()
    assert re.search("kvstore_hvd WARNING .*Rank 1 has not reached kv.barrier", log.read_text())
