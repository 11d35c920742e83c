"""What else MXNet's Trainer accepts."""

import copy
import gc
import pickle
import time
import weakref

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_close,
    both_modes,
    compare,
    mlp,
    parameters,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

pytestmark = pytest.mark.by_horovod


@pytest.fixture
def kv(small_buckets):
    return small_buckets


def clip(trainer):
    gluon.utils.clip_global_norm([p.grad() for p in trainer._params], 0.5)


class OwnStep(gluon.Trainer):
    def step(self, batch_size, ignore_stale_grad=False):
        self.allreduce_grads()
        clip(self)
        self.update(batch_size, ignore_stale_grad)


class OwnPrivateStep(gluon.Trainer):
    def step(self, batch_size, ignore_stale_grad=False):
        self._optimizer.rescale_grad = self._scale / batch_size
        self._init_kvstore()
        self._allreduce_grads()
        self._update(ignore_stale_grad)


class ClipsAfterTheSum(gluon.Trainer):
    def _allreduce_grads(self):
        super()._allreduce_grads()
        clip(self)


class ClipsBeforeTheUpdate(gluon.Trainer):
    def _update(self, ignore_stale_grad=False):
        clip(self)
        super()._update(ignore_stale_grad)


class OwnUpdate(gluon.Trainer):
    def _update(self, ignore_stale_grad=False):
        if not self._update_on_kvstore:
            for key, p in enumerate(self._params):
                if p.data()._fresh_grad:
                    self._updaters[0](key, p.grad(), p.data())
                    p.data()._fresh_grad = False


class OwnSum(gluon.Trainer):
    def _allreduce_grads(self):
        for key, p in enumerate(self._params if self._kvstore else ()):
            self._kvstore.pushpull(key, p.list_grad())


class SumsByHorovod(gluon.Trainer):
    def _allreduce_grads(self):
        if self._kvstore:
            hvd.grouped_allreduce_([p.grad() for p in self._params[1:]], name="own", op=hvd.Sum)
            hvd.allreduce_(self._params[0].grad(), name="first", op=hvd.Sum)


class NoSum(gluon.Trainer):
    def _allreduce_grads(self):
        pass


class OwnScale(gluon.Trainer):
    def _check_and_rescale_grad(self, scale):
        self._optimizer.rescale_grad = scale / 3


@both_modes
@pytest.mark.filterwarnings("ignore:.* has its own")
@pytest.mark.parametrize(
    "kind",
    [
        *(OwnStep, OwnPrivateStep, ClipsAfterTheSum, ClipsBeforeTheUpdate),
        *(OwnUpdate, OwnSum, SumsByHorovod, NoSum, OwnScale),
    ],
)
def test_a_subclass_that_replaces_part_of_the_step(kv, sharded, kind):
    def scenario(side):
        net = side.start(mlp())
        store = (None, None, None) if side.alone else (kv, None, sharded)
        trainer = kind(net.collect_params(), "sgd", {"momentum": 0.9}, *store)
        for step in range(3):
            side.backward(net, step)
            trainer.step(sum(side.sizes) if side.alone else side.sizes[kv.rank] * kv.num_workers)
        return weights(net)

    compare(kv, scenario, sharded=sharded, sizes=[5, 3, 2][: kv.num_workers])


@both_modes
def test_trainers_that_take_turns_on_the_same_parameters(kv, sharded):
    def scenario(side):
        net = side.start(mlp(deferred=True))
        whole, newer = side.trainer(net, "sgd", {"momentum": 0.9}), side.trainer(net)
        last_layer = side.trainer(net[2], "rmsprop")
        for step, trainer in enumerate([whole, newer, last_layer, whole, whole, newer]):
            side.backward(net, step)
            if step == 4:
                newer.allreduce_grads()
            trainer.step(sum(side.sizes))
            net[0].bias.set_data(net[0].bias.data() * (0.5 + side.ranks[0]))
        return side.train(net, whole, [6])

    compare(kv, scenario, 1e-4, sharded=sharded)


@pytest.mark.parametrize("kind", [int, np.float32, lambda count: mx.nd.array([count])])
def test_batch_sizes_of_zero_and_of_any_class(kv, kind):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        side.backward(net, 0)
        last = kv.rank == kv.num_workers - 1
        trainer.step(9 if side.alone else kind(9 * kv.num_workers * last))
        side.backward(net, 1)
        with pytest.raises(ZeroDivisionError):
            trainer.step(0)
        return weights(net)

    compare(kv, scenario)


