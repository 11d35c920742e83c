"""Updates that depend on more than a rank's own part: by tensors' norms, or by an overflow."""

import threading
import warnings

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, amp, array, assert_near, only_mxnet_1, parameters, scale_losses, sequence
from models import assert_parts_close, dense
from mxnet import gluon

from kvstore_hvd import Mesh, Pipeline, checkpoint, nn

pytestmark = [pytest.mark.splits, pytest.mark.once]

LAYERWISE = {
    "lars": ("lars", {"eta": 0.1, "momentum": 0.9}),
    "lars, plain": ("lars", {"eta": 0.1, "clip_gradient": 0.1}),
    "lamb": ("lamb", {"epsilon": 0.01}),
    "lamb, bounded": (
        "lamb",
        {"epsilon": 0.01, "lower_bound": 1, "upper_bound": 2, "bias_correction": False},
    ),
    **({"lans": ("lans", {"epsilon": 0.01, "clip_gradient": 0.3})} if MXNET_2 else {}),
}


def network(tensor=None):
    """The slices are uneven, so that the ranks would order the tensors differently by size."""
    blocks = [
        sequence(
            dense(nn.ColumnDense, tensor, 7, "tanh", in_units=5),
            dense(nn.RowDense, tensor, 3, in_units=7),
        ),
        *(
            gluon.nn.Dense(units, "tanh", in_units=inputs)
            for inputs, units in ((3, 6), (6, 2), (2, 5))
        ),
    ]
    return sequence(*blocks)


def start(model, dtype="float32"):
    mx.random.seed(0)
    model.initialize(mx.init.Xavier())
    model.cast(dtype)
    return model


def batch(step, replicas):
    return array(
        np.concatenate([np.random.default_rng([step, r]).normal(size=(4, 5)) for r in replicas])
    )


def backward(net, x, loss_of=lambda found, wanted: (found - wanted) ** 2):
    with mx.autograd.record():
        loss = loss_of(net(x), x)
    loss.backward()


def layerwise_trainer(net, name, *store, **more):
    kind, settings = LAYERWISE[name]
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.1)
    settings = {"learning_rate": 0.1, "wd": 0.05, "lr_scheduler": schedule, **settings, **more}
    return gluon.Trainer(list(parameters(net).values()), kind, settings, *store)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("name", LAYERWISE)
def test_norms_are_those_of_whole_tensors(kv, folder, name):
    mesh = Mesh(tensor=2 if kv.num_workers == 4 else kv.num_workers)
    ours, plain, replicas = start(network(mesh.tensor)), start(network()), mesh.data.num_workers
    trainer, plain_trainer = (
        layerwise_trainer(ours, name, mesh.data, None, True),
        layerwise_trainer(plain, name, None),
    )
    for step in range(4):
        if step == 2:
            checkpoint.save(folder, ours, trainer)
            trainer = layerwise_trainer(ours, name, mesh.data)
            checkpoint.load(folder, ours, trainer)
        backward(ours, batch(step, [mesh.data.rank]))
        backward(plain, batch(step, range(replicas)))
        for one in (trainer, plain_trainer):
            one.step(4 * replicas)
        assert_parts_close(ours, plain, "data")


@pytest.mark.parametrize("name", LAYERWISE)
def test_norms_of_float32_masters(kv, name):
    nets = start(network(kv), "float16"), start(network(), "float16")
    for net in nets:
        trainer = layerwise_trainer(
            net,
            name,
            None if net is nets[1] else Mesh(tensor=kv.num_workers).data,
            multi_precision=True,
        )
        for _ in range(3):
            for parameter in parameters(net).values():  # a CPU has no float16 Dense
                parameter.grad()[:] = parameter.data() * parameter.data() + 0.1
                parameter.data()._fresh_grad = True
            trainer.step(1)
    assert_parts_close(*nets, "data", 1e-3)


@pytest.mark.ranks(2, 3)
def test_other_uses_of_norms_are_refused(kv):
    mesh = Mesh(tensor=kv.num_workers)
    subclass = type("Mine", (mx.optimizer.LAMB,), {})
    for optimizer in (subclass(), mx.optimizer.create("groupadagrad")):
        with pytest.raises(ValueError, match="norm of the whole tensor"):
            gluon.Trainer(
                start(network(mesh.tensor)).collect_params(), optimizer, kvstore=mesh.data
            )


class Own(mx.optimizer.Optimizer):
    """Plain SGD, unless it takes a tensor's norm, or counts its calls."""

    def __init__(self, normalises=False, decays=False, holds=None):
        super().__init__(learning_rate=0.01)
        self.held = holds
        self.normalises, self.decays, self.calls = normalises, decays, 0

    def update_multi_precision(self, index, weight, grad, state):
        self.calls += self.decays
        for one, step in zip(weight, grad) if MXNET_2 else [(weight, grad)]:
            one -= (step / step.norm() if self.normalises else step) * 0.01 / (1 + self.calls)


def split_model(kv, how):
    mesh = Mesh(**{how: kv.num_workers})
    loss = gluon.loss.L2Loss()
    return start(Pipeline(network(mesh.tensor), loss, kvstore=mesh.pipeline)), mesh.data


