"""A save harms nothing, whoever calls it and however it ends."""

import fcntl
import json
import os
import shutil
import sys
import time
from pathlib import Path

import mxnet as mx
import pytest
from kit import Side, assert_close, mlp, weights

import kvstore_hvd
from kvstore_hvd import Pipeline, checkpoint, files
from kvstore_hvd.checkpoint.export import export
from kvstore_hvd.files import write_atomically

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock")
planned = []


def run_planned(event, _arguments):
    if planned and event in FILE_EVENTS:
        waiting, planned[:] = planned[:], []
        action = waiting.pop(0)
        if action:
            action()
        planned[:] = waiting


sys.addaudithook(run_planned)


def interrupted(call, point, action):
    """Runs `action` before the file operation number `point` of `call`. False if it has fewer."""
    planned[:] = [None] * point + [action]
    try:
        call()
        return not planned
    finally:
        planned.clear()


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def assert_only_a_checkpoint(folder):
    generation = json.loads((folder / "manifest.json").read_text())["content"]["generation"]
    assert sorted(os.listdir(folder)) == [generation, "manifest.json"]


@pytest.fixture
def net(kv):
    return Side(kv, alone=True).start(mlp())


def test_all_ranks_save_and_load_by_themselves_at_once(kv, net, folder):
    for turn in range(10):
        checkpoint.save(folder / "run", net, extra=turn)
        assert checkpoint.load(folder / "run", net) in range(10)
    kv.barrier()
    assert checkpoint.load(folder / "run", net, kvstore=kv) == 9
    checkpoint.save(folder / "run", net, kvstore=kv)
    assert_only_a_checkpoint(folder / "run")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("first", [checkpoint.save, checkpoint.load])
def test_another_job_saves_at_any_point(net, folder, first):
    expected, point = weights(net), 0
    checkpoint.save(folder, net)
    while interrupted(lambda: first(folder, net), point, lambda: checkpoint.save(folder, net)):
        checkpoint.load(folder, net)
        assert_close(weights(net), expected, 0)
        checkpoint.save(folder, net)
        assert_only_a_checkpoint(folder)
        point += 1
    assert point > 5


@pytest.mark.ranks(1)
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt, mx.MXNetError])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_save_that_fails_at_any_point_is_undone_or_complete(net, folder, error, is_new):
    def fail():
        raise error("planned")

    path, undone = folder / "runs" / "first", 0
    for point in range(30):
        shutil.rmtree(path.parent, ignore_errors=True)
        if not is_new:
            checkpoint.save(path, net, extra="old")
        before = contents(folder)
        try:
            interrupted(lambda: checkpoint.save(path, net, extra="new"), point, fail)
        except error:
            if contents(folder) == before:
                undone += 1
                continue
        assert checkpoint.load(path, net) == "new"
    assert undone > 5


@pytest.mark.parametrize("error", [OSError, mx.MXNetError])
def test_one_ranks_failure_is_undone_and_raised_on_all(kv, net, folder, error):
    def fail():
        if kv.rank == kv.num_workers - 1:
            raise error("planned")

    checkpoint.save(folder, net, kvstore=kv)
    before = contents(folder)
    with pytest.raises(error, match="planned"):
        interrupted(lambda: checkpoint.save(folder, net, kvstore=kv), 0, fail)
    assert contents(folder) == before


@pytest.mark.ranks(1)
def test_the_next_save_clears_up_after_a_killed_one(net, folder, tmp_path):
    checkpoint.save(folder, net)
    point, copy = 0, tmp_path / "copy"
    while interrupted(
        lambda: checkpoint.save(folder, net), point, lambda: shutil.copytree(folder, copy)
    ):
        checkpoint.save(copy, net)
        files = sorted(file.name for file in copy.rglob("*") if file.is_file())
        assert files == ["manifest.json", "rank0.bin"]
        shutil.rmtree(copy)
        point += 1
    assert point > 5


@pytest.mark.ranks(1)
def test_another_hosts_save_is_left_alone_until_it_has_long_been_idle(net, folder):
    """Its lock would not show here."""
    (data := folder / f"data-{'0' * 32}").mkdir()
    theirs = [folder / f".{data.name}.lock", folder / f".{data.name}.part", data / "rank0.bin"]
    for file in theirs:
        file.touch()
    for file in theirs:
        checkpoint.save(folder, net)
        assert all(map(Path.exists, theirs))
        os.utime(file, (time.time() - 3600,) * 2)
    checkpoint.save(folder, net)
    assert_only_a_checkpoint(folder)


@pytest.mark.ranks(1)
def test_no_file_with_contents_is_ever_locked_against_others(net, folder):
    """SMB would refuse to read or write it through another descriptor."""

    def try_all():
        for file in filter(Path.is_file, folder.rglob("*")):
            with file.open("rb") as stream:
                if file.suffix != ".lock":
                    fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)

    planned[:] = [try_all] * 200
    for _ in range(2):
        checkpoint.save(folder, net, keep=2)
    assert 0 < len(planned) < 180
    planned.clear()


