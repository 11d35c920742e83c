"""Ranks that differ are told how, all at once, and can go on afterwards."""

import pytest
from kit import Side, mlp, sequence
from mxnet.gluon import nn

import kvstore_hvd

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.under_gloo]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"update_on_kvstore": True}, "update_on_kvstore is False on rank 0 and True on rank 1"),
        ({"compression_params": {"type": "fp16"}}, "compression is .*none.* on rank 0 and .*fp16"),
        ({"optimizer": "sgd"}, "the optimizer is Adam on rank 0 and SGD on rank 1"),
        ({"settings": {"learning_rate": 1}}, "lr is 0.05 on rank 0 and 1 on rank 1"),
    ],
)
def test_in_settings(kv, odd, words):
    side = Side(kv)
    with pytest.raises(ValueError, match=words):
        side.trainer(side.start(mlp()), **(odd if kv.rank == 1 else {}))


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"units": 4}, r"shape \(3,.*rank 1 has .*shape \(4,"),
        ({"dtype": "float64"}, "float32.*rank 1 has .*float64"),
        ({"use_bias": False}, "rank 0 has 2 parameters and rank 1 has 1"),
    ],
)
def test_in_parameters(kv, odd, words):
    side = Side(kv)
    net = side.start(nn.Dense(**{"units": 3, "in_units": 5, **(odd if kv.rank == 1 else {})}))
    with pytest.raises(ValueError, match=words):
        side.trainer(net)


def test_in_a_deferred_shape(kv):
    side = Side(kv, shape=(5 + kv.rank,))
    net = side.start(sequence(nn.Dense(1)))
    trainer = side.trainer(net)
    with pytest.raises(ValueError, match=r"disagree on the shape of '.*weight'"):
        side.train(net, trainer, 1)


def test_in_the_learning_rate_of_a_later_step(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    side.train(net, trainer, 1)
    trainer.set_learning_rate(0.5 if kv.rank else 0.25)
    with pytest.raises(ValueError, match=r"step 2 .* learning rate is 0.25 on rank 0 and 0.5"):
        side.train(net, trainer, 1)


def test_the_replica_check_names_the_first_parameter_that_differs():
    side = Side(kvstore_hvd.create(check_every=2))
    net = side.start(mlp())
    trainer = side.trainer(net._collect_params_with_prefix())
    side.train(net, trainer, 2)
    if side.kv.rank == 1:
        net[1].weight.data()[:] += 1e-3
    with pytest.raises(RuntimeError, match=r"After step 4, '1.weight' on rank 1 differs"):
        side.train(net, trainer, 2)
