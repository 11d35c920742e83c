"""No rank drifts without a word."""

import contextlib
import ctypes
import gc

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, Side, array, assert_identical, both_modes, compare, mlp, sequence, weights
from mxnet import gluon

import kvstore_hvd

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.by_horovod, pytest.mark.under_gloo]


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("ftrl", "lamda1", 0.5), ("sgd", "momentum", 0.5), ("adam", "clip_gradient", 0.1)],
)
def test_a_setting_that_changes_on_one_rank(kv, name, setting, value):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net, name)
    side.train(net, trainer, 1)
    if kv.rank == 1:
        setattr(trainer.optimizer, setting, value)
    with pytest.raises(ValueError, match=f"step 2 .*: {setting} is .* and {value} on rank 1"):
        side.train(net, trainer, 1)


class Halving(mx.optimizer.SGD):
    def _get_lrs(self, indices):
        return [rate / self.divisor for rate in super()._get_lrs(indices)]


def test_a_subclasss_own_attribute_may_differ_unless_it_changes_the_result(kv):
    side = Side(kv)
    net, optimizer = side.start(mlp()), Halving(learning_rate=0.1)
    optimizer.divisor, optimizer.label = 2, kv.rank
    trainer = side.trainer(net._collect_params_with_prefix(), optimizer)
    assert_identical(kv, side.train(net, trainer, 3))
    optimizer.divisor += kv.rank
    with pytest.raises(RuntimeError, match="drifted apart"):
        side.train(net, trainer, 3)

    side = Side(kv, sharded=True)
    net = side.start(mlp())
    with pytest.raises(ValueError, match="divisor is 2 on rank 0 and 3 on rank 1"):
        side.train(net, side.trainer(net, optimizer), 1)


@both_modes
def test_a_write_in_place_on_one_rank(kv, sharded):
    side = Side(kv, sharded=sharded)
    net = side.start(sequence(gluon.nn.Dense(30_000, in_units=5), gluon.nn.Dense(1)))
    trainer = side.trainer(net._collect_params_with_prefix())
    side.train(net, trainer, 2)
    if kv.rank == 1:
        net[0].weight.data()[12_345, 3] += 1e-3
    with pytest.raises(RuntimeError, match=r"drifted apart: '0.weight' on rank 1 differs"):
        side.train(net, trainer, 1)


@pytest.mark.parametrize("made", ["before the backward pass", "after it", "after it, adding"])
def test_a_trainer_that_comes_too_late_for_its_first_gradient(kv, made):
    side = Side(kv)
    net = side.start(mlp())
    for parameter in net.collect_params().values() if "adding" in made else ():
        parameter.grad_req = "add"
    with mx.autograd.record():
        loss = net(side.batch(0)[0])
    trainer = side.trainer(net) if "before" in made else None
    loss.backward()
    trainer = trainer or side.trainer(net)
    if "adding" in made:
        side.backward(net, 1)
    with pytest.raises(RuntimeError, match="Rank 1 took this step's gradient before it had"):
        trainer.step(1)


def test_a_pass_before_the_trainer_does_no_harm_if_no_step_uses_it(kv):
    def scenario(side):
        net = side.start(mlp())
        side.backward(net, 5)
        return side.train(net, side.trainer(net), 2)

    compare(kv, scenario)


@pytest.mark.parametrize("moment", ["before a barrier", "between backward and step"])
def test_an_edit_on_one_rank_that_leaves_the_gradients_right(kv, moment):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        side.train(net, trainer, 2)
        if "step" in moment:
            side.backward(net, 2)
        if side.ranks[0] == 0:
            net[0].bias.set_data(array(np.ones(7)))
        if "step" in moment:
            trainer.step(sum(side.sizes))
        elif not side.alone:
            kv.barrier()
        return side.train(net, trainer, 2)

    compare(kv, scenario)


