"""A resumed run is the run that was stopped."""

import random
import subprocess
import sys
import threading
import warnings

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    assert_array_equal,
    assert_close,
    both_modes,
    mlp,
    only_mxnet_1,
    scale_losses,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd import DistributedSampler, checkpoint
from kvstore_hvd.checkpoint import background
from kvstore_hvd.checkpoint.export import export

pytestmark = [pytest.mark.ranks(3), pytest.mark.once]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_array_equal(found[name], expected[name])


def seed_all(seed):
    mx.random.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def draws():
    shuffled = mx.nd.shuffle(mx.nd.arange(9)).asnumpy()  # has a generator of its own
    many = mx.nd.random.normal(shape=100_000).asnumpy()[::9999]
    return [*shuffled, *many, np.random.randn(), random.gauss(0, 1)]


def noisy_training(kv, sharded, seed):
    side = Side(kv, sharded=sharded)
    net = side.start(sequence(nn.Dense(64, "tanh"), nn.Dropout(0.5), nn.Dense(1)), seed)
    net.hybridize()
    seed_all(100 * seed + kv.rank)
    return side, net, side.trainer(net)


@both_modes
def test_neither_a_save_nor_a_resume_changes_the_random_numbers(kv, folder, sharded):
    def finish(side, net, trainer):
        return {**side.train(net, trainer, [2, 3]), "draws": draws()}

    def begin():
        side, net, trainer = noisy_training(kv, sharded, 1)
        side.train(net, trainer, 2)
        draws()
        return side, net, trainer

    expected = finish(*begin())
    side, *state = begin()
    checkpoint.save(folder, *state)
    assert_same(finish(side, *state), expected)
    side, *state = noisy_training(kv, sharded, 2)
    checkpoint.load(folder, *state)
    assert_same(finish(side, *state), expected)


@pytest.mark.parametrize("alike", [False, True])
def test_on_other_ranks_no_numbers_repeat_and_ranks_that_draw_alike_go_on_so(kv, folder, alike):
    net = Side(kv).start(mlp())
    if kv.rank == 0:
        checkpoint.save(folder, net, Side(kv, alone=True).trainer(net))
    kv.barrier()
    seed_all(0 if alike else kv.rank)
    unloaded = draws()
    seed_all(0 if alike else kv.rank)
    checkpoint.load(folder, net, Side(kv).trainer(net))
    found = draws()
    assert not set(found[9:]) & set(unloaded[9:])
    for column in list(zip(*kv.allgather_object(found)))[9:]:
        assert len(set(column)) == (1 if alike else 3)


def test_loading_weights_alone_leaves_the_generators(kv, folder):
    side, net, trainer = noisy_training(kv, False, 1)
    side.train(net, trainer, 1)
    checkpoint.save(folder, net, trainer)
    seed_all(7)
    expected = draws()
    seed_all(7)
    checkpoint.load(folder, net, kvstore=kv)
    assert draws() == expected


class Jittered(gluon.data.Dataset):
    def __len__(self):
        return 42

    def __getitem__(self, index):
        noise = np.random.rand() + random.random() + mx.nd.random.uniform().asscalar()
        return np.array([index, noise], "float32")


LOADERS = {
    "processes": {"num_workers": 2},
    "threads": {"num_workers": 2, "thread_pool": True},
    "rollover": {"last_batch": "rollover"},
    "prefetched rollover": {"num_workers": 1, "last_batch": "rollover"},
    "discard": {"num_workers": 1, "thread_pool": True, "last_batch": "discard"},
    "auto_reload": pytest.param({"num_workers": 1, "auto_reload": True}, marks=only_mxnet_1),
}


@pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
@pytest.mark.filterwarnings("ignore:This data set draws")
def test_batches_after_a_resume_at_any_place(kv, folder, options):
    net = Side(kv).start(mlp())
    trainer = Side(kv).trainer(net)

    def make():
        sampler = DistributedSampler(42, kv, seed=3)
        data = Jittered()
        return sampler, gluon.data.DataLoader(data, 4, sampler=sampler, **options)

    def run(sampler, loader, saves=None):
        seen = []

        def save():
            if saves is not None:
                saves.append(len(seen))
                checkpoint.save(folder / str(len(saves) - 1), net, trainer, sampler)

        for _ in range(sampler.epoch, 2):
            for batch in loader:
                seen.append(batch.asnumpy().tolist())
                save()
            save()
        return seen

    saves = []
    expected = run(*make(), saves)
    noise = [row[1] for batch in expected for row in batch]
    assert len(set(noise)) == len(noise)
    sampler, loader = make()
    for number, batches in enumerate(saves):
        checkpoint.load(folder / str(number), net, trainer, sampler)
        assert run(sampler, loader) == expected[batches:]


