"""A stock Trainer gives one process's result."""

import copy
import importlib
import time
import warnings

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_close,
    assert_identical,
    both_modes,
    compare,
    mlp,
    parameter,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd

pytestmark = pytest.mark.by_horovod

UNEVEN = [5, 3, 2]
several = pytest.mark.ranks(2, 3)


@pytest.fixture
def kv(small_buckets):
    return small_buckets


@both_modes
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("steps", [1, 4])
def test_different_seeds_agree_from_the_first_step(kv, sharded, deferred, steps):
    def scenario(side):
        net = side.start(mlp(deferred))
        return side.train(net, side.trainer(net, "sgd", {"momentum": 0.9}), steps)

    compare(kv, scenario, sharded=sharded)


@pytest.mark.parametrize("name", ["horovod", " Horovod"])
def test_the_store_named_by_a_string(kv, name):
    def scenario(side):
        net = side.start(mlp(deferred=True))
        return side.train(net, side.trainer(net, kvstore=name), 3)

    compare(kv, scenario)


def test_an_averaging_store_takes_the_ranks_own_batch_size(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd", kvstore=kvstore_hvd.create(average=True))
        side.backward(net, 0)
        trainer.step(4 * len(side.ranks))
        return weights(net)

    compare(kv, scenario)


@both_modes
@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}])
def test_hybridized_graphs(kv, sharded, flags, ran_before):
    def scenario(side):
        net = side.start(mlp(deferred=True))
        net.hybridize(**flags)
        if ran_before:
            side.backward(net, 99)
        return side.train(net, side.trainer(net), 4)

    compare(kv, scenario, sharded=sharded)


@both_modes
def test_convolutions_with_validation_between_steps(kv, sharded):
    """An inference pass leaves the weights in a layout of MKLDNN's."""

    def scenario(side):
        layers = [nn.Conv2D(16, 3, activation="tanh"), nn.Conv2D(32, 3, groups=2), nn.Dense(1)]
        net = side.start(sequence(*layers))
        net.hybridize()
        net(side.batch(0)[0])
        trainer = side.trainer(net, "sgd", {"learning_rate": 0.005, "momentum": 0.9})
        for step in range(6):
            side.backward(net, step)
            if step % 2:
                net(side.batch(0)[0])
            trainer.step(sum(side.sizes))
            if side.ranks[0] == 0:
                net(side.batch(0)[0])
        return weights(net)

    compare(kv, scenario, 1e-4, sharded=sharded, shape=(16, 6, 6))


@both_modes
@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("own_count", [False, True])
def test_uneven_batches(kv, sharded, clipped, own_count):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        gradients = [p.grad() for p in net.collect_params().values()]
        own = own_count and not side.alone
        size = side.sizes[kv.rank] * kv.num_workers if own else sum(side.sizes)
        for step in range(3):
            side.backward(net, step)
            if clipped:
                trainer.allreduce_grads()
                assert gluon.utils.clip_global_norm(gradients, 0.5) > 0.5
            (trainer.update if clipped else trainer.step)(size)
        return weights(net)

    compare(kv, scenario, sharded=sharded, sizes=UNEVEN[: kv.num_workers])


@both_modes
def test_a_sum_with_no_update_is_forgotten_and_none_is_taken_twice(kv, sharded):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        for step in range(4):
            side.backward(net, step)
            trainer.allreduce_grads()
            if step != 1:
                trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario, sharded=sharded)


class Branching(gluon.Block):
    def __init__(self, in_units):
        super().__init__()
        self.trunk, self.branch = nn.Dense(1, in_units=in_units), nn.Dense(1, in_units=in_units)

    def forward(self, x, branched=False):
        return self.trunk(x) + self.branch(x) if branched else self.trunk(x)


