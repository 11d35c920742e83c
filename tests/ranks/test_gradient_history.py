"""Arrays keep their identity, and each backward pass counts exactly once."""

import ctypes

import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, both_modes, compare, mlp, parameters, sequence, weights
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd

pytestmark = pytest.mark.by_horovod


@pytest.fixture
def kv(small_buckets):
    return small_buckets


def gradients(net):
    trained = {name: p for name, p in parameters(net).items() if p.grad_req != "null"}
    return {f"gradient of {name}": p.grad().asnumpy() for name, p in trained.items()}


def address(values):
    values.wait_to_read()
    pointer = ctypes.c_void_p()
    mx.base._LIB.MXNDArrayGetData(values.handle, ctypes.byref(pointer))
    return pointer.value


@both_modes
@pytest.mark.parametrize("width", [7, 5000], ids=["copied", "summed in place"])
def test_views_and_graphs_from_before_the_first_step(sharded, width):
    def scenario(side):
        net = side.start(sequence(nn.Dense(width, "tanh", in_units=5), nn.Dense(1, in_units=width)))
        view, before = net[0].weight.grad().reshape(-1), address(net[0].weight.grad())
        trainer = side.trainer(net, "sgd", {"learning_rate": 0.001})
        with mx.autograd.record():
            losses = [(net(x) - y) ** 2 for x, y in map(side.batch, range(2))]
        for loss in losses:
            loss.backward()
            trainer.step(sum(side.sizes))
        assert address(net[0].weight.grad()) == before
        return {**weights(net), "view": view.asnumpy()}

    compare(kvstore_hvd.create(bucket_bytes=2**16), scenario, 1e-4, sharded=sharded)


def test_a_static_graph_that_is_recorded_without_a_scope(kv):
    def scenario(side):
        net = side.start(mlp())
        net.hybridize(static_alloc=True, static_shape=True)
        trainer = side.trainer(net)
        for x, y in map(side.batch, range(3)):
            mx.autograd.set_recording(True)
            loss = (net(x) - y) ** 2
            mx.autograd.set_recording(False)
            loss.backward()
            trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario)


@both_modes
@pytest.mark.parametrize("options", [{}, {"average": True}, {"reduce_scatter": True}], ids=str)
def test_adding_to_a_sum(sharded, options):
    """After allreduce_grads, after a step with no zeroing, and beside another model's pass."""

    def scenario(side):
        net, other = side.start(mlp()), mlp()
        mx.random.seed(1)  # no Trainer holds the other model, so it must be alike on all ranks
        other.initialize()
        for parameter in parameters(net).values():
            parameter.grad_req = "add"
        trainer, found = side.trainer(net, "sgd"), {}
        scale = len(side.ranks) if "average" in options else 1
        for step in range(3):
            side.backward(net, 2 * step)
            trainer.allreduce_grads()
            side.backward(other, step)
            found[f"sum {step}"] = net[0].weight.grad().asnumpy() / scale
            side.backward(net, 2 * step + 1)
            trainer.step(50 * scale)
        return {**weights(net), **found}

    compare(kvstore_hvd.create(bucket_bytes=256, **options), scenario, sharded=sharded)


class Branches(gluon.Block):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch = nn.Dense(1, in_units=5), nn.Dense(1, in_units=5)

    def backward(self, side, step, branching):
        with mx.autograd.record():
            losses = []
            for rank in side.ranks:
                x, y = map(array, side.samples(step, rank))
                guess = self.trunk(x) + self.branch(x) if rank in branching else self.trunk(x)
                losses.append((guess - y) ** 2)
        mx.autograd.backward(losses)


@both_modes
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("later", [(), (0,), (1,)], ids=str)
def test_a_dropped_batch_counts_only_where_nothing_overwrites_it(kv, sharded, summed, later):
    def scenario(side):
        net = side.start(Branches())
        trainer = side.trainer(net, "sgd")
        for step in (0, 2):
            net.backward(side, step, range(3))
            if summed:
                trainer.allreduce_grads()
            net.backward(side, step + 1, later)
            trainer.step(sum(side.sizes), ignore_stale_grad=True)
        net.backward(side, 4, ())
        trainer.step(sum(side.sizes), ignore_stale_grad=True)
        return {**weights(net), **gradients(net)}

    compare(kv, scenario, sharded=sharded)