def test_a_look_at_one_batch_is_no_epoch(kv, folder):
    net, sampler = Side(kv).start(mlp()), DistributedSampler(42, kv)
    loader = gluon.data.DataLoader(np.arange(42), 4, sampler=sampler)
    expected = list(DistributedSampler(42, kv))
    next(iter(loader))
    for _ in zip(range(2), loader):
        pass
    checkpoint.save(folder, net, sampler=sampler, kvstore=kv)
    checkpoint.load(folder, net, sampler=sampler, kvstore=kv)
    next(iter(loader))
    assert [index for batch in loader for index in batch.asnumpy()] == expected[8:]
    # Only the first is forgotten, or a script that always asks so would get one batch for ever.
    assert len({str(next(iter(loader)).asnumpy()) for _ in range(3)}) == 3


def test_the_scripts_seed_reaches_the_workers(kv):
    def first_batch(seed):
        seed_all(seed)
        sampler = DistributedSampler(42, kv)
        loader = gluon.data.DataLoader(Jittered(), 4, sampler=sampler, num_workers=1)
        # Python's pool can hang if it is ended while a worker hands over a batch.
        return [batch.asnumpy().tolist() for batch in loader][0]  # noqa: RUF015

    assert first_batch(1) == first_batch(1) != first_batch(2)


def test_a_prefetcher_of_the_scripts_own_is_refused(kv, folder):
    sampler = DistributedSampler(42, kv)
    drawer = threading.Thread(target=lambda: next(iter(sampler)))
    drawer.start()
    drawer.join()
    with pytest.raises(RuntimeError, match="would skip samples"):
        checkpoint.save(folder, Side(kv).start(mlp()), sampler=sampler, kvstore=kv)


def gan(kv, seed):
    """The second Trainer also holds the first net's last layer."""
    side = Side(kv)
    first, second = side.start(mlp(), seed), side.start(sequence(nn.Dense(1, in_units=1)), seed)
    both = sequence(first, second)
    trainers = {
        "g": Side(kv, sharded=True).trainer(first),
        "d": side.trainer(sequence(first[2], second), "sgd", {"momentum": 0.9}),
    }

    def train(steps):
        for step in steps:
            for trainer in trainers.values():
                side.train(both, trainer, [step])
        return weights(both)

    return train, {"g": first, "d": second}, trainers


def test_several_nets_trainers_and_samplers(kv, folder):
    train, nets, trainers = gan(kv, 1)
    samplers = [DistributedSampler(length, kv) for length in (6, 9)]
    samplers[1].set_epoch(4)
    train([0, 1])
    saved = weights(nets["g"])
    checkpoint.save(folder, nets, trainers, samplers)
    expected = train([2, 3])
    train, nets, trainers = gan(kv, 2)
    samplers = [DistributedSampler(length, kv) for length in (6, 9)]
    checkpoint.load(folder, nets, trainers, samplers)
    assert_same(train([2, 3]), expected)
    assert [sampler.epoch for sampler in samplers] == [0, 4]

    checkpoint.load(folder, {"g": nets["g"]}, kvstore=kv)
    assert_same(weights(nets["g"]), saved)
    with pytest.raises(ValueError, match="holds the net 'd' and the net 'g', and was given one"):
        checkpoint.load(folder, nets["g"], kvstore=kv)
    with pytest.raises(ValueError, match="saved without a Trainer 'other'"):
        checkpoint.load(folder, nets, {"other": trainers["g"]})
    with pytest.raises(ValueError, match="Choose one with --net: d, g"):
        export(folder, folder / "all", None)
    export(folder, folder / f"g{kv.rank}", "g")
    (plain := mlp()).load_parameters(str(folder / f"g{kv.rank}"))
    assert_same(weights(plain), saved)


