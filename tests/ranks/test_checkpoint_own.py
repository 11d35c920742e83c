"""A checkpoint keeps what is a rank's own: statistics, gradients, heads and any attribute."""

import collections
import dataclasses
import enum
import itertools
import logging
import random
import threading

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    SparseEmbedding,
    amp,
    array,
    assert_close,
    mlp,
    only_mxnet_1,
    parameters,
    scale_losses,
    sequence,
    weights,
)
from models import assert_parts_close, sentences
from mxnet.gluon import nn
from test_meshes import Plain, Spread
from test_resume import assert_same

import kvstore_hvd
from kvstore_hvd import checkpoint
from kvstore_hvd.checkpoint.export import export
from kvstore_hvd.nn import ShardedEmbedding
from kvstore_hvd.params.provenance import history

pytestmark = [pytest.mark.ranks(3), pytest.mark.once]


def normalised(side, seed, contexts=None):
    net = side.start(sequence(nn.Dense(4), nn.BatchNorm(), nn.Dense(1)), seed, contexts)
    return net, side.trainer(net)


@pytest.mark.first_cpu
def test_running_statistics_come_back_to_each_rank_and_device_and_are_averaged_elsewhere(
    kv, folder
):
    side, contexts = Side(kv), [mx.cpu(0), mx.cpu(1)]

    def train(net, trainer, steps):
        for step in steps:
            with mx.autograd.record():
                batches = [side.batch(2 * step + n)[0].copyto(c) for n, c in enumerate(contexts)]
                losses = [net(x) ** 2 for x in batches]
            mx.autograd.backward(losses)
            trainer.step(24)
        return {name: [a.asnumpy() for a in p.list_data()] for name, p in parameters(net).items()}

    state = normalised(side, 0, contexts)
    means = np.concatenate(kv.allgather_object(train(*state, [0, 1])["1.running_mean"]))
    assert len(np.unique(means, axis=0)) == 6
    checkpoint.save(folder, *state)
    expected = train(*state, [2])
    checkpoint.load(folder, *(state := normalised(side, 1, contexts)))
    assert_same(train(*state, [2]), expected)

    net, trainer = normalised(Side(kv, alone=True), 2)
    checkpoint.load(folder, net, trainer)
    assert_close({"mean": weights(net)["1.running_mean"]}, {"mean": means.mean(0)})
    export(folder, folder / str(kv.rank), None)
    (exported := normalised(Side(kv, alone=True), 3)[0]).load_parameters(str(folder / str(kv.rank)))
    assert_same(weights(exported), weights(net))