@pytest.mark.parametrize("later", [(), (0,), (1,)], ids=str)
def test_a_dropped_batch_after_separate_heads(kv, later):
    def scenario(side):
        net = side.start(Branches())
        trainer = side.trainer(net, "sgd")
        for step in (0, 3):
            side.backward(net.trunk, step)
            side.backward(net.branch, step)
            net.backward(side, step + 1, range(3))
            net.backward(side, step + 2, later)
            trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario)


@pytest.mark.ranks(3)  # by Horovod, a sum that one rank has begun would block the next test
def test_a_branch_in_a_batch_that_one_rank_alone_has_dropped_is_refused(kv):
    side = Side(kv)
    net = side.start(Branches())
    trainer = side.trainer(net, "sgd")
    net.backward(side, 0, range(3))
    trainer.step(sum(side.sizes))
    before = weights(net)
    net.backward(side, 1, range(3))
    if kv.rank == 0:
        net.backward(side, 2, ())
    with pytest.raises(RuntimeError, match=r"2 on rank 0, 1 on rank 1.*same number of passes"):
        trainer.step(sum(side.sizes))
    np.testing.assert_equal(weights(net), before)


def test_an_extra_pass_on_one_rank_is_overwritten(kv):
    def scenario(side):
        net = side.start(Branches())
        trainer = side.trainer(net, "sgd")
        if 0 in side.ranks:
            net.backward(side, 0, [0])
        net.backward(side, 1, ())
        trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario)


def test_losses_of_separate_heads_count_in_any_order(kv):
    def scenario(side):
        net = side.start(Branches())
        trainer = side.trainer(net, "sgd")
        for head in (net.trunk, net.branch)[:: -1 if side.ranks[0] % 2 else 1]:
            side.backward(head, 0)
        trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario)


def test_a_bias_that_mxnet_leaves_unwritten_is_not_summed_again(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        side.train(net, trainer, 1)
        net[2].weight.grad_req = "null"
        return side.train(net, trainer, [1, 2, 3])

    compare(kv, scenario)


def test_gradients_that_the_script_writes_itself(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer, params = side.trainer(net), list(parameters(net).values())
        for x, y in map(side.batch, range(3)):
            if kv.rank == 0:  # The others have not skipped a pass that matters.
                (other := x.copy()).attach_grad()
                with mx.autograd.record():
                    square = other**2
                square.backward()
            with mx.autograd.record():
                loss = (net(x) - y) ** 2
            for p, found in zip(params, mx.autograd.grad(loss, [p.data() for p in params])):
                found.as_nd_ndarray().copyto(p.grad().as_nd_ndarray())
                p.data()._fresh_grad = True
            trainer.step(sum(side.sizes))
        return weights(net)

    compare(kv, scenario)


@both_modes
@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize("batches", [(1, 3, 2), (3, 1, 0)], ids=str)
def test_accumulating_and_editing_inside_join(kv, sharded, zeroed, batches):
    def train(side, net, trainer):
        for step in range(max(batches[rank] for rank in side.ranks)):
            parts = [side.samples(step, rank) for rank in side.ranks if step < batches[rank]]
            x, y = (array(np.concatenate(part)) for part in zip(*parts))
            with mx.autograd.record():
                loss = (net(x) - y) ** 2
            loss.backward()
            trainer.step(len(x) * (1 if side.alone else kv.num_workers))
            trainer.optimizer.momentum *= 0.9
            for p in parameters(net).values():
                p.data()[:] = p.data().clip(-0.4, 0.4)
                if zeroed:
                    p.grad()[:] = 0

    def scenario(side):
        net = side.start(mlp())
        for parameter in parameters(net).values():
            parameter.grad_req = "add"
        trainer = side.trainer(net, "sgd", {"momentum": 0.9, "wd": 0.1})
        if side.alone:
            train(side, net, trainer)
        else:
            with kvstore_hvd.join(trainer):
                train(side, net, trainer)
        return {**side.train(net, trainer, [7]), **gradients(net)}

    compare(kv, scenario, sharded=sharded)