@pytest.mark.ranks(1)
def test_the_lock_of_a_killed_writer_is_taken_over(folder, monkeypatch):
    monkeypatch.setattr(files, "_ABANDONED_SECONDS", 0.1)
    (lock := folder / "lock").touch()
    with files.locked_on_all_hosts(lock):
        assert lock.exists()
    assert not lock.exists()


@pytest.mark.ranks(3)
def test_a_tilde_is_expanded_and_a_url_is_refused(kv, net, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    trainer, store = Side(kv).trainer(net), mx.kv.create("horovod")
    store.set_optimizer(mx.optimizer.SGD())
    pipeline = Side(kv).start(Pipeline(mlp(), kvstore=kv))
    calls = [
        ("run", lambda path: checkpoint.save(path, net, trainer)),
        ("run", lambda path: checkpoint.load(path, net, trainer)),
        ("run", checkpoint.exists),
        ("run", lambda path: export(path, "~/exported", None)),
        *(("states", call) for call in (trainer.save_states, trainer.load_states)),
        *(("store", call) for call in (store.save_optimizer_states, store.load_optimizer_states)),
        *(("params", call) for call in (pipeline.save_parameters, pipeline.load_parameters)),
    ]
    for name, call in calls:
        assert call(f"~/{name}") is not False
        for url in (f"s3://localhost/{name}", Path(f"file://{folder}/{name}")):
            with pytest.raises(ValueError, match="is a URL"):
                call(url)
        kv.barrier()
    assert sorted(os.listdir(folder)) == ["exported", "params", "run", "states", "store"]


@pytest.mark.ranks(1)
def test_the_users_files_stay(net, folder, tmp_path):
    checkpoint.save(tmp_path, net)
    checkpoint.save(folder, net)
    (old,), (elsewhere,) = folder.glob("data-*"), tmp_path.glob("data-*")
    own, empty = folder / f"data-{'a' * 32}", folder / f"data-{'b' * 32}"
    own.mkdir(), empty.mkdir()
    (folder / elsewhere.name).symlink_to(elsewhere)
    kept = [old / "notes", own / "rank0.bin", own / "labels"]
    for file in kept:
        file.write_text("mine")
    checkpoint.save(folder, net)
    assert all(file.exists() for file in [*kept, empty, folder / elsewhere.name / "rank0.bin"])
    assert not (old / "rank0.bin").exists()


@pytest.mark.parametrize("text", ['{"format": "csv"}', "[]", "{}\n{}\n", ""])
def test_a_users_manifest_is_no_checkpoint(kv, net, folder, text):
    if kv.rank == 0:
        (folder / "manifest.json").write_text(text)
    kv.barrier()
    assert not checkpoint.exists(folder)
    with pytest.raises(FileExistsError, match=r"manifest.json is not a checkpoint's"):
        checkpoint.save(folder, net, kvstore=kv)
    assert contents(folder) == {folder / "manifest.json": text.encode()}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("length", [0, 10, 100])
def test_a_damaged_manifest_counts_as_a_checkpoint_and_is_replaced(net, folder, length):
    checkpoint.save(folder, net)
    os.truncate(folder / "manifest.json", length)
    assert checkpoint.exists(folder)
    checkpoint.save(folder, net, extra=1)
    assert checkpoint.load(folder, net) == 1
    assert_only_a_checkpoint(folder)


@pytest.mark.parametrize("names_its_parameters", [True, False])
def test_another_trainers_checkpoint_is_refused(kv, folder, names_its_parameters):
    side = Side(kv)
    net = side.start(mlp())
    net(side.batch(0)[0])
    kvstore_hvd.broadcast_parameters(net, kv)  # no Trainer holds the last layer
    first, second = side.trainer(net[0]), side.trainer(net[1], settings={"learning_rate": 0.5})
    for trainer in (first, second):
        side.train(net, trainer, 1)
    checkpoint.save(folder, net, first)
    with pytest.raises(ValueError, match="would replace the checkpoint of another Trainer"):
        checkpoint.save(folder, net, second)
    checkpoint.load(folder, net, first)
    folder /= "second"
    checkpoint.save(folder, net, second)
    if kv.rank == 0:
        content = checkpoint.manifest.read(folder)
        for facts in () if names_its_parameters else content["parameters"].values():
            del facts["in_trainer"]
        (folder / "manifest.json").write_bytes(checkpoint.manifest.encode(content))
    with pytest.raises(ValueError, match=r"another Trainer, which did not hold '0.bias'"):
        checkpoint.load(folder, net, first)
    assert first.learning_rate == 0.05
    fresh = side.trainer(net[1])
    checkpoint.load(folder, net, fresh)
    assert fresh.learning_rate == 0.5


@pytest.mark.ranks(1)
def test_an_atomic_write_keeps_links_modes_and_pipes(folder):
    file, link, pipe = folder / "file", folder / "link", folder / "pipe"
    file.touch(0o600)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"through")
        assert reader.read() == b"through"
