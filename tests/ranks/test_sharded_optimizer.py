import mxnet as mx
import numpy as np
import pytest
from kit import Side, assert_close, assert_identical, both_modes, compare, mlp, sequence
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd.comm.library import horovod
from kvstore_hvd.optim.state import map_state

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo]

BUILT_IN = sorted(
    name
    for name, kind in mx.optimizer.Optimizer.opt_registry.items()
    if kind.__module__.startswith("mxnet.optimizer") and name != "sgld"
)
SETTINGS = {
    **{name: {"momentum": 0.8} for name in ("sgd", "nag", "signum", "lars", "lbsgd", "ccsgd")},
    "rmsprop": {"centered": True},
    "groupadagrad": {"wd": 0},
    "test": {"rescale_grad": 0.01},  # 1.9's climbs the gradient
}
several = pytest.mark.ranks(2, 3)


@pytest.fixture
def kv(small_buckets):
    return small_buckets


def matrices():
    """GroupAdaGrad takes nothing else."""
    sizes = [(5, 7), (7, 11), (11, 1)]
    return sequence(*(nn.Dense(out, "tanh", False, in_units=into) for into, out in sizes))


@several
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.under_gloo(False)
def test_every_built_in_optimizer(kv, name, folder):
    """With a checkpoint in the middle, from which a new model and Trainer go on."""

    def scenario(side):
        def start(seed):
            # LBSGD depends on the order of the names, in which dense10 would precede dense9.
            with mx.name.NameManager():
                net = side.start(matrices() if name == "groupadagrad" else mlp(), seed)
            net[0].weight.lr_mult, net[1].weight.wd_mult = 0.5, 0
            schedule = mx.lr_scheduler.FactorScheduler(1, 0.9)
            settings = {"wd": 0.01, "lr_scheduler": schedule, **SETTINGS.get(name, {})}
            return net, side.trainer(net, name, settings)

        net, trainer = start(0)
        side.train(net, trainer, 2)
        if not side.alone:
            kvstore_hvd.checkpoint.save(folder, net, trainer)
            net, trainer = start(1)
            kvstore_hvd.checkpoint.load(folder, net, trainer)
        return side.train(net, trainer, [2, 3])

    compare(kv, scenario, 3e-5, sharded=True)


@both_modes
def test_a_random_optimizer_keeps_the_replicas_identical(kv, sharded):
    side = Side(kv, sharded=sharded)
    net = side.start(mlp())
    trainer = side.trainer(net, "sgld")
    first, second = side.train(net, trainer, 1), side.train(net, trainer, 1)
    assert_identical(kv, second)
    assert not np.allclose(first["0.weight"], second["0.weight"])


class Normalised(mx.optimizer.SGD):
    """A user's subclass that looks element-wise by its base, but is not."""

    def update_multi_precision(self, index, weight, grad, state):
        for one in grad if isinstance(grad, (list, tuple)) else [grad]:
            one /= one.norm()
        super().update_multi_precision(index, weight, grad, state)


class Forgetful(Normalised):
    """It keeps state in itself, so it must see every tensor."""

    def update_multi_precision(self, index, weight, grad, state):
        self.lr *= 0.97
        super().update_multi_precision(index, weight, grad, state)