def train_branches(side, in_units, takes_branch):
    net = side.start(Branching(in_units))
    trainer = side.trainer(net)
    if side.alone:  # a plain Trainer cannot step while a shape is deferred
        net(side.batch(0)[0], True)
    for step in range(5):
        with mx.autograd.record():
            losses = [
                (net(array(x), takes_branch(step, rank)) - array(y)) ** 2
                for rank in side.ranks
                for x, y in [side.samples(step, rank)]
            ]
        mx.autograd.backward(losses)
        trainer.step(sum(side.sizes), ignore_stale_grad=True)
        if not side.alone:
            assert_identical(side.kv, weights(net))
    return weights(net)


@both_modes
def test_a_branch_that_only_some_ranks_use(kv, sharded):
    def takes_branch(step, rank):
        return step == 0 or (step, rank) in [(1, 0), (3, kv.num_workers - 1)]

    compare(kv, lambda side: train_branches(side, 5, takes_branch), sharded=sharded)


@both_modes
@pytest.mark.parametrize("users", ["all", "last"])
def test_a_deferred_layer_first_used_in_a_later_step(kv, sharded, users):
    def takes_branch(step, rank):
        return step >= 2 and (users == "all" or rank == kv.num_workers - 1)

    compare(kv, lambda side: train_branches(side, 0, takes_branch), sharded=sharded)


def test_a_gradient_that_is_stale_on_all_ranks_is_refused(kv):
    side = Side(kv)
    net = side.start(Branching(5))
    trainer = side.trainer(net)
    with pytest.raises(UserWarning, match="ignore_stale_grad"):
        side.train(net, trainer, 1)


@several
def test_parameters_in_opposite_orders_are_never_swapped(kv):
    def scenario(side):
        names = [{} if MXNET_2 else {"prefix": name} for name in ("first_", "second_")]
        net = side.start(sequence(*(nn.Dense(5, in_units=5, **name) for name in names)))
        listed = list(net.collect_params().values())[:: -1 if side.ranks[0] else 1]
        return side.train(net, side.trainer(listed), 2)

    if MXNET_2:  # its parameters have no names of their own
        with pytest.raises(ValueError, match="different orders"):
            scenario(Side(kv))
    else:
        compare(kv, scenario)


@pytest.mark.parametrize("shared_store", [False, True])
def test_two_trainers_back_to_back_with_one_rank_late(kv, shared_store):
    def scenario(side):
        nets = [side.start(mlp(), seed) for seed in (1, 2)]
        stores = [kv, kv if shared_store else "horovod"]
        trainers = [
            side.trainer(net, "sgd", {"learning_rate": rate}, kvstore=store)
            for net, rate, store in zip(nets, (0.01, 0.003), stores)
        ]
        for step in range(200 if shared_store else 5):
            if side.ranks == [1] and step % 50 == 0:
                time.sleep(0.05)
            for net, trainer in zip(nets, trainers):
                side.backward(net, step)
                trainer.step(sum(side.sizes))
        return weights(sequence(*nets))

    compare(kv, scenario, 1e-4)


@both_modes
def test_accumulation_with_a_block_used_five_times(kv, sharded):
    def scenario(side, by_hand=False):
        repeated = nn.Dense(5, "tanh", in_units=5)
        net = side.start(sequence(*[repeated] * 5, nn.Dense(1, in_units=5)))
        params = list(dict.fromkeys(net.collect_params().values()))
        trainer = side.trainer(params, "sgd")
        for p in params:
            p.grad_req = "write" if by_hand else "add"
        for step in range(3):
            totals = [0] * len(params)
            for p in params:
                p.grad()[:] = 0
            for part in range(4):
                side.backward(net, 4 * step + part)
                totals = [total + p.grad() for total, p in zip(totals, params)]
            for total, p in zip(totals, params if by_hand else ()):
                p.grad()[:] = total
            trainer.step(4 * sum(side.sizes))
        return weights(net)

    assert_close(compare(kv, scenario, sharded=sharded), scenario(Side(kv, alone=True), True))


