"""What is particular to sums and updates in a host's shared memory. All other cases use it too."""

import contextlib
import copy
import gc
import os
import pickle
import resource
import stat
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    array,
    assert_array_equal,
    assert_close,
    assert_identical,
    both_modes,
    compare,
    mlp,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd.native import arena

pytestmark = [pytest.mark.ranks(2, 3, 8), pytest.mark.once]
few = pytest.mark.ranks(2, 3)


@pytest.fixture
def kv():
    return kvstore_hvd.create(shared_memory=True, bucket_bytes=256)


@pytest.fixture
def log(capfd):
    kvstore_hvd.create(log=True)
    yield lambda: capfd.readouterr().err
    kvstore_hvd.create(log=False)


def train(side, steps=3):
    net = side.start(mlp())
    return side.train(net, side.trainer(net), steps)


def shared_keys(trainer):
    return sorted(trainer._horovod_replica.update.state.shared)


def segments():
    """The files of this rank's shared memory, by inode."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:kvstore_hvd"):
                found[link.stat().st_ino] = link.stat()
    return found


@contextlib.contextmanager
def no_room(condition=True):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20 if condition else limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@few
@pytest.mark.parametrize("shared", [True, False])
def test_the_log_says_which_way_and_why(shared, log):
    compare(kvstore_hvd.create(shared_memory=shared), train)
    text = log()
    assert ("1 of 1 buckets in shared memory" in text) == shared
    assert ("Horovod's allreduce, since shared_memory is False" in text) != shared
    assert any("bucket0" in line and "(allreduce" in line for line in text.splitlines()) != shared


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_sums_are_in_the_order_of_the_ranks(kv, dtype):
    """The largest takes more rounds than there are buffers for."""
    shapes = [(1,), (7, 3), (2049,), (1500, 1401 if kv.num_workers < 8 else 11)]
    params = [gluon.Parameter(f"p{n}", shape=s, dtype=dtype) for n, s in enumerate(shapes)]

    def term(rank, shape):
        return np.random.default_rng(rank).standard_normal(shape, "float32").astype(dtype)

    for parameter in params:
        parameter.initialize(mx.init.Zero(), mx.cpu(kv.rank))
        assert parameter.grad().as_nd_ndarray().context == mx.cpu(kv.rank)
    trainer = gluon.Trainer(params, "sgd", kvstore=kv)
    with mx.autograd.record():
        terms = [array(term(kv.rank, p.shape), dtype, mx.cpu(kv.rank)) for p in params]
        heads = [p.data() * values for p, values in zip(params, terms)]
    mx.autograd.backward(heads)
    trainer.allreduce_grads()
    assert not trainer._horovod_replica.gradients.dense.shared_memory.refused
    wide = "float64" if dtype == "float64" else "float32"
    for parameter in params:
        total = sum(term(rank, parameter.shape).astype(wide) for rank in range(kv.num_workers))
        assert_array_equal(parameter.grad().asnumpy(), total.astype(dtype))


@few
@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_one_pass_gives_the_bits_of_a_sum_and_then_an_update(kv, name):
    def run(split, look):
        side = Side(kv, shape=(1301,))
        net = side.start(sequence(nn.Dense(1601, "tanh"), nn.Dense(1)))
        trainer = side.trainer(net, name, {"learning_rate": 1e-3, "wd": 0.1})
        if look:
            assert not trainer._updaters[0].states  # from here on, each rank updates everything
        for step in range(2):
            side.backward(net, step)
            if split:
                trainer.allreduce_grads()
            (trainer.update if split else trainer.step)(sum(side.sizes))
        assert bool(shared_keys(trainer)) != look
        return {**weights(net), "gradient": net[0].weight.grad().asnumpy()}

    fused = run(False, False)
    assert_identical(kv, fused)
    for other in (run(True, False), run(False, True)):
        assert_close(other, fused, 0)


@few
@both_modes
def test_a_gradient_that_was_born_elsewhere_goes_by_horovod(kv, sharded, log):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        side.train(net, trainer, 2)
        if side.ranks == [1]:
            weight = net[1].weight
            weight._grad = [weight.grad().copy()]
            mx.autograd.mark_variables(weight.list_data(), weight.list_grad())
        return side.train(net, trainer, [2, 3])

    compare(kv, scenario, sharded=sharded)
    assert "weight' was born outside shared memory on rank 1" in log()


@few
def test_one_rank_replaces_its_gradients(kv):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        for step in range(4):
            side.train(net, trainer, [step])
            if side.ranks == [step % kv.num_workers]:
                for grad_req in ("null", "write"):
                    net[1].weight.grad_req = grad_req
        return weights(net)

    compare(kv, scenario)


@few
@pytest.mark.parametrize("use", ["edit", "read on rank 0", "call", "replace"])
def test_a_script_uses_the_updaters_states(kv, use):
    def scenario(side):
        net = side.start(mlp())
        trainer = side.trainer(net)
        updater = trainer._updaters[0]
        side.train(net, trainer, 2)
        assert side.alone or shared_keys(trainer) == list(range(6))
        if use == "edit":
            for mean, _ in updater.states.values():
                mean *= 0.5
        elif use == "call":
            parameter = trainer._params[0]
            updater(0, parameter.grad(), parameter.data())
        elif use == "replace":
            updater.set_states(pickle.dumps({}))
        elif side.ranks[0] == 0:
            assert len(updater.states) == 6
        return side.train(net, trainer, [2, 3])

    compare(kv, scenario)


@few
def test_two_trainers_with_one_updater(kv):
    def scenario(side):
        net = side.start(mlp())
        trainers = side.trainer(net), side.trainer(net)
        side.train(net, trainers[0], 1)
        trainers[1]._updaters, trainers[1]._optimizer = trainers[0]._updaters, trainers[0].optimizer
        for step in range(1, 4):
            side.train(net, trainers[step % 2], [step])
        return weights(net)

    compare(kv, scenario)


@few
def test_an_error_in_one_ranks_pass_fails_the_step_on_all(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    before = side.train(net, trainer, 1)
    with mx.autograd.record():
        noise = mx.nd.random.normal(0, -1 if kv.rank == 1 else 1, (4, 5))  # fails in the engine
        head = net(noise.as_np_ndarray() if mx.util.is_np_array() else noise)
    head.backward()
    trainer.step(1)
    cause = "scale parameter" if kv.rank == 1 else "another rank's computation has failed"
    with pytest.raises(mx.MXNetError, match=cause):
        mx.nd.waitall()
    assert_close(weights(net), before, 0)
    assert_identical(kv, side.train(net, trainer, [1]))


@few
def test_a_copy_of_a_trainer_has_states_of_its_own(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    side.train(net, trainer, 1)
    state = trainer._horovod_replica.update.state
    before = state.shared[0][0].asnumpy()
    copies = copy.copy(trainer._updaters[0]), pickle.loads(pickle.dumps(trainer._updaters[0]))
    side.train(net, trainer, [1])
    assert len(state.shared) == 6
    for updater in copies:
        assert_array_equal(updater.states[0][0].asnumpy(), before)


@few
def test_a_forked_child_changes_nothing_and_sees_the_states_as_they_were(kv, folder):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)
    side.train(net, trainer, 2)
    child, (wait, go) = None, os.pipe()
    if kv.rank == 1:
        trainer.save_states(folder / "parent")
        kept = net[0].weight.grad()
        child = os.fork()
    if child == 0:
        try:
            os.read(wait, 1)
            with pytest.raises(RuntimeError, match="A forked process reads a gradient"):
                net[0].weight.grad()
            kept[:] = 1e9
            trainer.save_states(folder / "child")
            mx.nd.waitall()
        finally:
            os._exit(0)
    found = side.train(net, trainer, [2, 3])
    assert len(shared_keys(trainer)) == 6
    if child:
        os.write(go, b"!")
        os.waitpid(child, 0)
        saved = [pickle.loads((folder / name).read_bytes())[0] for name in ("child", "parent")]
        assert_close(*({k: s[0].asnumpy() for k, s in states.items()} for states in saved), 0)
    os.close(wait), os.close(go)
    assert_identical(kv, {"gradient": net[0].weight.grad().asnumpy()})
    assert_close(found, train(Side(kv, alone=True), 4))


@few
def test_no_room_for_the_optimizers_state(kv, caplog):
    def scenario(side):
        net = side.start(sequence(nn.Dense(600, "tanh", in_units=300), nn.Dense(1, in_units=600)))
        # It is larger than any segment so far and fills its own, so the state needs a new one.
        largest = max((facts.st_size for facts in segments().values()), default=0)
        side.filler = arena.allocate(arena.Form((max(largest, 1 << 26) // 4,), np.dtype("f4")))
        trainer = side.trainer(net, "adam", {"epsilon": 1e-2})
        with no_room(side.ranks == [0]):
            return side.train(net, trainer, 2)

    compare(kv, scenario, shape=(300,))
    assert "Each rank keeps the whole optimizer state" in caplog.text


@few
def test_no_room_for_a_gradient(kv, log):
    """It is larger than any segment so far, so it needs a new one."""
    largest = max((facts.st_size for facts in segments().values()), default=1 << 20)
    parameter = gluon.Parameter("huge", shape=(kv.allreduce(largest, "max") // 4 + 1,))
    with no_room(kv.rank == 1):
        parameter.initialize(mx.init.Zero())
    trainer = gluon.Trainer([parameter], "sgd", {"learning_rate": 1}, kv)
    with mx.autograd.record():
        head = parameter.data() * (kv.rank + 1)
    head.backward()
    trainer.step(1)
    assert_array_equal(parameter.data()[-2:].asnumpy(), [-sum(range(kv.num_workers + 1))] * 2)
    assert "'huge' was born outside shared memory on rank 1" in log()


@few
@pytest.mark.parametrize("trainer_each", [False, True])
def test_late_parameters_open_no_files(kv, trainer_each):
    def scenario(side):
        heads = side.start(sequence(*(nn.Dense(1, in_units=5) for _ in range(12))))
        trainers = [side.trainer(part) for part in (heads if trainer_each else [heads])]
        before = len(segments())
        for number, head in enumerate([*heads, *heads]):
            side.train(head, trainers[number % len(trainers)], [number], ignore_stale_grad=True)
        assert side.alone or all(map(shared_keys, trainers))
        # A rank's segment may fill up, and the first step of all makes the ranks' board.
        assert len(segments()) <= before + kv.num_workers + 1
        return weights(heads)

    compare(kv, scenario)


@few
def test_the_memory_is_private_has_no_name_and_is_given_back(kv):
    def used():
        for _ in range(3):  # a freed array can be the last to hold another rank's, or a cycle
            gc.collect()
            mx.nd.waitall()
            kv.barrier()
        return sum(512 * facts.st_blocks for facts in segments().values())

    small = Side(kv).start(mlp())  # it keeps its segment alive
    # The first step makes the ranks' board, which stays, and lets go of an earlier test's model.
    Side(kv).train(small, Side(kv).trainer(small), 1)
    before, side = used(), Side(kv, shape=(1000,))
    net = side.start(sequence(nn.Dense(1000), nn.Dense(1)))
    side.train(net, side.trainer(net), 1)
    assert (most := used()) > 4e6
    for facts in segments().values():
        assert (stat.S_IMODE(facts.st_mode), facts.st_nlink) == (0o600, 0)
    kv._keys.lent.clear()
    del net
    assert used() < min(before + 1e5, most - 4e6)
    assert small
