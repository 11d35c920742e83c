"""Whatever a script does with replicated weights, it may do with sharded ones."""

import ctypes
import dataclasses

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_array_equal,
    assert_close,
    assert_near,
    compare,
    mlp,
    only_mxnet_1,
    parameter,
    parameters,
    sequence,
    weights,
)
from mxnet import autograd, gluon
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd import checkpoint, own_shard, shard_parameters
from kvstore_hvd.model_parallel.sharded import pager

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.by_horovod, pytest.mark.splits]
operators = mx.np if MXNET_2 else mx.nd
hybridized_or_not = pytest.mark.parametrize("hybridized", [False, True])


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(pager, "RUN_BYTES", 256)


def start(side, net, seed=0):
    if not side.alone:
        shard_parameters(net, side.kv)
    return side.start(net, seed)


def like_replicated(kv, make, run, **options):
    """For models whose result depends on the ranks, such as by dropout."""
    side, found = Side(kv, **options), []
    for net in (side.start(make()), start(side, make())):
        trainer = side.trainer(net, "sgd", {"momentum": 0.9})
        mx.random.seed(kv.rank)
        found.append({**(run(side, net, trainer) or {}), **weights(net)})
    assert_close(*found)


@hybridized_or_not
def test_convolutions_with_inference_between_the_steps(kv, hybridized):
    def make():
        layers = []
        for channels in (3, 16):
            layers += [nn.Conv2D(16, 3, in_channels=channels), nn.BatchNorm(in_channels=16)]
            layers += [nn.Activation("tanh"), nn.Dropout(0.2)]
        net = sequence(*layers, nn.GlobalAvgPool2D(), nn.Dense(1, in_units=16))
        net.hybridize(hybridized, static_alloc=True)
        return net

    def run(side, net, trainer):
        found = {}
        for step in range(4):
            side.train(net, trainer, [step])
            found[step] = net(side.batch(9)[0]).asnumpy()
        return found

    like_replicated(kv, make, run, shape=(3, 8, 8))


def test_side_outputs_and_state_of_a_blocks_own(kv):
    @dataclasses.dataclass
    class Result:
        value: object

    class Gated(nn.Block):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = nn.Dense(1, "sigmoid", in_units=5), nn.Dense(5, in_units=5)
            self.random, self.calls = np.random.default_rng(0), 0

        def forward(self, x, penalties):
            self.calls += 1
            penalties.append(self.calls * (gate := self.gate(x)) ** 2)
            return Result(x + gate * self.expert(x) * self.random.uniform())

    def make():
        net = nn.Sequential()
        net.add(Gated(), Gated(), Gated())
        return net

    def run(side, net, trainer):
        for step in range(3):
            (x, y), penalties = side.batch(step), []
            with autograd.record():
                for layer in net:
                    x = layer(x, penalties).value
                loss = ((x - y) ** 2).sum() + sum(penalties).sum()
            loss.backward()
            trainer.step(100)
        assert [layer.calls for layer in net] == [3] * 3

    like_replicated(kv, make, run)


@pytest.mark.parametrize("kind", ["fused", "cell"])
def test_recurrent_layers(kv, kind):
    def make():
        layer = (gluon.rnn.LSTM if kind == "fused" else gluon.rnn.GRUCell)(6, input_size=5)
        for one in parameters(layer).values():
            one.init = mx.init.Uniform()  # Xavier refuses MXNet 2.0's one flat parameter
        return layer

    def run(side, net, trainer):
        for step in range(2):
            x = side.batch(step)[0]
            with autograd.record():
                y = net(x) if kind == "fused" else net.unroll(3, x, merge_outputs=True)[0]
            y.backward()
            trainer.step(10)

    like_replicated(kv, make, run, shape=(3, 5))


