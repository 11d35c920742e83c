"""shard_parameters against one process."""

import copy
import math

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_array_equal,
    assert_close,
    compare,
    mlp,
    parameter,
    parameters,
    scale_losses,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd import checkpoint, mxcompat, shard_parameters
from kvstore_hvd.model_parallel.sharded import pager

pytestmark = [pytest.mark.ranks(2, 3, 4), pytest.mark.by_horovod, pytest.mark.splits]
once = pytest.mark.ranks(3)


class Residual(nn.Block):
    def __init__(self, *layers):
        super().__init__()
        self.body = sequence(*layers)

    def forward(self, x):
        return x + self.body(x)


class Tower(nn.Block):
    """It calls one block twice, and its own code reads two weights."""

    repeats = 1

    def __init__(self, deferred=False, middle=()):
        super().__init__()
        width = 0 if deferred else 6
        parameter(self, "shift", shape=(1, 6))
        self.first, self.layers = nn.Dense(6, in_units=0 if deferred else 5), nn.Sequential()
        for _ in range(3):
            layers = nn.Dense(6, "tanh", in_units=width), *(make() for make in middle)
            self.layers.add(Residual(*layers, nn.Dense(6, in_units=width)))
        self.last = nn.Dense(1, in_units=0 if deferred else 5)

    def forward(self, x):
        x = self.first(x) + self.shift.data()
        for layer in [*self.layers, *[self.layers[0]] * self.repeats]:
            x = layer(x) / 1.5
        return self.last((mx.np if MXNET_2 else mx.nd).dot(x, self.first.weight.data()))


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(pager, "RUN_BYTES", 256)


def start(side, net, before=True, seed=0):
    for step in ["shard", "start"][:: 1 if before else -1]:
        if step == "start":
            side.start(net, seed)
        elif not side.alone:
            shard_parameters(net, side.kv)
    return net


def adam(side, net, **options):
    return side.trainer(net, "adam", {"epsilon": 1e-2, "learning_rate": 0.01, "wd": 0.1}, **options)


@pytest.mark.parametrize(
    ("before", "deferred", "hybridized"),
    [(True, False, False), (False, False, True), (True, True, True), (False, True, False)],
)
def test_training(kv, before, deferred, hybridized):
    def scenario(side):
        net = start(side, Tower(deferred), before)
        net.hybridize(hybridized)
        net.layers[2].body[0].bias.grad_req = net.layers[2].body[0].weight.grad_req = "null"
        found = side.train(net, adam(side, net), 3)
        return {**found, "inference": net(array(np.ones((2, 5)))).asnumpy()}

    compare(kv, scenario, sizes=[4, 1, 3, 2][: kv.num_workers])


