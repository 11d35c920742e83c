"""The compiled rules against MXNet's own optimizers, which the one process uses."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, Side, array, assert_near, both_modes, compare, mlp, sequence
from mxnet import gluon
from mxnet.gluon import nn

from kvstore_hvd.native.passes import Pass
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.state import arrays_of

pytestmark = pytest.mark.by_horovod

EPSILON = {"epsilon": 1e-3}
RULES = {
    "adam": ("adam", {"beta1": 0.7, **EPSILON}),
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.8}),
    "nag": ("nag", {"momentum": 0.8}),
    "rmsprop": ("rmsprop", EPSILON),
    "centered": ("rmsprop", {"centered": True, **EPSILON}),
    "adagrad": ("adagrad", {"epsilon": 1e-2} if MXNET_2 else {"eps": 1e-3}),
    "adadelta": ("adadelta", {"rho": 0.8, **EPSILON}),
    "adamw": ("adamw", {"beta1": 0.7, **EPSILON}),
    "adamw uncorrected": ("adamw", {"correct_bias": False, **EPSILON}),
    "lamb": ("lamb", EPSILON),
    "lamb bounded": (
        "lamb",
        {"lower_bound": 1, "upper_bound": 5, "bias_correction": False, **EPSILON},
    ),
}
each_rule = pytest.mark.parametrize(("name", "settings"), RULES.values(), ids=RULES)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, update = [], Pass.update

    def counted(*arguments):
        calls.extend(piece.length for piece in arguments[0].pieces)
        update(*arguments)

    monkeypatch.setattr(Pass, "update", counted)
    return calls


def states_of(trainer, file):
    trainer.save_states(str(file))
    arrays = arrays_of(dict(sorted(pickle.loads(file.read_bytes())[0].items())))
    return {f"state {number}": array.asnumpy() for number, array in enumerate(arrays)}


@pytest.mark.parametrize(("sharded", "clip"), [(False, 0.02), (False, None), (True, 0.02)])
@each_rule
@pytest.mark.ranks(2, 3)
def test_a_tensor_of_many_blocks(kv, sharded, clip, name, settings, kernel_calls, tmp_path):
    def scenario(side):
        net = side.start(sequence(nn.Dense(301, "tanh"), nn.Dense(1)))
        more = {"learning_rate": 0.001, "wd": 0.3, "clip_gradient": clip}
        trainer = side.trainer(net, name, {**settings, **more})
        found = {**side.train(net, trainer, 3), **states_of(trainer, tmp_path / "states")}
        # Some of MXNet's optimizers overwrite it.
        return found if sharded else {**found, "gradient": net[0].weight.grad().asnumpy()}

    compare(kv, scenario, 2e-5, sharded=sharded, shape=(401,))
    # Without shared memory, LAMB's sharded update is by whole tensors and MXNet's operators.
    assert (sharded and name == "lamb") or max(kernel_calls) > 2**15


@both_modes
@each_rule
@pytest.mark.ranks(2, 3)
def test_float16_with_a_master_copy(kv, sharded, name, settings, kernel_calls, tmp_path):
    if MXNET_2 and name == "adamw":
        pytest.skip("MXNet 2.0's own AdamW fails with multi_precision")

    def scenario(side):
        weight = gluon.Parameter("weight", shape=(70, 71), dtype="float16")
        weight.initialize(mx.init.Zero())
        weight.set_data(array(np.random.default_rng(0).normal(size=(70, 71)), "float16"))
        trainer = side.trainer([weight], name, {**settings, "wd": 0.1, "multi_precision": True})
        for step in range(3):
            # Their sum is exact, so that it does not depend on who rounds it.
            draws = [np.random.default_rng([step, rank]) for rank in side.ranks]
            slope = sum(draw.integers(-64, 64, (70, 71)) / 32 for draw in draws)
            with mx.autograd.record():
                head = weight.data() * array(slope, "float16")
            head.backward()
            trainer.step(4)
        found = states_of(trainer, tmp_path / "states")
        rounded = [values.astype("float16") for values in found.values()]
        assert any((weight.data().asnumpy() == values).all() for values in rounded)
        return found

    compare(kv, scenario, 2e-5, sharded=sharded)
    assert (sharded and name == "lamb") or kernel_calls


@pytest.mark.parametrize("fused", [False, True])
def test_adamw_is_the_same_on_both_versions(kv, fused):
    weight = gluon.Parameter("weight", shape=(5,))
    weight.initialize(mx.init.One())
    optimizer = mx.optimizer.AdamW(learning_rate=0.1, wd=0.2, clip_gradient=1.5)
    trainer = gluon.Trainer([weight], optimizer, kvstore=kv if fused else None)
    expected, mean, variance = np.ones(5), 0, 0
    for step in (1, 2, 3):
        slope = np.arange(5) - step
        with mx.autograd.record():
            head = weight.data() * array(slope)
        head.backward()
        trainer.step(kv.num_workers if fused else 1)
        mean = 0.9 * mean + 0.1 * slope.clip(-1.5, 1.5)
        variance = 0.999 * variance + 0.001 * slope.clip(-1.5, 1.5) ** 2
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        expected -= rate * (mean / (np.sqrt(variance) + 1e-6) + 0.2 * expected)
    assert_near(weight.data().asnumpy(), expected)


@both_modes
def test_settings_that_change_in_mid_run(small_buckets, sharded):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd", {"momentum": 0.8})
        side.train(net, trainer, 2)
        trainer.optimizer.momentum, trainer.optimizer.clip_gradient = 0.3, 0.1
        return side.train(net, trainer, [2, 3])

    compare(small_buckets, scenario, sharded=sharded)


def test_a_subclass_runs_mxnets_update(kv, kernel_calls):
    side = Side(kv)
    net = side.start(mlp())
    side.train(net, side.trainer(net, type("Mine", (mx.optimizer.Adam,), {})()), 1)
    assert not kernel_calls


def test_a_state_that_the_kernel_would_overrun_does_not_fit():
    adam, right = FusedRule.of(mx.optimizer.get_updater(mx.optimizer.Adam())), mx.nd.zeros((2, 3))
    assert adam.operands((right, right), right)
    for wrong in (right[:1], right.astype(np.float16), right.tostype("row_sparse"), None):
        assert adam.operands((right, wrong), right) is None
    assert adam.operands(right, right) is None
    assert adam.operands(None, right) is None