@both_modes
def test_new_values_and_new_devices_in_mid_run(kv, sharded):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        side.train(net, trainer, 2)
        mx.random.seed(50 + side.ranks[0])
        net[1].initialize(mx.init.Xavier(), force_reinit=True)
        side.train(net, trainer, [2])
        for dtype in ("float64", "float32"):
            net.cast(dtype)
        side.train(net, trainer, [3])
        with mx.cpu(1 + side.ranks[0]) as context:
            for parameter in parameters(net).values():
                parameter.reset_ctx(context)
            return side.train(net, trainer, [4, 5])

    compare(kv, scenario, sharded=sharded)


@both_modes
def test_a_cast_between_steps(kv, sharded):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        for step, dtype in enumerate(["float32", "float64", "float64", "float32"]):
            net.cast(dtype)
            side.backward(net, step, dtype)
            trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario, sharded=sharded)


def test_a_parameter_that_is_listed_twice(kv):
    def scenario(side):
        net = side.start(mlp())
        listed = [*parameters(net).values(), net[0].weight]
        return side.train(net, side.trainer(listed), 3, ignore_stale_grad=True)

    compare(kv, scenario)


@both_modes
@pytest.mark.skipif(MXNET_2, reason="MXNet 2 cannot pickle a Parameter that has a Trainer")
def test_a_pickled_model_is_mxnets_own(kv, sharded):
    side = Side(kv, sharded=sharded)
    net = side.start(nn.Dense(1, in_units=5))
    trained = side.train(net, side.trainer(net), 2)
    data = pickle.dumps(net)
    assert b"kvstore_hvd" not in data
    assert_close(weights(pickle.loads(data)), trained, 0)


@pytest.mark.ranks(2, 3)
@pytest.mark.skipif(MXNET_2, reason="MXNet 2's copies keep the original's Trainer")
@pytest.mark.first_cpu
def test_a_copied_trainer_trains_on_with_the_other_ranks(kv):
    def scenario(side):
        net = side.start(nn.Dense(1, in_units=5))
        trainer = side.trainer(net)
        side.train(net, trainer, 2)
        net, trainer = copy.deepcopy((net, trainer))
        trainer.optimizer.param_dict = {}
        for parameter in parameters(net).values():
            parameter.reset_ctx(mx.cpu())  # a copy is not marked for autograd
        return side.train(net, trainer, [2, 3])

    compare(kv, scenario)
    with pytest.raises(RuntimeError, match="copy of a sharded one"):
        scenario(Side(kv, sharded=True))


def test_nothing_keeps_a_dropped_trainer_or_its_model(kv):
    side = Side(kv, sharded=True)
    net = side.start(sequence(nn.Dense(3), nn.Dense(1)))
    trainer = side.trainer(net)
    side.train(net, trainer, 2)
    kept = [weakref.ref(one) for one in (trainer, trainer._horovod_replica, net[0].weight)]
    del net, trainer
    for _ in range(20):  # the watchdog's thread holds this thread's frames now and then
        gc.collect()
        if all(reference() is None for reference in kept):
            break
        time.sleep(0.05)
    assert [reference() for reference in kept] == [None] * 3


@both_modes
@pytest.mark.usefixtures("legacy_mode")
def test_a_sparse_weight_with_a_dense_gradient(kv, sharded):
    def scenario(side):
        stype = "default" if side.alone else "row_sparse"  # MXNet's own Trainer refuses it
        table = gluon.Parameter("table", shape=(5, 1), stype=stype, init=mx.init.One())
        shift = gluon.Parameter("shift", shape=(1,), init=mx.init.One())
        for parameter in table, shift:
            parameter.initialize()
        trainer = side.trainer([table, shift], "sgd")
        read = table.data if side.alone else lambda: table.row_sparse_data(mx.nd.arange(5))
        for x, y in map(side.batch, range(3)):
            rows = read()
            with mx.autograd.record():
                loss = (mx.nd.dot(x, rows) + shift.data() - y) ** 2
            loss.backward()
            trainer.step(sum(side.sizes))
        return {"table": read().asnumpy()}

    compare(kv, scenario, sharded=sharded)


def test_an_edit_before_another_layers_shape_is_known(kv):
    def scenario(side):
        net = side.start(sequence(gluon.nn.Dense(3), gluon.nn.Dense(1, in_units=3)))
        trainer = side.trainer(net)
        net[1].weight.set_data(array(np.full((1, 3), 1 + side.ranks[0])))
        return side.train(net, trainer, 2)

    compare(kv, scenario)
