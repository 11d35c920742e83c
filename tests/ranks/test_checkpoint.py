import json
import shutil
import sys

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    array,
    assert_close,
    both_modes,
    mlp,
    only_mxnet_1,
    parameter,
    sequence,
    weights,
)
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd import DistributedSampler, checkpoint

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo]


@pytest.fixture
def kv(small_buckets):
    return small_buckets


def start(side, seed=0, net=None, optimizer="adam"):
    net = side.start(mlp(deferred=True) if net is None else net, seed)
    schedule = mx.lr_scheduler.MultiFactorScheduler([2, 4], 0.5)
    return net, side.trainer(net, optimizer, {"lr_scheduler": schedule})


@both_modes
@pytest.mark.parametrize("resumed_as", ["replicated", "sharded", "plain"])
@pytest.mark.under_gloo(False)
def test_three_steps_and_three_more_equal_six(kv, sharded, resumed_as, folder):
    side, alone = Side(kv, sharded=sharded), Side(kv, alone=True)
    net, trainer = start(side)
    side.train(net, trainer, 3)
    assert not checkpoint.exists(folder)
    checkpoint.save(folder, net, trainer)
    assert checkpoint.exists(folder)

    later = alone if resumed_as == "plain" else Side(kv, sharded=resumed_as == "sharded")
    net, trainer = start(later, 1)
    checkpoint.load(folder, net, trainer)
    expected = alone.train(*start(alone), 6)
    assert_close(later.train(net, trainer, [3, 4, 5]), expected)
    checkpoint.load(folder, net, trainer)  # and back again, in mid-run
    assert_close(later.train(net, trainer, [3, 4, 5]), expected)


def test_each_rank_writes_its_own_shard_and_old_saves_go(kv, folder):
    side = Side(kv, sharded=True)
    net, trainer = start(side)
    (folder / f"notes{kv.rank}").write_text("the user's")
    for step in range(2):
        count = sum(weight.size for weight in side.train(net, trainer, [step]).values())
        checkpoint.save(folder, net, trainer)
    (data,) = folder.glob("data-*")
    sizes = [(data / f"rank{rank}.bin").stat().st_size / 4 for rank in range(kv.num_workers)]
    for name, tensor in json.loads((folder / "manifest.json").read_text())["content"][
        "tensors"
    ].items():
        if name.startswith("random/"):
            own = np.prod(tensor["shape"]) * np.dtype(tensor["dtype"]).itemsize
            sizes[int(name.split("/")[1])] -= own / 4
    sizes[0] -= count
    assert sum(sizes) == 2 * count
    assert sizes == pytest.approx([2 * count / kv.num_workers] * kv.num_workers, rel=0.1)
    assert (folder / f"notes{kv.rank}").exists()


@pytest.mark.first_cpu
def test_the_users_values(kv, folder):
    net = Side(kv).start(mlp())
    plain = {"epoch": kv.rank, 3: [None, (1.5, "ü"), True], "best": np.float32(0.5)}
    arrays = [np.arange(3), np.array(2.5), np.zeros((0, 2)), array([[1, 2]], "int32")]
    checkpoint.save(folder, net, extra=(plain, arrays), kvstore=kv)
    found, found_arrays = checkpoint.load(folder, net, kvstore=kv)
    assert found == plain
    assert list(map(repr, found_arrays)) == list(map(repr, arrays))
    with pytest.raises(TypeError, match="cannot hold a set"):
        checkpoint.save(folder, net, extra={1}, kvstore=kv)
    assert checkpoint.load(folder, net, kvstore=kv)[0] == found


def test_a_layer_that_is_sized_by_numpys_integers(kv, folder):
    side = Side(kv)
    first, second = (side.start(nn.Dense(np.int64(3), in_units=5), seed) for seed in (0, 1))
    kvstore_hvd.broadcast_parameters(first, kv)
    checkpoint.save(folder, first, kvstore=kv)
    checkpoint.load(folder, second, kvstore=kv)
    assert_close(weights(second), weights(first))


def test_the_sampler_goes_on_where_it_was(kv, folder):
    net, sampler = Side(kv).start(mlp()), DistributedSampler(24, kv, seed=5)
    list(sampler)
    second_pass = iter(sampler)
    next(second_pass), next(second_pass)
    checkpoint.save(folder, net, sampler=sampler, kvstore=kv)
    resumed = DistributedSampler(24, kv)
    checkpoint.load(folder, net, sampler=resumed, kvstore=kv)
    assert resumed.epoch == 1
    assert list(resumed) == list(second_pass)
    assert list(resumed) == list(sampler)