def step(model, trainer):
    model.forward_backward(batch(0, [0]), batch(0, [0]))
    trainer.step(4)


def with_replaced_update():
    optimizer = mx.optimizer.Adam()
    optimizer.update = lambda *arguments: None
    return optimizer


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("how", "make", "error"),
    [
        ("pipeline", mx.optimizer.Nadam, "Nadam advances"),
        ("pipeline", lambda: Own(decays=True), "one tensor depends on the others"),
        ("pipeline", with_replaced_update, "has replaced update"),
        ("tensor", lambda: Own(normalises=True), "one element depends on the others"),
        ("tensor", with_replaced_update, "has replaced update"),
        ("tensor", lambda: Own(normalises=True, holds=threading.Lock()), "one element depends"),
        ("tensor", lambda: Own(holds=(n for n in range(3))), "work under copy.deepcopy"),
    ],
)
def test_an_optimizer_that_needs_the_rest_of_the_model_is_refused(kv, how, make, error):
    model, store = split_model(kv, how)
    trainer = gluon.Trainer(model.collect_params(), make(), kvstore=store)
    with pytest.raises(ValueError, match=error):
        step(model, trainer)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("how", "make"),
    [
        ("pipeline", lambda: Own(normalises=True)),
        ("tensor", lambda: Own(decays=True, holds=threading.Lock())),
        ("tensor", lambda: mx.optimizer.Nadam(epsilon=0.1)),
    ],
)
def test_an_optimizer_that_needs_only_what_the_rank_has(kv, how, make):
    (model, store), plain = split_model(kv, how), start(network())
    trainer = gluon.Trainer(list(model.collect_params().values()), make(), kvstore=store)
    plain_trainer = gluon.Trainer(list(parameters(plain).values()), make(), kvstore=None)
    for _ in range(2):
        step(model, trainer)
        backward(plain, batch(0, [0]), gluon.loss.L2Loss())
        plain_trainer.step(4)
    assert_parts_close(model, plain, "data")


@only_mxnet_1
@pytest.mark.ranks(3)
def test_lars_in_a_pipeline_is_refused_once_its_rate_changes(kv):
    model, store = split_model(kv, "pipeline")
    trainer = gluon.Trainer(model.collect_params(), "lars", {"momentum": 0.9}, store)
    step(model, trainer)
    step(model, trainer)
    trainer.set_learning_rate(0.5)
    with pytest.raises(ValueError, match="momentum_correction=False"):
        step(model, trainer)


@pytest.mark.ranks(3)
def test_a_stage_whose_schedule_has_fallen_behind_is_refused(kv):
    model, store = split_model(kv, "pipeline")
    settings = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5)}
    trainer = gluon.Trainer(model.collect_params(), "sgd", settings, store)
    step(model, trainer)
    trainer.step(4, ignore_stale_grad=True)  # no stage has a new gradient, so none falls behind
    step(model, trainer)
    for parameter in model.collect_params().values():
        parameter.grad_req = "null"
    trainer.step(4)
    for parameter in model.collect_params().values():
        parameter.grad_req = "write"
    with pytest.raises(ValueError, match="has sat out some steps"):
        step(model, trainer)


def grid(tensor, pipeline, on_store=True):
    marks = pytest.mark.ranks(tensor * pipeline)
    return pytest.param(tensor, pipeline, on_store, marks=marks)


@pytest.mark.parametrize(
    ("tensor", "stages", "on_store"),
    [grid(2, 1), grid(3, 1), grid(1, 2, False), grid(1, 3), grid(2, 2)],
)
def test_an_overflow_on_one_rank_makes_all_skip_and_lower_the_scale(kv, tensor, stages, on_store):
    def scaled_for(index):
        def loss_of(found, wanted):
            with amp.scale_loss(((found - wanted) ** 2).sum(axis=1), trainers[index]) as scaled:
                return scaled

        return loss_of

    mesh = Mesh(tensor=tensor, pipeline=stages)
    ours = start(Pipeline(network(mesh.tensor), scaled_for(0), kvstore=mesh.pipeline))
    plain = start(network())
    trainers = [
        gluon.Trainer(model.collect_params(), "sgd", {"momentum": 0.9}, store)
        for model, store in ((ours, mesh.data if on_store else None), (plain, None))
    ]
    for trainer in trainers:
        scale_losses(trainer)
    for step in range(6):
        x = batch(step, [0])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*accumulate=True")
            losses = ours.forward_backward(x, x)
        assert_near(losses.asnumpy(), ((plain(x) - x) ** 2).sum(axis=1).asnumpy())
        backward(plain, x, scaled_for(1))
        if step in (1, 2):
            plain[0][0].weight.grad()[0, 0] = np.inf
            if mesh.pipeline.rank == 0 and mesh.tensor.rank == step % tensor:
                ours.collect_params()["0.0.weight"].grad()[0, 0] = np.inf
        for trainer in trainers:
            trainer.step(len(x))
        assert_parts_close(ours, plain, "data")
    assert [trainer._amp_loss_scaler.loss_scale for trainer in trainers] == [2**14] * 2