@pytest.mark.under_gloo
def test_views_that_outlive_their_weight_and_detached_ones(kv):
    def scenario(side):
        net = start(side, mlp())
        trainer, kept = side.trainer(net, "sgd"), net[2].weight.data().reshape(-1)
        for step in range(3):
            x, y = side.batch(step)
            with autograd.record():
                rows, fixed = net[0].weight.data()[1:4], net[1].weight.data().detach()
                loss = ((net(x) - y) ** 2).sum() + operators.dot(x, rows.T).sum()
                loss = loss + (operators.dot(net[0](x), fixed.T) * kept).sum()
            del rows, fixed
            loss.backward()
            trainer.step(100)
        return {**weights(net), "kept": kept.asnumpy()}

    compare(kv, scenario)


@hybridized_or_not
def test_freezing_between_the_passes_of_two_models(kv, hybridized):
    def scenario(side):
        maker, critic = start(side, sequence(nn.Dense(5, in_units=5))), start(side, mlp(), 1)
        trainers = [side.trainer(net, "sgd") for net in (maker, critic)]
        for step in range(4):
            for net in (maker, critic):
                net.hybridize(hybridized)
            for one in parameters(critic).values():
                one.grad_req = "write" if step % 2 else "null"
            side.backward(lambda x: critic(maker(x)), step)
            for trainer in trainers[: 1 + step % 2]:
                trainer.step(sum(side.sizes))
        return {**weights(critic), "maker": weights(maker)["0.weight"]}

    compare(kv, scenario)


@only_mxnet_1  # 2.0's sin has no second derivative
def test_a_penalty_on_the_gradient_of_the_input(kv):
    def scenario(side):
        net = nn.Sequential()
        net.add(nn.Dense(7, in_units=5), nn.Lambda(operators.sin), nn.Dense(1, in_units=7))
        trainer = side.trainer(start(side, net), "sgd")
        for step in range(2):
            x = side.batch(step)[0]
            x.attach_grad()
            with autograd.record():
                (slope,) = autograd.grad(net(x), [x], create_graph=True, retain_graph=True)
                loss = (slope**2).sum() + net(x).sum()
            loss.backward()
            trainer.step(10)
        return weights(net)

    compare(kv, scenario)


def test_an_operator_whose_shape_depends_on_values(kv):
    class Positive(nn.HybridBlock):
        if MXNET_2:

            def forward(self, x):
                return x[x[:, 0] > -9]
        else:

            def hybrid_forward(self, F, x):
                return F.contrib.boolean_mask(x, F.slice_axis(x, 1, 0, 1).reshape(-1) > -9)

    def make():
        net = sequence(nn.Dense(2100, in_units=5), nn.Dense(2100, in_units=2100), Positive())
        net.add(nn.Dense(2100, in_units=2100), nn.Dense(1, in_units=2100))
        net.hybridize()
        return net

    like_replicated(kv, make, lambda side, net, trainer: side.train(net, trainer, 1))