class Together(mx.optimizer.SGD):
    """It scales the gradients that it is given in one call by their common norm."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.aggregate_num = 4

    def update_multi_precision(self, index, weight, grad, state):
        norm = sum(one.norm().asscalar() for one in grad)
        super().update_multi_precision(index, weight, [one / norm for one in grad], state)


@several
@pytest.mark.filterwarnings("ignore:(Forgetful|Together) keeps state")
@pytest.mark.parametrize("kind", [Normalised, Forgetful, Together])
def test_a_users_subclass(kv, kind):
    def scenario(side):
        net = side.start(mlp())
        return side.train(net, side.trainer(net, kind(learning_rate=0.1, momentum=0.9)), 4)

    compare(kv, scenario, sharded=True)


@several
@pytest.mark.parametrize("scatter", [False, True])
def test_gradients_by_allreduce_and_by_reduce_scatter(scatter, capfd):
    kv = kvstore_hvd.create(bucket_bytes=256, reduce_scatter=scatter, log=True)

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        side.train(net, trainer, 3)
        side.backward(net, 3)
        trainer.allreduce_grads()
        whole = {"gradient": net[1].weight.grad().asnumpy()}
        trainer.update(sum(side.sizes))
        return {**whole, **side.train(net, trainer, [4])}

    try:
        compare(kv, scenario, sharded=True)
    finally:
        kvstore_hvd.create(log=False)
    log = capfd.readouterr().err
    assert (".scatter (" in log) == scatter
    # Under Gloo, parts this small travel as an allreduce.
    assert ("(reducescatter, " in log) == (scatter and horovod().mpi_enabled())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("length", "by_gloo"), [(65_534, False), (65_536, True), (65_537, False)])
def test_gloo_scatters_only_equal_parts_of_128_kib_or_more(length, by_gloo, capfd):
    try:
        kvstore_hvd.create(log=True).reducescatter(mx.nd.ones(length))
    finally:
        kvstore_hvd.create(log=False)
    scattered = "reducescatter (message, " if horovod().mpi_enabled() else "(reducescatter, "
    assert (scattered in capfd.readouterr().err) == (by_gloo or horovod().mpi_enabled())


@several
@pytest.mark.parametrize(("name", "sizes"), [("adam", [300, 2, 1]), ("lamb", [30] * 7)])
def test_each_rank_holds_its_share_of_the_state(name, sizes):
    kv = kvstore_hvd.create(bucket_bytes=256, shared_memory=False)
    side = Side(kv, sharded=True, shape=(sizes[0],))
    net = side.start(sequence(*(nn.Dense(size) for size in sizes[1:])))
    trainer = side.trainer(net, name)
    total = 2 * sum(weight.size for weight in side.train(net, trainer, 1).values())
    held = []
    update = trainer._horovod_replica.update
    map_state(
        lambda array: held.append(array.size), [shard.state for shard in update.state.shards()]
    )
    assert not update.state.common()
    assert sum(held) == pytest.approx(total / kv.num_workers, rel=0.05)


def start(side, seed, context=None):
    net = side.start(mlp(), seed, context)
    schedule = mx.lr_scheduler.MultiFactorScheduler([4], 0.1)
    return net, side.trainer(net, "adam", {"lr_scheduler": schedule})


@both_modes
@pytest.mark.parametrize("resumed_as", ["replicated", "sharded", "plain"])
@pytest.mark.under_gloo(False)
def test_a_states_file_resumes_in_any_mode(kv, sharded, resumed_as, folder):
    side, alone = Side(kv, sharded=sharded), Side(kv, alone=True)
    net, trainer = start(side, 0)
    side.train(net, trainer, 3)
    trainer.save_states(folder / "states")
    net.save_parameters(str(folder / f"weights{kv.rank}"))
    kv.barrier()
    assert b"kvstore_hvd" not in (folder / "states").read_bytes()

    later = alone if resumed_as == "plain" else Side(kv, sharded=resumed_as == "sharded")
    context = mx.cpu(0 if later.alone else kv.rank)
    net, trainer = start(later, 1, context)
    net.load_parameters(str(folder / f"weights{kv.rank}"), context)
    only_rank_0_has_it = "states" if later.ranks[0] == 0 else "elsewhere"
    trainer.load_states(str(folder / only_rank_0_has_it))
    with context:
        found = later.train(net, trainer, [3, 4, 5])
    assert trainer.learning_rate == pytest.approx(0.005)
    assert_close(found, alone.train(*start(alone, 0), 6))


def test_a_plain_trainers_states_file_resumes_sharded(kv, folder):
    def scenario(side):
        alone = Side(kv, alone=True)
        net, trainer = start(alone, 0)
        alone.train(net, trainer, 3)
        trainer.save_states(str(folder / str(kv.rank)))
        trainer = side.trainer(net)
        trainer.load_states(str(folder / str(kv.rank)))
        return side.train(net, trainer, [3, 4, 5])

    compare(kv, scenario, sharded=True)


def test_rank_0_alone_saves_replicated_states(kv, folder):
    side = Side(kv)
    net, trainer = start(side, 0)
    side.train(net, trainer, 1)
    if kv.rank == 0:
        trainer.save_states(folder / "states")
    side.train(net, trainer, 1)
    assert [file.name for file in folder.iterdir()] == ["states"]


@several
def test_rank_0_alone_cannot_save_sharded_states(kv, folder):
    side = Side(kv, sharded=True)
    net, trainer = start(side, 0)
    side.train(net, trainer, 1)
    with pytest.raises(RuntimeError, match="sharded, so all ranks must call it"):
        trainer.save_states(folder / "states") if kv.rank == 0 else kv.barrier()
    assert not list(folder.iterdir())


def test_a_bad_states_file_is_refused_on_all_ranks(kv, folder):
    _, trainer = start(Side(kv, sharded=True), 0)
    with pytest.raises(FileNotFoundError, match="missing"):
        trainer.load_states(folder / "missing")
    (folder / f"cut{kv.rank}").write_bytes(b"\x80\x04")
    with pytest.raises(ValueError, match="cut0 is not a whole optimizer states file"):
        trainer.load_states(folder / f"cut{kv.rank}")