@once
@pytest.mark.parametrize("hybridized", [False, True])
def test_each_rank_keeps_its_share_and_gathers_little_at_a_time(kv, hybridized):
    width, depth = 1536, 12
    side = Side(kv, shape=(width,))
    layers = (nn.Dense(width, "tanh", False, in_units=width) for _ in range(depth))
    net = start(side, sequence(*layers))
    net.hybridize(hybridized)
    trainer, room = adam(side, net), net[0].weight.pager.transport.room
    for step in range(2):
        mx.nd.waitall()
        room.take_peak()
        side.backward(net, step)
        trainer.step(1)
    mx.nd.waitall()
    assert 0 < room.take_peak() < depth * width**2 * 4  # half of all weights and gradients
    states = trainer._horovod_replica.update.state.common()
    for key, one in enumerate(trainer._params):
        held = one._data[0], one._grad[0], *states[key]
        assert {array.size for array in held} == {width**2 // kv.num_workers}
        assert one.shape == (width, width)


@once
@pytest.mark.parametrize("average", [False, True])
def test_accumulation_clipping_and_the_gradient_of_the_input(average):
    kv = kvstore_hvd.create(average=average)

    def scenario(side):
        net, found = start(side, Tower()), {}
        scale = kv.num_workers if average and not side.alone else 1
        for one in parameters(net).values():
            one.grad_req = "add"
        trainer = side.trainer(net, "sgd", {"momentum": 0.9, "learning_rate": 0.01})
        for step in range(2):
            (net if MXNET_2 else net.collect_params()).zero_grad()
            side.backward(net, step)
            side.backward(net, step + 10)
            trainer.allreduce_grads()
            found[f"norm {step}"] = np.array(
                kvstore_hvd.nn.clip_global_norm(net, 3 / scale) * scale
            )
            trainer.update(sum(side.sizes) / scale)
        x = array(np.ones((2, 5)))
        x.attach_grad()
        with mx.autograd.record():
            y = net(x)
        y.backward(retain_graph=True)
        y.backward()
        return {**found, **weights(net), "input": x.grad.asnumpy()}

    compare(kv, scenario)


@once
@pytest.mark.parametrize("name", ["lamb", "nadam"])
def test_optimizers_that_need_more_than_a_shard(kv, name):
    def scenario(side):
        net = start(side, mlp())
        return side.train(net, side.trainer(net, name, {"epsilon": 1e-2, "wd": 0.1}), 2)

    compare(kv, scenario)


@once
def test_an_overflow_in_one_shard_makes_all_skip_the_step(kv):
    side = Side(kv)
    net = start(side, mlp())
    scale_losses(trainer := adam(side, net))
    before = side.train(net, trainer, 1)
    side.backward(net, 1)
    if kv.rank == 1:
        net[0].weight._grad[0][:] = np.inf
    trainer.step(1)
    assert_close(weights(net), before, 0)


@once
@pytest.mark.parametrize("hybridized", [False, True])
def test_dropout_draws_the_same_masks_in_both_passes(kv, hybridized):
    """Without biases the model is linear, so its output is its input times its gradient."""
    layers = [sequence(nn.Dense(8, use_bias=False, in_units=8), nn.Dropout(0.3)) for _ in range(3)]
    net, outputs = start(Side(kv), sequence(*layers)), []
    net.hybridize(hybridized)
    for _ in range(2):
        x = array(np.ones((16, 8)))
        x.attach_grad()
        with mx.autograd.record():
            y = net(x)
        y.backward()
        outputs.append(y.asnumpy())
        assert_close({"": x.grad.asnumpy().sum(1)}, {"": outputs[-1].sum(1)})
    assert (outputs[0] != outputs[1]).any()


@once
@pytest.mark.parametrize("kind", ["plain", "sync"])
def test_batch_norm_counts_the_batch_once(kv, kind):
    def scenario(side):
        def norm():
            store = None if side.alone else kv
            return kvstore_hvd.nn.SyncBatchNorm(kvstore=store) if kind == "sync" else nn.BatchNorm()

        net = start(side, Tower(middle=[norm]))
        net.repeats = kind == "plain"  # MXNet's own counts two calls in the order of its backward
        if kind == "plain":  # the same samples on all ranks give the same statistics
            side.samples = lambda step, _rank: Side(kv).samples(step, 0)
        return side.train(net, side.trainer(net, "sgd", {"learning_rate": 1e-3}), 2)

    compare(kv, scenario, 1e-4)


@once
def test_blocks_that_leave_something_behind(kv):
    class Penalised(nn.Block):
        def __init__(self):
            super().__init__()
            self.dense, self.penalties = nn.Dense(6, in_units=6), []

        def forward(self, x):
            self.penalties.append((y := self.dense(x)) ** 2)
            return y

    def scenario(side):
        net, seen = Tower(), []
        net.layers.add(penalised := Penalised())
        net.layers[2].body[0].register_forward_hook(lambda _block, _x, y: seen.append(y))
        trainer = adam(side, start(side, net))
        for step in range(2):
            x, y = side.batch(step)
            with mx.autograd.record():
                loss = (
                    ((net(x) - y) ** 2).sum() + penalised.penalties.pop().sum() + seen.pop().sum()
                )
            loss.backward()
            trainer.step(sum(side.sizes))
        assert not seen + penalised.penalties
        return weights(net)

    compare(kv, scenario)


@once
def test_a_branch_inside_a_block_on_some_ranks(kv):
    class Fork(nn.Block):
        def __init__(self):
            super().__init__()
            for name in ("left", "right", "never"):
                parameter(self, name, shape=(1, 5))

        def forward(self, x, goes_left):
            return x * (self.left if goes_left else self.right).data()

    def scenario(side):
        net = start(side, Fork())
        trainer = adam(side, net)
        with mx.autograd.record():
            loss = sum(net(array(side.samples(0, r)[0]), r == 1).sum() for r in side.ranks)
        loss.backward()
        trainer.step(12, ignore_stale_grad=True)
        return weights(net)

    compare(kv, scenario)


@once
def test_what_cannot_work_is_refused(kv):
    side = Side(kv)
    net, x = start(side, mlp()), array(np.ones((2, 5)))
    with pytest.raises(RuntimeError, match="no rank has its whole gradient"):
        net[0].weight.grad().asnumpy()
    with pytest.raises(RuntimeError, match="no rank has its whole gradient"):
        net[0].weight.data().grad[0] = 1
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(net[0].weight)
    with mx.autograd.record():
        y = net(x)
    net.cast("float64")
    net[0].weight.data()
    with pytest.raises(mx.MXNetError, match="has been cast"):
        y.backward()
    net.cast("float32")
    trainer = side.trainer(net, compression_params={"type": "fp16"})
    with pytest.warns(UserWarning, match="travel uncompressed"):
        side.train(net, trainer, 1)
    other = side.start(mlp())
    trainer = side.trainer(other)
    with pytest.raises(RuntimeError, match="before making it"):
        shard_parameters(other, kv)
    assert trainer


@once
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.first_cpu
def test_params_files_go_one_tensor_at_a_time(kv, folder, deferred, monkeypatch):
    side, file = Side(kv), str(folder / f"{kv.rank}.params")
    plain = Side(kv, alone=True).start(Tower(middle=[nn.BatchNorm]))
    plain(array(np.ones((2, 5))))
    plain.save_parameters(file)
    net = Tower(deferred, [nn.BatchNorm])
    shard_parameters(net, kv)
    with monkeypatch.context() as patch:
        for module in (mx.nd, mx.npx):
            patch.setattr(module, "load", None)
        net.load_parameters(file)
    assert_close(weights(net), weights(plain), 0)
    net.first.weight.set_data(array(np.full((6, 5), kv.rank + 1)))
    assert_array_equal(net.first.weight.data().asnumpy(), np.ones((6, 5)))
    found = side.train(net, adam(side, net), 1)
    net.save_parameters(file)
    plain.load_parameters(file)
    assert_close(weights(plain), found, 0)


@once
@pytest.mark.parametrize("layouts", [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_on_another_layout(kv, folder, layouts):
    def scenario(side):
        def make(sharded, seed):
            net = Tower(deferred=bool(seed))
            net = start(side, net, seed=seed) if sharded else side.start(net, seed)
            return net, adam(side, net)

        net, trainer = make(layouts[0], 0)
        side.train(net, trainer, 2)
        if not side.alone:
            checkpoint.save(folder, net, trainer)
            net, trainer = make(layouts[1], 1)
            checkpoint.load(folder, net, trainer)
            for name in ("states", f"states of rank {kv.rank}"):
                trainer.save_states(folder / name)
                kv.barrier()
                trainer.load_states(folder / name)
        return side.train(net, trainer, [2, 3])

    compare(kv, scenario)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_under_a_mesh(kv, axis, folder):
    mesh = kvstore_hvd.Mesh(**{axis: 2})

    def run(alone):
        side, layers = Side(mesh.data, alone=alone), kvstore_hvd.nn
        slices = mesh.tensor if axis == "tensor" and not alone else None
        blocks = [
            layers.ColumnDense(7, "tanh", in_units=5, kvstore=slices),
            layers.RowDense(6, "tanh", in_units=7, kvstore=slices),
            nn.Dense(6, "tanh", in_units=6),
            nn.Dense(1, in_units=6),
        ]
        stages = mesh.pipeline if not alone else None
        net = kvstore_hvd.Pipeline(blocks, gluon.loss.L2Loss(), kvstore=stages, microbatches=2)
        if not alone:
            shard_parameters(net, mesh.data)
        mx.random.seed(3)
        net.initialize(mx.init.Xavier())
        trainer = adam(side, net)
        for step in range(3):
            net.forward_backward(*side.batch(step))
            trainer.allreduce_grads()
            kvstore_hvd.nn.clip_global_norm(net, 0.5)
            trainer.update(sum(side.sizes))
            if not alone:
                checkpoint.save(folder, net, trainer)
                checkpoint.load(folder, net, trainer)
        if not alone:
            held = sum(one._data[0].size for one in net.collect_params().values())
            assert held < 0.75 * sum(math.prod(p.shape) for p in net.collect_params().values())
        net.save_parameters(file := str(folder / f"{alone and kv.rank}.params"))
        kv.barrier()
        return {name: value.asnumpy() for name, value in mxcompat.load_arrays(file).items()}

    assert_close(run(False), run(True))