def test_a_save_cut_short_at_any_point_leaves_a_whole_checkpoint(kv, folder, tmp_path):
    """Before each of its file operations, a rank copies the folder as a kill would leave it."""
    side = Side(kv, sharded=True)
    net, trainer = start(side)
    states, copies, watching = {}, [], []

    def copy_folder(event, _arguments):
        if watching and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            watching.clear()
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            watching.append(True)

    sys.addaudithook(copy_folder)
    for step in range(2):
        states[step] = side.train(net, trainer, [step])
        watching += [True] * (step == 1 and kv.rank == 0)
        checkpoint.save(folder, net, trainer, extra=step)
    watching.clear()
    found = []
    for copy in copies:
        net, trainer = start(Side(kv, alone=True))
        found.append(checkpoint.load(copy, net, trainer))
        assert_close(weights(net), states[found[-1]], 0)
    assert kv.rank or (set(found) == {0, 1} and found == sorted(found))


def last_file(folder):
    return max(folder.glob("data-*/*.bin"))


def edit_manifest(old, new):
    def damage(folder):
        manifest = folder / "manifest.json"
        manifest.write_text(manifest.read_text().replace(old, new, 1))

    return damage


def flip_a_bit(folder):
    data = bytearray(last_file(folder).read_bytes())
    data[-1] ^= 1
    last_file(folder).write_bytes(data)


DAMAGE = {
    r"rank\d.bin is damaged: it has 3 of": lambda folder: last_file(folder).write_bytes(b"abc"),
    r"rank\d.bin is damaged: its checksum": flip_a_bit,
    r"rank\d.bin is missing": lambda folder: last_file(folder).unlink(),
    "no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": edit_manifest('"offset": 0', '"offset": 4'),
    "manifest.json is damaged, or": edit_manifest("}", ""),
    "version 99.*Upgrade": edit_manifest('"version": 5', '"version": 99'),
}


def assert_refused(side, folder, words, net, trainer):
    before = side.train(net, trainer, 1)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        checkpoint.load(folder, net, trainer)
    assert_close(weights(net), before, 0)
    assert trainer._optimizer.num_update == 1


@pytest.fixture
def saved(kv, folder):
    side = Side(kv, sharded=True)
    net, trainer = start(side)
    side.train(net, trainer, 2)
    checkpoint.save(folder, net, trainer)
    return folder


@pytest.mark.parametrize("words", DAMAGE)
@pytest.mark.under_gloo(False)
@pytest.mark.by_horovod(False)
@pytest.mark.once
def test_a_damaged_checkpoint_changes_nothing(kv, saved, words):
    if kv.rank == 0:
        DAMAGE[words](saved)
    side = Side(kv, sharded=True)
    assert_refused(side, saved, words, *start(side, 1))


@pytest.mark.parametrize(
    ("units", "optimizer", "words"),
    [
        ([7, 11, 2], "adam", r"'2.weight' has shape \(1, 11\) there, and \(2, 11\)"),
        ([7, 11], "adam", "the model has no parameter '2.bias'"),
        ([7, 11, 1, 1], "adam", "it has no parameter '3.bias'"),
        ([7, 11, 1], "sgd", "its optimizer is Adam, and the Trainer's is SGD"),
    ],
)
@pytest.mark.by_horovod(False)
def test_a_checkpoint_that_does_not_fit_changes_nothing(kv, saved, units, optimizer, words):
    side = Side(kv)
    assert_refused(side, saved, words, *start(side, 1, sequence(*map(nn.Dense, units)), optimizer))


def test_a_manifest_that_an_editor_has_saved_still_loads(kv, saved):
    if kv.rank == 0:
        text = json.dumps(json.loads((saved / "manifest.json").read_text()), indent=2)
        (saved / "manifest.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    net, trainer = start(Side(kv))
    checkpoint.load(saved, net, trainer)
    assert trainer._optimizer.num_update == 2


@pytest.mark.ranks(2, 3)
def test_saving_on_one_rank_alone_is_refused(kv, folder):
    net, trainer = start(Side(kv))
    with pytest.raises(RuntimeError, match=r"checkpoint.save\(\) \(all ranks must call it\)"):
        kvstore_hvd.checkpoint.save(folder, net, trainer) if kv.rank == 0 else kv.barrier()
    assert not list(folder.iterdir())


@only_mxnet_1
def test_a_sparse_weight_keeps_its_type(kv, folder):
    net, values = mx.gluon.Block(), np.full((4, 2), 1 + 1e-12)
    parameter(
        net, "table", shape=(4, 2), dtype="float64", stype="row_sparse", grad_stype="row_sparse"
    )
    net.initialize(mx.init.Zero())
    trainer = Side(kv).trainer(net)
    net.table.set_data(mx.nd.array(values, dtype="float64").tostype("row_sparse"))
    checkpoint.save(folder, net, trainer)
    net.table.set_data(mx.nd.ones((4, 2), dtype="float64").tostype("row_sparse"))
    checkpoint.load(folder, net, trainer)
    assert (net.table.row_sparse_data(mx.nd.arange(4)).asnumpy() == values).all()