@pytest.mark.parametrize("background", [False, True])
def test_a_head_of_each_ranks_own_with_its_own_trainer(kv, folder, background):
    side = Side(kv)

    def start(seed):
        nets = {
            "body": side.start(mlp(), seed),
            "head": side.start(nn.Dense(2 + kv.rank // 2), seed),
        }
        local = Side(kv, alone=True).trainer(nets["head"], settings={"wd": kv.rank / 10})
        return nets, [side.trainer(nets["body"]), local]

    def train(nets, trainers, steps):
        for step in steps:
            side.backward(both := sequence(*nets.values()), step)
            trainers[0].step(12)
            if step >= 2 * (kv.rank == 0):  # rank 0's has no state yet at the save
                trainers[1].step(4)
        return weights(both)

    train(*(state := start(0)), [0, 1])
    checkpoint.save(folder, *state, background=background)
    expected = train(*state, [2, 3])
    checkpoint.load(folder, *(state := start(1)))
    assert_same(train(*state, [2, 3]), expected)
    with pytest.raises(
        ValueError, match=r"'head/weight', which no store trained, differed.*3 ranks"
    ):
        checkpoint.load(folder, start(2)[0])
    with pytest.raises(ValueError, match="Each rank had its own 'head/weight'"):
        export(folder, folder / "head", "head")
    checkpoint.load(folder, {"body": state[0]["body"]})


def test_replicas_that_differ_are_not_saved_unless_an_edit_is_on_its_way(kv, folder):
    side = Side(kv)
    net = side.start(mlp())
    side.train(net, trainer := side.trainer(net), 1)
    if kv.rank == 1:
        net[1].bias.data()[3] += 1
    with pytest.raises(RuntimeError, match=r"'1.bias' on rank 1 differs from rank 0's"):
        checkpoint.save(folder / "run", net, trainer)
    assert not list(folder.iterdir())
    if kv.rank == 2:
        net[1].bias.set_data(array([7] * 11))
    checkpoint.save(folder / "run", net, trainer)
    checkpoint.load(folder / "run", net, trainer)
    assert (net[1].bias.data().asnumpy() == 7).all()


def dense(kv, side, seed):
    return side.start(mlp(), seed)


def with_shards(kv, side, seed):
    net = mlp()
    if not side.alone:
        kvstore_hvd.shard_parameters(net, kv)
    return side.start(net, seed)


class Looking(mx.gluon.Block):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return self.table(array(abs(x.asnumpy()[:, 0] * 9) % 23, "int32"))


def sparse(kv, side, seed):
    return side.start(Looking(SparseEmbedding(23, 2)), seed)


def table(kv, side, seed):
    return side.start(Looking(ShardedEmbedding(23, 2, kvstore=None if side.alone else kv)), seed)


# Before and after the save: b is a backward pass, a is allreduce_grads, and s is a step.
@pytest.mark.parametrize(
    ("make", "request_", "before", "after", "options"),
    [
        (dense, "add", "bsb", "bs", {}),
        (dense, "add", "ba", "bs", {}),
        (dense, "add", "bs", "bs", {"average": True}),
        (dense, "add", "bab", "s", {"average": True}),
        (dense, "add", "bsbs", "bs", {"reduce_scatter": True, "shared_memory": False}),
        (dense, "write", "bsb", "sbs", {}),
        (dense, "write", "ba", "s", {}),
        (sparse, "write", "bsb", "s", {}),
        (sparse, "write", "ba", "s", {}),
        (with_shards, "add", "bsb", "bs", {}),
        (with_shards, "write", "b", "s", {}),
        (table, "add", "bsba", "bs", {}),
        (table, "write", "bs", "bs", {}),
    ],
)
def test_gradients_that_a_later_step_uses(folder, make, request_, before, after, options):
    kv = kvstore_hvd.create(**options)
    side, alone = Side(kv, sharded="reduce_scatter" in options), Side(kv, alone=True)

    history.has_sums = False  # as in a new process, whose backward passes are not traced

    def start(side, seed):
        net = make(kv, side, seed)
        for parameter in parameters(net).values():
            parameter.grad_req = request_
        return net, side.trainer(net, "sgd", {"momentum": 0.9, "learning_rate": 0.01})

    def run(side, net, trainer, actions, first):
        averaged = side.alone and "average" in options
        for number, action in enumerate(actions, first):
            if action == "b":
                x, y = side.batch(number)
                with mx.autograd.record():
                    loss = (net(x) - y) ** 2 / (3 if averaged else 1)
                loss.backward()
            else:
                trainer.allreduce_grads() if action == "a" else trainer.step(12)

    def finish(side, net, trainer):
        run(side, net, trainer, after, 10)
        return weights(net)

    run(side, *(state := start(side, 0)), before, 0)
    checkpoint.save(folder / "ranks", *state)
    expected = finish(side, *state)
    for loaded in (start(side, 1), state):
        checkpoint.load(folder / "ranks", *loaded)
        assert_same(finish(side, *loaded), expected)
    checkpoint.load(folder / "ranks", *(state := start(alone, 2)))
    checkpoint.save(folder / str(kv.rank), *state)
    assert_close(finish(alone, *state), expected)
    checkpoint.load(folder / "0", *(state := start(side, 3)))
    assert_close(finish(side, *state), expected)


def test_a_tables_rows_that_are_still_on_their_way_are_refused(kv, folder):
    side = Side(kv)
    net = table(kv, side, 0)
    trainer = side.trainer(net)
    side.backward(net, 0)
    with pytest.raises(RuntimeError, match=r"Call trainer.allreduce_grads\(\) before the save"):
        checkpoint.save(folder, net, trainer)


def test_a_scaled_gradient_keeps_its_scale(kv, folder):
    def start(seed):
        net = Side(kv).start(mlp(), seed)
        scale_losses(trainer := Side(kv).trainer(net, "sgd"))
        return net, trainer

    net, trainer = start(0)
    with mx.autograd.record(), amp.scale_loss(net(Side(kv).batch(0)[0]), trainer) as loss:
        loss.backward()
    checkpoint.save(folder, net, trainer)
    checkpoint.load(folder, *(resumed := start(1)))
    for one in (trainer, resumed[1]):
        one.step(12)
    assert_same(weights(resumed[0]), weights(net))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sizes", [(2, 1, 2), (1, 2, 2)])
def test_a_pipeline_with_a_tied_weight_in_mid_accumulation(sizes, folder):
    def finish(run):
        run.model.forward_backward(*sentences(1, run.ranks), accumulate=True)
        run.trainer.step(14)
        return {name: p.data().asnumpy() for name, p in parameters(run.model).items()}

    stopped, resumed, plain = Spread(sizes), Spread(sizes, 9), Plain(sizes[0], 9)
    stopped.backward(0)
    checkpoint.save(folder, stopped.model, stopped.trainer)
    checkpoint.load(folder, resumed.model, resumed.trainer)
    assert_same(finish(resumed), finish(stopped))
    for parameter in plain.unique():
        parameter.grad_req = "add"
    checkpoint.load(folder, plain.model, plain.trainer)
    plain.backward(1)
    plain.trainer.step(14)
    assert_parts_close(stopped.model, plain.model, "data")


@only_mxnet_1
@pytest.mark.parametrize("request_", ["write", "add"])
def test_a_module_between_its_backward_pass_and_its_update(kv, folder, request_):
    def start():
        hidden = mx.sym.BatchNorm(mx.sym.var("data"), name="n")
        output = mx.sym.FullyConnected(hidden, num_hidden=1, name="a")
        module = mx.mod.Module(mx.sym.MakeLoss(output**2), label_names=[])
        module.bind([("data", (4, 5))], grad_req=request_)
        module.init_params(mx.init.Xavier())
        module.init_optimizer(kv)
        return module

    def run(module, steps):
        for step in steps:
            if step:
                module.update()
            module.forward_backward(mx.io.DataBatch(Side(kv).batch(step)[:1]))
        module.update()
        mx.nd.waitall()  # get_params does not wait for the backward pass's write to the statistics
        return {k: v.asnumpy() for part in module.get_params() for k, v in part.items()}

    run(module := start(), [0])
    module.forward_backward(mx.io.DataBatch(Side(kv).batch(5)[:1]))
    checkpoint.save(folder, module)
    checkpoint.load(folder, resumed := start())
    assert_same(run(resumed, [1]), run(module, [1]))


class Phase(enum.Enum):
    WARM, COOL = 1, 2


@dataclasses.dataclass
class Tracker:
    total: float
    owner: object


class Slotted:
    __slots__ = ("count",)


Pair = collections.namedtuple("Pair", "first second")


class Wandering(mx.lr_scheduler.LRScheduler):
    """Each attribute enters the rate."""

    def __init__(self, seed, shared):
        super().__init__()
        self.log, self.lock, self.shape = logging.getLogger("rate"), threading.Lock(), lambda x: x
        self.generators = random.Random(seed), np.random.RandomState(seed), np.random.default_rng(1)
        self.recent, self.seen = collections.deque(maxlen=2), set()
        self.counts, self.tally = collections.defaultdict(int), collections.Counter()
        self.ticks, self.cycle = itertools.count(), itertools.cycle([1, 2, 3, 5])
        self.shared, self.moments, self.single = shared, np.zeros(2), np.float32(1)
        self.lr_scheduler = mx.lr_scheduler.FactorScheduler(1, 0.9)
        self.tracker, self.slotted, self.phase, self.rule = None, Slotted(), Phase.WARM, self.rise
        self.slotted.count, self.on_device, self.updates = 0, mx.nd.zeros(1), 0

    def rise(self):
        return 1

    def fall(self):
        return 2

    def __call__(self, updates):
        if updates != self.updates:
            self.updates, self.phase, self.rule = updates, Phase.COOL, self.rule
            self.tracker = self.tracker or Tracker(0, self)
            draw = (
                sum(one.random() for one in self.generators) + next(self.ticks) + next(self.cycle)
            )
            draw += sum(self.recent) + len(self.seen) + self.counts["a"] + self.tally["a"]
            draw += (
                self.moments.sum() + self.slotted.count + self.on_device.asscalar() + self.rule()
            )
            draw += self.tracker.owner.tracker.total + sum(pair.first for pair in self.shared)
            self.single *= np.float32(1.1)
            self.rate = self.shape(self.lr_scheduler(updates)) * (1 + np.sin(draw + self.single))
            self.recent.append(draw), self.seen.add(updates), self.tally.update("a")
            self.counts["a"] += 1
            self.moments += self.phase.value
            self.slotted.count += 1
            self.on_device += 1
            self.tracker.total += 1
            self.rule = self.fall
        return self.rate if updates else self.base_lr


def test_any_attribute_of_a_scheduler(kv, folder):
    side = Side(kv)

    def start(seed):
        net, shared = side.start(mlp(), seed), []
        return shared, net, side.trainer(net, "sgd", {"lr_scheduler": Wandering(seed, shared)})

    def train(shared, net, trainer, steps):
        for step in steps:
            shared.append(Pair(step, b"x"))
            side.train(net, trainer, [step])
        return weights(net)

    train(*(state := start(0)), [0, 1, 2])
    checkpoint.save(folder, *state[1:])
    expected = train(*state, [3, 4])
    checkpoint.load(folder, *(state := start(1))[1:])
    assert_same(train(*state, [3, 4]), expected)
    assert state[0] == [Pair(step, b"x") for step in range(5)]

    state[2].optimizer.source = (number for number in range(3))
    with pytest.raises(TypeError, match=r"cannot hold the generator in optimizer\.source"):
        checkpoint.save(folder, *state[1:])


def test_an_optimizers_attribute_may_be_each_ranks_own(kv, folder):
    side = Side(kv)
    net = side.start(mlp())
    trainer, other = side.trainer(net), Side(kv, alone=True).trainer(side.start(plain := mlp()))
    trainer.optimizer.notes = {"rank": kv.rank}
    checkpoint.save(folder, net, trainer)
    checkpoint.load(folder, net, trainer := side.trainer(net))
    assert trainer.optimizer.notes == {"rank": kv.rank}
    with pytest.raises(ValueError, match="the optimizer's notes differed between the ranks"):
        checkpoint.load(folder, plain, other)


def test_a_multiplier_that_training_has_changed(kv, folder, recwarn):
    def start():
        net = Side(kv).start(mlp())
        trainer = Side(kv).trainer(net)
        net[0].weight.lr_mult = 0
        return net, trainer

    Side(kv).train(*(state := start()), 1)
    state[0][0].weight.lr_mult = 0.5
    for _ in range(2):
        checkpoint.save(folder, *state)
        checkpoint.load(folder, *(state := start()))
        assert Side(kv).train(*state, 1)
        assert state[0][0].weight.lr_mult == 0.5
    assert not [warning for warning in recwarn if "settings" in str(warning.message)]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_a_block_holds_goes_on(kv, folder, make):
    def build():
        side = Side(kv)
        net = side.start(mlp())
        net[1].noise = make(kv.rank)
        return side, net, side.trainer(net)

    side, net, trainer = build()
    side.train(net, trainer, 1)
    first = net[1].noise.random()
    checkpoint.save(folder / "run", net, trainer)
    _, resumed, trainer = build()
    checkpoint.load(folder / "run", resumed, trainer)
    assert first != resumed[1].noise.random() == net[1].noise.random()


def test_each_rank_gets_its_own_extra_or_else_rank_0s(kv, folder):
    net = Side(kv).start(mlp())
    extras = [(0, np.arange(2)), (1, np.arange(3), np.ones(1)), None]
    checkpoint.save(folder, net, extra=extras[kv.rank], kvstore=kv)
    assert repr(checkpoint.load(folder, net, kvstore=kv)) == repr(extras[kv.rank] or extras[0])
    checkpoint.save(folder / "alike", net, extra=np.full(2, kv.rank), kvstore=kv)
    assert checkpoint.load(folder / "alike", net, kvstore=kv).tolist() == [kv.rank] * 2

    same_weights = Side(kv, alone=True).start(mlp())
    checkpoint.save(folder, same_weights, extra=extras[kv.rank], kvstore=kv)
    assert repr(checkpoint.load(folder, net)) == repr(extras[0])  # as one process