def test_the_export_command_needs_no_ranks_and_no_model(kv, folder):
    side = Side(kv, sharded=True)
    net = side.start(mlp())
    expected = side.train(net, trainer := side.trainer(net), 1)
    checkpoint.save(folder, net, trainer)
    if kv.rank == 0:
        command = [sys.executable, "-m", "kvstore_hvd", "export", folder, folder / "net.params"]
        subprocess.run(command, check=True, timeout=60)
        (plain := mlp()).load_parameters(str(folder / "net.params"))
        assert_same(weights(plain), expected)


@only_mxnet_1
@pytest.mark.parametrize("store", ["horovod", "local", None])
def test_a_module(kv, folder, store):
    def make(seed, optimizer=True):
        mx.random.seed(seed + kv.rank)
        hidden = mx.sym.BatchNorm(
            mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="a"), name="n"
        )
        output = mx.sym.FullyConnected(mx.sym.Dropout(hidden), num_hidden=1, name="b")
        module = mx.mod.Module(
            mx.sym.LinearRegressionOutput(output, name="y"), label_names=["y_label"]
        )
        module.bind([("data", (4, 5))], [("y_label", (4, 1))])
        module.init_params(mx.init.Xavier())
        if optimizer:
            module.init_optimizer(mx.kv.create(store) if store else None, "adam")
        return module

    def train(module, steps):
        for step in steps:
            x, y = Side(kv).batch(step)
            module.forward_backward(mx.io.DataBatch([x], [y]))
            module.update()
        return {name: value.asnumpy() for name, value in module.get_params()[0].items()}

    path = folder if store == "horovod" else folder / str(kv.rank)
    saved = train(module := make(1), [0, 1])
    checkpoint.save(path, module)
    expected = train(module, [2, 3])
    checkpoint.load(path, module := make(2))
    assert_same(train(module, [2, 3]), expected)
    with pytest.raises(ValueError, match=r"Call init_optimizer\(\) first"):
        checkpoint.load(path, make(3, optimizer=False))
    export(path, folder / f"{kv.rank}.params", None)
    module.load_params(str(folder / f"{kv.rank}.params"))
    assert_same(train(module, []), saved)


class Delayed(mx.lr_scheduler.LRScheduler):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, updates):
        return self.inner(updates)


def scheduled(step=1, factor=0.5, nested=False, **settings):
    scheduler = mx.lr_scheduler.FactorScheduler(step, factor)
    return {"lr_scheduler": Delayed(scheduler) if nested else scheduler, **settings}


def set_lr_mult(net, _):
    net[0].weight.lr_mult = 0.1


@pytest.mark.parametrize(
    ("saved", "stated", "change", "message"),
    [
        (dict, lambda: {"learning_rate": 0.2}, None, "learning_rate is 0.2 here and 0.025 there"),
        (dict, lambda: {"wd": 0.1}, None, "wd is 0.1 here and 0.*The checkpoint's values apply"),
        (dict, dict, lambda _, trainer: trainer.set_learning_rate(3), "learning_rate is 3 here"),
        (scheduled, lambda: scheduled(step=7), None, "scheduler's step is 7 here and 1 there"),
        (lambda: scheduled(nested=True), lambda: scheduled(1, 0.9, True), None, "inner's factor"),
        (dict, dict, set_lr_mult, "lr_mult of '0.weight' is 0.1 here.*The script's values apply"),
        (dict, lambda: {"rescale_grad": 2}, None, "rescale_grad is 2.0 here and 1.0 there"),
        (dict, dict, lambda _, trainer: scale_losses(trainer), "loss scaling is True here"),
    ],
)
def test_other_settings_are_warned_of_and_the_same_script_is_not(
    kv, folder, saved, stated, change, message
):
    def make(settings):
        net = side.start(mlp())
        return net, side.trainer(net, "adam", settings())

    side = Side(kv)
    net, trainer = make(saved)
    side.train(net, trainer, 3)
    if not trainer.optimizer.lr_scheduler:
        trainer.set_learning_rate(0.025)
    checkpoint.save(folder, net, trainer)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        side.train(net, trainer, 2)
        checkpoint.load(folder, net, trainer)
        checkpoint.load(folder, *make(saved))
    other = make(stated)
    if change:
        change(*other)
    with pytest.warns(UserWarning, match=message):
        checkpoint.load(folder, *other)