@both_modes
def test_freezing_and_unfreezing(kv, sharded):
    def scenario(side):
        net = side.start(mlp())

        def set_layer(index, grad_req):
            net[index].weight.grad_req = net[index].bias.grad_req = grad_req

        set_layer(0, "null")
        trainer = side.trainer(net)
        for phase, change in enumerate([(0, "null"), (0, "write"), (1, "null"), (1, "write")]):
            set_layer(*change)
            side.train(net, trainer, [2 * phase, 2 * phase + 1])
        return weights(net)

    compare(kv, scenario, sharded=sharded)


@both_modes
def test_weights_loaded_or_set_in_mid_run(kv, sharded, folder):
    def scenario(side):
        net, path = side.start(mlp()), str(folder / f"{side.alone}{kv.rank}")
        trainer = side.trainer(net)
        side.train(net, trainer, 1)
        net.save_parameters(path)
        side.train(net, trainer, [1, 2])
        net.load_parameters(path)
        side.train(net, trainer, [3])
        net[0].bias.set_data(array(np.full(7, side.ranks[0])))  # rank 0's value wins
        net[1].bias.data()[:] = 0.25
        return side.train(net, trainer, [4, 5])

    compare(kv, scenario, sharded=sharded)


def test_weights_that_only_rank_0_loads_before_training(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        if side.ranks[0] == 0:
            net[0].bias.set_data(array(np.arange(7) / 7))
        return side.train(net, trainer, 2)

    compare(kv, scenario)


@several
def test_weights_that_only_rank_0_sets_in_mid_run_are_refused_once_another_rank_has_a_gradient(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net, "sgd", {"learning_rate": 0})
    side.train(net, trainer, 2)
    if kv.rank == 0:
        net[0].bias.set_data(array(np.ones(7)))
    with pytest.raises(RuntimeError, match=r"Rank 1 took .* call kv.barrier\(\)"):
        side.train(net, trainer, 1)
    assert side.train(net, trainer, 1)["0.bias"].tolist() == [1] * 7


@both_modes
def test_schedules_multipliers_and_changing_batch_sizes(kv, sharded):
    def scenario(side):
        net = side.start(mlp())
        net[0].weight.lr_mult, net[1].bias.lr_mult, net[1].weight.wd_mult = 0.5, 2, 0
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, warmup_steps=1, base_lr=0.05)
        trainer = side.trainer(net, "sgd", {"lr_scheduler": schedule, "wd": 0.1, "momentum": 0.5})
        rates = []
        for step in range(6):
            side.sizes = [step + 1] * kv.num_workers
            side.train(net, trainer, [step])
            rates.append(trainer.learning_rate)
            net[2].weight.lr_mult = 1 / (step + 1)
        return {**weights(net), "rates": np.array(rates)}

    compare(kv, scenario, sharded=sharded)


@both_modes
def test_a_rate_of_zero_stops_the_weights(kv, sharded):
    side = Side(kv, sharded=sharded)
    net = side.start(mlp())
    trainer = side.trainer(net, "sgd")
    before = side.train(net, trainer, 2)
    trainer.set_learning_rate(0)
    assert_close(side.train(net, trainer, 2), before, 0)


@both_modes
def test_several_devices_in_a_rank(kv, sharded):
    def scenario(side):
        contexts = [mx.cpu(0)] if side.alone else [mx.cpu(1), mx.cpu(2)]
        net = side.start(mlp(), contexts=contexts)
        trainer = side.trainer(net)
        for step in range(3):
            x, y = (gluon.utils.split_and_load(part, contexts) for part in side.batch(step))
            with mx.autograd.record():
                losses = [(net(inputs) - labels) ** 2 for inputs, labels in zip(x, y)]
            mx.autograd.backward(losses)
            trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario, sharded=sharded)


@mx.init.register
class Half(mx.init.Initializer):
    def _init_weight(self, _name, values):
        values += 0.5  # MXNet's own initialisers fail on a scalar


