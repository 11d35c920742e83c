"""Optimizer states that do not belong to a Trainer are converted or refused."""

import pickle

import mxnet as mx
import pytest
from kit import Side, both_modes, compare, mlp, parameters, sequence
from mxnet.gluon import nn

pytestmark = pytest.mark.by_horovod


def in_order(net):
    """MXNet 1.9 would number them by their generated names, where dense10 comes before dense9."""
    return list(parameters(net).values())


def save_plain(kv, folder, net):
    alone = Side(kv, alone=True)
    alone.start(net)
    trainer = alone.trainer(in_order(net))
    alone.backward(net, 0)
    trainer.step(4)
    trainer.save_states(str(folder / str(kv.rank)))
    return folder / str(kv.rank)


def other_shapes(kv, folder):
    return save_plain(kv, folder, sequence(nn.Dense(7), nn.Dense(12), nn.Dense(1)))


def pickled(value):
    def save(kv, folder):
        (folder / str(kv.rank)).write_bytes(pickle.dumps(value))
        return folder / str(kv.rank)

    return save


MISFITS = {
    r"has shape \(12,.* there, and \(11,": other_shapes,
    "not of the form that Adam keeps": pickled({0: mx.nd.zeros(7)}),
    "there is no parameter 'other'": pickled({"other": None}),
    "some other pickle": pickled(({}, "adam")),
}


@both_modes
@pytest.mark.parametrize("words", MISFITS)
def test_states_that_do_not_fit_change_nothing(kv, folder, sharded, words):
    path = MISFITS[words](kv, folder)

    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(in_order(net))
        side.train(net, trainer, 1)
        if not side.alone:
            with pytest.raises(ValueError, match=words):
                trainer.load_states(path)
        return side.train(net, trainer, [1, 2])

    compare(kv, scenario, sharded=sharded)


@both_modes
@pytest.mark.parametrize("change", ["fewer layers", "deferred", "other optimizer"])
def test_states_that_can_serve_give_the_result_of_one_process(kv, folder, sharded, change, recwarn):
    def scenario(side):
        path = save_plain(kv, folder, mlp())
        net = mlp(deferred=change == "deferred")
        net = side.start(net[:2] if change == "fewer layers" else net)
        trainer = side.trainer(in_order(net), "rmsprop" if change == "other optimizer" else "adam")
        if side.alone:  # MXNet 2 loads no states while a shape is deferred
            net(side.batch(0)[0])
        trainer.load_states(str(path))
        return side.train(net, trainer, 2)

    compare(kv, scenario, sharded=sharded)
    assert any("ignored" in str(w.message) for w in recwarn) == (change == "fewer layers")


@both_modes
def test_states_of_another_type_are_converted(kv, folder, sharded):
    def scenario(side):
        path = save_plain(kv, folder, mlp())
        if not side.alone:
            states, optimizer = pickle.loads(path.read_bytes())
            states = {key: [a.astype("float64") for a in state] for key, state in states.items()}
            path.write_bytes(pickle.dumps((states, optimizer)))
        net = side.start(mlp())
        trainer = side.trainer(in_order(net))
        trainer.load_states(str(path))
        return side.train(net, trainer, 2)

    compare(kv, scenario, sharded=sharded)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "name",
    sorted(n for n in mx.optimizer.Optimizer.opt_registry if n[0] != "_" and n != "groupadagrad"),
)
@pytest.mark.first_cpu
def test_every_optimizer_takes_its_own_states(kv, folder, name):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(in_order(net), name)
    optimizer = trainer._optimizer
    states = {
        key: optimizer.create_state_multi_precision(key, p.data().as_nd_ndarray())
        for key, p in enumerate(trainer._params)
    }
    trainer.load_states(pickled(states)(kv, folder))
    assert repr(trainer._updaters[0].states) == repr(states)