WRITES = {
    "an index": lambda one, value: one.data().__setitem__(slice(None), value),
    "in place": lambda one, value: one.data().__iadd__(value - one.data()),
    "copyto": lambda one, value: value.copyto(one.data()),
    "out": lambda one, value: (
        operators.add(value, 0, out=one.data())
        if MXNET_2
        else mx.nd.identity(value, out=one.data())
    ),
    "a view": lambda one, value: (
        one.data().reshape(-1).__setitem__(slice(2), value.reshape(-1)[:2])
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_takes_effect(kv, write, folder):
    def scenario(side):
        net = start(side, mlp())
        trainer = side.trainer(net)
        for step in range(3):
            side.backward(net, step)
            trainer.step(sum(side.sizes))
            for one in parameters(net).values():
                write(one, 0.5 * one.data() + 0.1)
        if not side.alone:
            checkpoint.save(folder, net, trainer)
            checkpoint.load(folder, net := side.start(mlp()))
        return weights(net)

    compare(kv, scenario)


def test_a_write_inside_a_forward_pass(kv):
    class Decaying(nn.Block):
        def __init__(self):
            super().__init__()
            parameter(self, "scale", shape=(3, 5), grad_req="null")

        def forward(self, x):
            scale = self.scale.data()
            with autograd.pause():
                scale *= 0.9
            return x * scale.sum(axis=0)

    def scenario(side):
        net = nn.Sequential()
        net.add(Decaying(), mlp())
        return side.train(net, side.trainer(start(side, net)), 3)

    compare(kv, scenario)


@pytest.mark.ranks(3)
def test_a_write_on_one_rank_is_an_error():
    kv = kvstore_hvd.create(shared_memory=True)
    net = start(Side(kv), mlp())
    net[0].weight.data()[:] *= 1 + kv.rank
    net[1].weight.set_data(array(np.ones((11, 7))))
    with pytest.raises(mx.MXNetError, match="written different values to a sharded weight"):
        net[0].weight.data().asnumpy()
    net[0].weight.set_data(array(np.ones((7, 5))))
    assert_array_equal(net[0].weight.data().asnumpy(), np.ones((7, 5)))


def test_a_moving_average_needs_no_communication(kv):
    def scenario(side):
        net, average, found = start(side, mlp()), start(side, mlp()), {}
        trainer = side.trainer(net)
        for step in range(3):
            side.train(net, trainer, [step])
            before = kv.stats()["collectives"]
            for one, kept in zip(parameters(net).values(), parameters(average).values()):
                own_shard(kept)[:] = 0.5 * own_shard(kept) + 0.5 * own_shard(one)
            assert kv.stats()["collectives"] == before
            found[step] = average(array(np.ones((2, 5)))).asnumpy()
        return {**found, **weights(average)}

    compare(kv, scenario)


@hybridized_or_not
@pytest.mark.under_gloo
def test_ranks_make_different_numbers_of_inference_passes(kv, hybridized):
    side = Side(kv)
    net, plain = start(side, mlp()), Side(kv, alone=True).start(mlp())
    net.hybridize(hybridized)
    for step in range(2 * kv.rank):
        x = side.batch(step)[0]
        assert_near(net(x).asnumpy(), plain(x).asnumpy())
    kv.barrier()


@pytest.mark.parametrize("way", ["accumulation", "join"])
@pytest.mark.under_gloo
def test_ranks_make_different_numbers_of_training_passes(kv, way):
    def backward(net, step, ranks):
        with autograd.record():
            loss = sum((net(array(Side(kv).samples(step, r)[0])) ** 2).sum() for r in ranks)
        loss.backward()

    def scenario(side):
        net = start(side, mlp())
        for one in parameters(net).values():
            one.grad_req = "write" if way == "join" else "add"
        trainer, passes = side.trainer(net, "sgd"), range(max(side.ranks) + 1)
        if way == "accumulation":
            for step in passes:
                backward(net, step, [rank for rank in side.ranks if rank >= step])
            trainer.step(10)
        elif side.alone:
            for step in passes:
                backward(net, step, side.ranks[step:])
                trainer.step(10 * (kv.num_workers - step) / kv.num_workers)
        else:
            with kvstore_hvd.join(trainer):
                for step in passes:
                    backward(net, step, side.ranks)
                    trainer.step(10)
        return weights(net)

    compare(kv, scenario)


def test_a_head_that_some_ranks_train_in_a_pass_of_its_own(kv):
    def scenario(side):
        heads = start(side, sequence(mlp(), mlp()))
        trainer = side.trainer(heads, "sgd")
        for step in range(2):
            if side.alone or kv.rank == 1:
                with autograd.record():
                    loss = heads[1](array(side.samples(step, 1)[0]))
                loss.backward()
            side.backward(heads[0], step)
            trainer.step(10)
        return weights(heads)

    compare(kv, scenario)


def test_gluons_clipping_and_zeroing_by_assignment(kv):
    def scenario(side):
        net, norms = start(side, mlp()), []
        for one in parameters(net).values():
            one.grad_req = "add"
        trainer, gradients = side.trainer(net, "sgd"), [p.grad() for p in parameters(net).values()]
        for step in range(3):
            side.backward(net, step)
            for gradient in gradients:
                gradient *= 0.5
            norms.append(gluon.utils.clip_global_norm(gradients, 0.5))
            trainer.step(1)
            for gradient in gradients:
                gradient[:] = 0
        return {**weights(net), "norms": np.array(norms)}

    compare(kv, scenario)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.under_gloo
def test_other_types_and_shapes_whose_first_axis_is_short(kv, dtype):
    class Odd(nn.Block):
        def __init__(self):
            super().__init__()
            for name, shape in {"a": (2, 5), "b": (1, 1), "c": (1, 2, 5), "d": (2, 2)}.items():
                parameter(self, name, shape=shape, dtype=dtype)

        def forward(self, x):
            a, b, c, d = (one.data() for one in (self.a, self.b, self.c, self.d))
            return operators.dot(
                x.astype("float64"), (a * b + c[0]).T.astype("float64")
            ) * d.astype("float64").sum(axis=0)

    def scenario(side):
        net = start(side, Odd())
        trainer = side.trainer(net, "sgd")
        for step in range(2):
            with autograd.record():
                loss = net(side.batch(step)[0]) ** 2
            loss.backward()
            trainer.step(100)
        return weights(net)

    compare(kv, scenario, 2e-3 if dtype == "float16" else 1e-9)


@pytest.mark.first_cpu
def test_one_rank_exports_while_the_others_wait(kv, folder):
    net, x = start(Side(kv), mlp()), array(np.ones((2, 5)))
    net.hybridize()
    expected = net(x).asnumpy()
    if kv.rank == 0:
        net.export(str(folder / "model"))
    kv.barrier()
    files = [str(folder / name) for name in ("model-symbol.json", "model-0000.params")]
    assert_near(gluon.SymbolBlock.imports(files[0], ["data"], files[1])(x).asnumpy(), expected)


def test_recomputation_by_a_pipeline_of_one_rank(kv):
    def run(recompute):
        side, calls = Side(kv), []
        blocks = [sequence(nn.Dense(5, "tanh", in_units=5), nn.Dropout(0.3)) for _ in range(3)]
        blocks[0].register_forward_hook(lambda *_: calls.append(1))
        net = kvstore_hvd.Pipeline(
            [*blocks, nn.Dense(1, in_units=5)],
            gluon.loss.L2Loss(),
            kvstore=None,
            microbatches=1,
            schedule="interleaved",
            chunks=4,
            recompute=recompute,
        )
        trainer = side.trainer(start(side, net))
        for step in range(2):
            net.forward_backward(*side.batch(step))
            trainer.step(sum(side.sizes))
        assert len(calls) == 2 * (1 + recompute)
        return weights(net)

    assert_close(run(True), run(False))


@only_mxnet_1
def test_the_running_statistics_of_a_symbol_block(kv):
    def make():
        x = mx.sym.var("data")
        hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(x, num_hidden=6, name="fc"), name="bn")
        net = gluon.SymbolBlock(mx.sym.FullyConnected(hidden, num_hidden=1, name="out"), x)
        for name, one in net.collect_params().items():
            one.init = mx.init.Uniform() if name.endswith("weight") else mx.init.One()
        return net

    like_replicated(kv, make, lambda side, net, trainer: side.train(net, trainer, 2))


@pytest.mark.ranks(3)
def test_dropping_a_view_does_not_change_what_mxnet_has_just_returned(kv):
    """MXNet returns names in a buffer that its next such call overwrites."""
    net = Side(kv).start(mlp())
    shard_parameters(net, kv)
    with autograd.record():
        view = net[0].weight.data().detach()
        total = view * net[0].weight.data()
        probe, count = mx.sym.var("probe"), ctypes.c_uint()
        names = ctypes.POINTER(ctypes.c_char_p)()
        mx.base._LIB.NNSymbolListInputNames(probe.handle, 0, *map(ctypes.byref, (count, names)))
        del view
        assert names[0] == b"probe"
    total.wait_to_read()