class Affine(gluon.Block):
    """Element-wise, since MXNet has no float16 matrix product on a CPU."""

    def __init__(self, dtype="float32", shift_shape=(1,)):
        super().__init__()
        parameter(self, "weight", shape=(1, 5), dtype=dtype)
        parameter(self, "bias", shape=shift_shape, dtype=dtype, init=Half())

    def forward(self, x):
        return (x * self.weight.data()).sum(axis=1, keepdims=True) + self.bias.data()


@both_modes
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_float16_with_multi_precision(kv, sharded, optimizer):
    def scenario(side):
        net = side.start(Affine("float16"))
        trainer = side.trainer(net, optimizer, {"multi_precision": True})
        for step in range(4):
            side.backward(net, step, "float16")
            trainer.step(sum(side.sizes))
        return weights(net)

    assert compare(kv, scenario, 3e-3, sharded=sharded)["weight"].dtype == np.float16


@both_modes
def test_loss_scaling_when_one_rank_overflows(kv, sharded):
    amp = importlib.import_module("mxnet.amp" if MXNET_2 else "mxnet.contrib.amp")

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        # What amp.init_trainer does, without amp.init's rewriting of all operators.
        trainer._amp_loss_scaler = amp.loss_scaler.LossScaler()
        trainer._amp_original_scale = trainer._scale
        scales = []
        for step in range(4):
            x, y = side.batch(step)
            if step == 1 and kv.num_workers - 1 in side.ranks:
                y[0] = np.inf
            with mx.autograd.record(), amp.scale_loss((net(x) - y) ** 2, trainer) as scaled:
                mx.autograd.backward(scaled)
            trainer.step(sum(side.sizes))
            scales.append(trainer._amp_loss_scaler._next_loss_scale)
        return {**weights(net), "scales": np.array(scales)}

    assert compare(kv, scenario, sharded=sharded)["scales"].tolist() == [2**16] + [2**15] * 3


@both_modes
@pytest.mark.parametrize("mode", ["legacy_mode", "numpy_mode"])
def test_both_array_modes_and_a_scalar_parameter(kv, sharded, mode, request):
    request.getfixturevalue(mode)

    def scenario(side):
        net = side.start(Affine(shift_shape=() if mode == "numpy_mode" else (1,)))
        found = side.train(net, side.trainer(net), 3)
        assert isinstance(net.weight.grad(), mx.np.ndarray) == (mode == "numpy_mode")
        return found

    compare(kv, scenario, sharded=sharded)


@pytest.mark.first_cpu
def test_the_estimator(kv):
    from mxnet.gluon.contrib import estimator

    def scenario(side):
        net = side.start(mlp(deferred=True))
        data = gluon.data.SimpleDataset([tuple(side.batch(step)) for step in range(3)])
        loader = gluon.data.DataLoader(data, 1, batchify_fn=lambda samples: samples[0])
        # The Estimator steps by its own batch size, so the store has to average.
        trainer = side.trainer(net, "sgd", kvstore=kvstore_hvd.create(average=True))
        metric = (gluon.metric if MXNET_2 else mx.metric).MAE()
        estimator.Estimator(net, gluon.loss.L2Loss(), metric, trainer=trainer).fit(loader, epochs=2)
        return weights(net)

    compare(kv, scenario)


def test_a_copy_of_the_model_is_independent(kv):
    side = Side(kv)
    net = side.start(Affine())
    trainer = side.trainer(net)
    before = side.train(net, trainer, 1)
    twin = copy.deepcopy(net)
    side.train(net, trainer, 1)
    assert_close(weights(twin), before, 0)


def test_a_trainer_on_another_store_trains_alone_and_says_so(kv):
    side = Side(kv)
    net = side.start(mlp())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = side.train(net, gluon.Trainer(net.collect_params(), "sgd"), 1)
    told = [one for one in caught if "This Trainer has kvstore='device'" in str(one.message)]
    assert [one.filename for one in told] == [__file__] * (kv.num_workers > 1)
    assert len(set(kv.allgather_object(found["0.weight"].tobytes()))) == kv.num_workers