@both_modes
def test_a_save_in_the_background_holds_the_state_of_its_call(kv, folder, sharded):
    side, net, trainer = noisy_training(kv, sharded, 1)
    side.train(net, trainer, 2)
    extra = np.zeros(3)
    saving = checkpoint.save(folder, net, trainer, extra=extra, background=True)
    extra += 1
    expected = side.train(net, trainer, [2, 3])
    saving.wait()
    assert (folder / "manifest.json").exists()
    side, *state = noisy_training(kv, sharded, 2)
    assert not checkpoint.load(folder, *state).any()
    assert_same(side.train(*state, [2, 3]), expected)


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failure_in_the_background_reaches_all_and_spoils_nothing(
    kv, folder, monkeypatch, failing
):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    side, *state = noisy_training(kv, True, 1)
    side.train(*state, 1)
    checkpoint.save(folder, *state, extra="good")
    before = sorted(folder.rglob("*"))
    with monkeypatch.context() as patch:
        if kv.rank == failing:
            patch.setattr(background.folder, "write_values", full_disk)
        checkpoint.save(folder, *state, extra="bad", background=True)
        with pytest.raises(OSError, match=r"No space|has failed"):
            checkpoint.save(folder, *state, extra="bad again", background=True)
        kv.barrier()
        assert sorted(folder.rglob("*")) == before
        assert checkpoint.load(folder, *state) == "good"
        checkpoint.save(folder, *state, extra="bad", background=True)
        background.failures()
    checkpoint.save(folder, *state, extra="next")
    assert checkpoint.load(folder, *state) == "next"


@pytest.mark.parametrize("damaged", ["rank0.bin", "manifest.json", "no manifest"])
def test_the_last_few_are_kept_and_the_one_before_is_taken(kv, folder, damaged):
    net = Side(kv).start(mlp())
    checkpoint.save(folder, net, extra=0, kvstore=kv)
    names = []
    for number in range(1, 5):
        checkpoint.save(folder, net, extra=number, kvstore=kv, keep=3, background=number % 2)
        assert checkpoint.exists(folder)
        kv.barrier()
        names += [path for path in folder.glob("data-*") if path not in names]
        kept = [checkpoint.load(path, net, kvstore=kv) for path in sorted(folder.glob("data-*"))]
        assert sorted(kept) == list(range(number + 1))[-3:]
    if kv.rank == 0 and damaged == "no manifest":
        (folder / "manifest.json").unlink()
    elif kv.rank == 0:
        (names[-1] / damaged if damaged == "rank0.bin" else folder / damaged).write_text("{")
    kv.barrier()
    sound, files = 3 if damaged == "rank0.bin" else 4, sorted(folder.rglob("*"))
    assert checkpoint.exists(folder)
    with pytest.warns(UserWarning, match=f"is loaded instead: {names[sound - 5]}"):
        assert checkpoint.load(folder, net, kvstore=kv) == sound
    assert sorted(folder.rglob("*")) == files
    for keep, count in ((None, 3), (1, 1)):
        checkpoint.save(folder, net, kvstore=kv, keep=keep)
        assert len(list(folder.glob("data-*"))) == count
        assert names[sound - 5].exists() == names[sound - 6].exists() == (count == 3)
    with pytest.raises(ValueError, match="keep must be"):
        checkpoint.save(folder, net, kvstore=kv, keep=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("frozen", [range(2), range(2, 8), range(6)], ids=str)
def test_sums_keep_their_order_whatever_is_frozen_at_the_load(folder, frozen, scatters):
    kv = kvstore_hvd.create(shared_memory=False, reduce_scatter=scatters)

    def freeze(net, step):
        net[1].weight.grad_req = net[1].bias.grad_req = "null" if step in frozen else "write"

    def train(first):
        side = Side(kv, sharded=scatters, shape=(40,))
        net = side.start(sequence(*(nn.Dense(n, "tanh", in_units=40) for n in (40, 40, 1))))
        freeze(net, 6 if first else 0)  # as in the last steps
        trainer = side.trainer(net, "adam")
        if first:
            checkpoint.load(folder, net, trainer)
        for step in range(first, 8):
            freeze(net, step)
            side.train(net, trainer, [step])
            if step == 3:
                checkpoint.save(folder, net, trainer)
        return weights(net)

    assert_close(train(0), train(4), 0)
