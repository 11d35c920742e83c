"""Clipping between `backward` and `step`, and what a script sees of the gradients after a step."""

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    array,
    assert_near,
    both_modes,
    compare,
    mlp,
    only_mxnet_1,
    parameters,
    sequence,
    weights,
)
from mxnet import gluon

import kvstore_hvd
from kvstore_hvd import nn
from kvstore_hvd.params.provenance import history
from kvstore_hvd.store import derive

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.by_horovod]


def by_gluon(net, limit):
    return gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], limit)


both_functions = pytest.mark.parametrize("clip", [by_gluon, nn.clip_global_norm])


@both_functions
@both_modes
@pytest.mark.parametrize("passes", [1, 2])
def test_between_backward_and_step(kv, clip, sharded, passes):
    def scenario(side):
        net, norms = side.start(mlp()), []
        for parameter in parameters(net).values():
            parameter.grad_req = "add" if passes > 1 else "write"
        trainers = [side.trainer(part, "sgd") for part in (net[:1], net[1:])]
        for step in range(3):
            for number in range(passes):
                side.backward(net, passes * step + number)
            norms.append(clip(net, 0.5))
            for trainer in trainers:
                trainer.step(1)
            for parameter in parameters(net).values():
                parameter.grad()[:] = 0
        assert min(norms) > 0.5
        return {**weights(net), "norms": np.array(norms)}

    compare(kv, scenario, sharded=sharded)


@only_mxnet_1
def test_between_a_modules_backward_and_update(kv):
    def scenario(side):
        output = mx.sym.LinearRegressionOutput(
            mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="layer"), name="softmax"
        )
        module, (x, y) = mx.mod.Module(output), side.batch(0)
        module.bind([("data", x.shape)], [("softmax_label", y.shape)])
        module.init_params(mx.init.One())
        module.init_optimizer(None if side.alone else kv, optimizer_params={"learning_rate": 1})
        for x, y in map(side.batch, range(3)):
            module.forward_backward(mx.io.DataBatch([x], [y]))
            gluon.utils.clip_global_norm([own[0] for own in module._exec_group.grad_arrays], 0.5)
            module.update()
        return {name: value.asnumpy() for name, value in module.get_params()[0].items()}

    compare(kv, scenario)


def test_a_rank_without_samples_takes_part(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd")
        for step in range(2):
            if side.ranks[0] == 0:
                side.backward(net, step)
            by_gluon(net, 0.5)
            trainer.step(1, ignore_stale_grad=True)
        return weights(net)

    compare(kv, scenario, sizes=[4, 0, 0][: kv.num_workers])


@both_functions
def test_under_a_parameter_servers_name_each_rank_clips_its_own(kv, clip):
    side, norms = Side(kv), []
    for store in (derive(kv, type_name="dist_sync"), None):
        net = mlp()
        net.initialize(mx.init.Constant(0.1))
        trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=store)
        side.backward(net, 0)
        norms.append(clip(net, 0.5))
        trainer.step(1)
    assert_near(*norms)


def test_a_trainer_that_sums_in_its_own_way_must_be_asked_first(kv):
    class Own(gluon.Trainer):
        def _allreduce_grads(self):
            for key, parameter in enumerate(self._params):
                kv.pushpull(f"clipped {key}", parameter.list_grad())

    side = Side(kv)
    net = side.start(mlp())
    trainer = Own(net.collect_params(), "sgd", kvstore=kv)
    side.backward(net, 0)
    with pytest.raises(RuntimeError, match="Call allreduce_grads"):
        by_gluon(net, 0.5)
    trainer.allreduce_grads()
    assert len(set(kv.allgather_object(by_gluon(net, 0.5)))) == 1


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_gluons_function_on_a_split_model(kv, axis):
    mesh = kvstore_hvd.Mesh(**{axis: 2})

    def scenario(side):
        sliced = None if side.alone else mesh.tensor
        blocks = [
            nn.ColumnDense(6, "tanh", in_units=5, kvstore=sliced),
            nn.RowDense(1, in_units=6, kvstore=sliced),
        ]
        net, loss = sequence(*blocks), gluon.loss.L2Loss()
        if axis == "pipeline":
            net = kvstore_hvd.Pipeline(blocks, loss, kvstore=None if side.alone else mesh.pipeline)
        trainer, norms = side.trainer(side.start(net), "sgd"), []
        for step in range(3):
            if axis == "pipeline":
                net.forward_backward(*side.batch(step))
            else:
                side.backward(net, step)
            norms.append(by_gluon(net, 0.5))
            trainer.step(1)
        return np.array(norms), net(array(np.ones((4, 5)))).asnumpy()

    found, expected = scenario(Side(mesh.data)), scenario(Side(mesh.data, alone=True))
    for pair in zip(found, expected):
        assert_near(*pair)


@pytest.mark.parametrize("first_look", [0, 2])
def test_gradients_after_a_step_by_reduce_scatter(first_look, monkeypatch):
    monkeypatch.setattr(history, "has_shown_gradients", False)
    kv = kvstore_hvd.create(reduce_scatter=True, bucket_bytes=256)

    def scenario(side):
        net, seen = side.start(mlp()), {}
        trainer = side.trainer(net)
        for step in range(4):
            side.train(net, trainer, [step])
            if step >= first_look:
                seen.update({f"{step} {n}": p.grad().asnumpy() for n, p in parameters(net).items()})
            if step == 0:
                getattr(net, "zero_grad", lambda: net.collect_params().zero_grad())()
        return seen

    if first_look:
        with pytest.raises(RuntimeError, match=r"only its own part\. Call allreduce_grads"):
            scenario(Side(kv, sharded=True))
    else:
        compare(kv, scenario, sharded=True)


@both_functions
def test_a_rank_without_samples_takes_part_with_new_gradient_arrays(kv, clip):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net, "sgd")
    side.train(net, trainer, 1)
    for parameter in parameters(net).values():
        parameter.grad_req = "add"
    if kv.rank:
        side.backward(net, 1)
    norms = kv.allgather_object(float(clip(net, 0.5)))
    trainer.step(1, ignore_stale_grad=True)
    assert norms[0] > 0.5
    assert len(set(norms)) == 1