def test_a_dropped_model_may_have_differed(kv):
    side = Side(kv)
    net, dropped = side.start(mlp()), [side.start(mlp(), seed=1)]
    trainer = side.trainer(net)
    dropped[0](side.batch(0)[0])
    dropped.append(dropped)  # so that only the garbage collector can free it
    del dropped
    assert_identical(kv, side.train(net, trainer, 1))


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("same", [False, True])
def test_a_body_that_no_trainer_holds(kv, recorded, same):
    side = Side(kv)
    net = side.start(mlp())
    if same:
        for layer in net[0], net[1]:
            layer.weight.set_data(array(np.full(layer.weight.shape, 0.1)))
    trainer = side.trainer(net[2])
    refused = pytest.raises(ValueError, match="No Trainer holds the parameter")
    with contextlib.nullcontext() if same else refused:
        for x, y in map(side.batch, range(3)):
            with mx.autograd.record() if recorded else mx.autograd.pause():
                features = net[1](net[0](x))
            with mx.autograd.record():
                loss = (net[2](features) - y) ** 2
            loss.backward()
            trainer.step(1)
    assert_identical(kv, weights(net[2]))


@pytest.mark.ranks(2)
def test_ranks_that_share_sliced_layers_agree_on_edits_and_settings(kv):
    mesh = kvstore_hvd.Mesh(tensor=2)
    side = Side(mesh.data)
    net = side.start(
        sequence(
            gluon.nn.Dense(4, in_units=5),
            kvstore_hvd.nn.ColumnDense(6, "tanh", in_units=4, kvstore=mesh.tensor),
            kvstore_hvd.nn.RowDense(1, in_units=6, kvstore=mesh.tensor),
        )
    )
    trainer = side.trainer(net, "sgd", {"learning_rate": 0})
    side.train(net, trainer, 1)
    if kv.rank == 1:
        net[0].bias.set_data(array(np.ones(4)))
    assert side.train(net, trainer, 1)["0.bias"].tolist() == [1] * 4
    trainer.optimizer.wd = kv.rank
    with pytest.raises(ValueError, match="wd is 0 on rank 0 and 1 on rank 1"):
        side.train(net, trainer, 1)


@pytest.mark.ranks(2)
def test_stages_with_a_tied_weight_agree_on_settings(kv):
    mesh, tied = kvstore_hvd.Mesh(pipeline=2), gluon.nn.Dense(5, in_units=5)
    model = kvstore_hvd.Pipeline([tied, tied], gluon.loss.L2Loss(), kvstore=mesh.pipeline)
    model.initialize()
    trainer = gluon.Trainer(model.collect_params(), "sgd", {"wd": kv.rank}, mesh.data)
    model.forward_backward(array(np.ones((4, 5))), array(np.ones((4, 5))))
    with pytest.raises(ValueError, match="wd is 0 on rank 0 and 1 on rank 1"):
        trainer.step(4)


def test_a_body_that_no_trainer_holds_and_that_is_set_later(kv):
    side = Side(kv)
    net = side.start(mlp())
    net(side.batch(0)[0])
    kvstore_hvd.broadcast_parameters(net, kv)
    trainer = side.trainer(net[2])
    side.train(net, trainer, 2)
    net[0].weight.set_data(array(np.full(net[0].weight.shape, 0.1 * kv.rank)))
    with pytest.raises(ValueError, match="No Trainer holds the parameter"):
        side.train(net, trainer, [2, 3, 4])


@pytest.mark.ranks(3)
def test_a_body_that_no_trainer_holds_is_compared_however_often_it_is_set(kv):
    side = Side(kv)
    net = side.start(mlp())
    kvstore_hvd.broadcast_parameters(net, kv)
    trainer = side.trainer(net[2])
    for step in range(12):
        net[0].bias.set_data(array(np.full(7, step)))
        side.train(net, trainer, [step])
    net[0].bias.set_data(array(np.full(7, kv.rank)))
    with pytest.raises(ValueError, match="No Trainer holds the parameter"):
        side.train(net, trainer, 1)


def test_dropping_a_model_does_not_change_what_mxnet_has_just_returned(kv):
    """MXNet returns a shape in a buffer that its next call overwrites, and the garbage collector
    may run before Python has read it."""
    side = Side(kv)
    net = side.start(mlp())
    side.train(net, side.trainer(net), 1)
    probe, rank, sizes = mx.nd.zeros((77, 3)), ctypes.c_int(), ctypes.POINTER(ctypes.c_int)()
    ask = mx.base._LIB.MXNDArrayGetShape if MXNET_2 else mx.base._LIB.MXNDArrayGetShapeEx
    ask(probe.handle, ctypes.byref(rank), ctypes.byref(sizes))
    del net
    gc.collect()
    assert sizes[:2] == [77, 3]
