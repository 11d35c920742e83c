"""ShardedEmbedding, against one process with MXNet's own sparse Embedding."""

import contextlib
import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    SparseEmbedding,
    array,
    assert_array_equal,
    assert_close,
    assert_identical,
    assert_near,
    both_modes,
    compare,
    sequence,
    weights,
)
from mxnet import autograd, gluon

import kvstore_hvd
from kvstore_hvd import checkpoint, nn
from kvstore_hvd.model_parallel import drawing

pytestmark = [pytest.mark.ranks(1, 2, 3, 4), pytest.mark.under_gloo]
ROWS, WIDTH = 41, 3
VALUES = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
OPTIMIZERS = {
    "adagrad": {},
    "adam": {"lazy_update": True, "wd": 0.1},
    "sgd": {"lazy_update": True, "wd": 0.1, "momentum": 0.9},
    "nag": {"wd": 0.1, "momentum": 0.9},  # not lazy
}


class Model(gluon.Block):
    """Looks one table up twice, and another once."""

    def __init__(self, side, plain=SparseEmbedding):
        super().__init__()
        self.items, self.users = (
            plain(rows, WIDTH) if side.alone else nn.ShardedEmbedding(rows, WIDTH, kvstore=side.kv)
            for rows in (ROWS, 9)
        )
        self.head = gluon.nn.Dense(1, in_units=WIDTH)

    def forward(self, ids):
        mixed = self.items(ids).sum(1) * self.users(ids[:, 0] % 9) + self.items(ids[:, 1] % 5)
        return (self.head(mixed) - 1) ** 2


def ids_of(side, step):
    """They overlap and repeat, and some ranks have none. Step 2 touches only one rank's row."""
    counts = {rank: [5, 0, 2][(rank + step) % 3] or 3 * (rank == 0) for rank in side.ranks}
    parts = [np.random.default_rng([step, r]).integers(0, ROWS, (n, 2)) for r, n in counts.items()]
    return np.concatenate(parts) * (step != 2)


def backward(side, net, step):
    if len(ids := ids_of(side, step)):
        with autograd.record():
            loss = net(array(ids, "int32"))
        loss.backward()


def train(side, net, trainers, steps):
    for step in steps:
        backward(side, net, step)
        for trainer in trainers:
            trainer.step(8)
    return weights(net)


def start(side, optimizer="adagrad", seed=0):
    net = side.start(Model(side), seed)
    return net, side.trainer(net, optimizer, OPTIMIZERS[optimizer])


def known_table(kv, **options):
    table = nn.ShardedEmbedding(ROWS, WIDTH, kvstore=kv, **options)
    table.initialize(mx.init.Constant(VALUES))
    return table


@both_modes
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_tables_beside_a_dense_layer(kv, optimizer, sharded):
    def scenario(side):
        net, trainer = start(side, optimizer)
        return train(side, net, [trainer], range(4))

    compare(kv, scenario, sharded=sharded)


def test_tables_in_their_own_trainer_and_one_frozen(kv):
    def scenario(side):
        net = side.start(Model(side))
        net.users.weight.grad_req = "null"
        trainers = side.trainer(net.items, "adagrad"), side.trainer(net.head)
        return train(side, net, trainers, range(4))

    compare(kv, scenario)


def test_numpy_mode_hybridized_with_an_empty_batch(kv, numpy_mode):
    ids = np.array([[rank, 7] for rank in range(kv.num_workers) if rank != 1])
    own = ids[ids[:, 0] == kv.rank]
    net = sequence(sequence(known_table(kv)), gluon.nn.Activation("tanh"))
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}, kvstore=kv)
    with autograd.record():
        output = (net if len(own) else net[0])(array(own, "int64"))
    assert isinstance(output, mx.np.ndarray)
    assert output.shape == (len(own), 2, WIDTH)
    output.backward()
    trainer.step(1)
    expected = VALUES.copy()
    np.subtract.at(expected, ids, 1 - np.tanh(VALUES[ids]) ** 2)
    assert_near(weights(net)["0.0.weight"], expected)


@pytest.mark.parametrize("average", [False, True])
def test_accumulation_and_edits_of_the_gradient(average):
    """MXNet cannot add to a sparse gradient, so the one process has a dense one, and plain SGD."""

    def scenario(side):
        net = side.start(Model(side, gluon.nn.Embedding))
        trainer, held = side.trainer(net, "sgd"), net.collect_params()
        net.setattr("grad_req", "add") if MXNET_2 else held.setattr("grad_req", "add")
        for step in range(6):
            backward(side, net, step)
            if step == 0:
                (net if MXNET_2 else held).zero_grad()  # drops that batch
            elif step == 2:
                trainer.allreduce_grads()
            elif step == 3:
                for gradient in (one.grad() for one in held.values()):
                    gradient *= 0.5
            elif step > 3:
                trainer.step(8 * (side.kv.num_workers if average and side.alone else 1))
        return weights(net)

    compare(kvstore_hvd.create(average=average), scenario)


def test_a_later_pass_replaces_an_earlier_one_on_any_rank(kv):
    def scenario(side):
        net, trainer = start(side)
        for users in ([kv.num_workers - 1], [0]):
            with autograd.record():
                loss = net.head(array(np.ones((len(side.ranks), WIDTH)))).sum()
                if users[0] in side.ranks:
                    loss = loss + net.items(array(users) + 3).sum()
            loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        return weights(net)

    compare(kv, scenario)


@pytest.mark.parametrize("how", ["ours", "Gluon's", "Gluon's, before the sum"])
def test_clipping(kv, how):
    def scenario(side):
        net, trainer = start(side, "sgd")
        backward(side, net, 0)
        if "before" not in how:
            trainer.allreduce_grads()
        if side.alone:
            gradients = [one.grad() for one in net.collect_params().values()]
            norm = np.sqrt(sum(np.square(one.asnumpy()).sum() for one in gradients))
            for gradient in gradients:
                gradient *= 0.5 / norm
        elif how == "ours":
            norm = nn.clip_global_norm(net, 0.5)
        else:
            gradients = [one.grad() for one in net.collect_params().values()]
            norm = gluon.utils.clip_global_norm(gradients, 0.5)
        assert norm > 1
        (trainer.step if "before" in how else trainer.update)(1)
        return {**weights(net), "norm": np.array(norm)}

    compare(kv, scenario)


def test_a_rank_that_has_left_join_still_serves_and_updates_its_rows(kv):
    def scenario(side):
        net, trainer = start(side, "adam")
        everyone = side.ranks
        with contextlib.nullcontext() if side.alone else kvstore_hvd.join(trainer):
            for step in range(4):
                side.ranks = [rank for rank in everyone if step < 4 - rank]
                if not side.ranks:
                    backward(Side(kv), net, 5)  # a batch that no step uses
                    break
                backward(side, net, step)
                trainer.step(2 * (len(side.ranks) if side.alone else kv.num_workers))
        return weights(net)

    compare(kv, scenario)


@pytest.mark.ranks(2, 3)
def test_join_refuses_a_split_step(kv):
    _, trainer = start(Side(kv))
    with pytest.raises(ValueError, match=r"by step\(\) alone"), kvstore_hvd.join(trainer):
        trainer.allreduce_grads()


@pytest.mark.first_cpu
def test_one_rank_evaluates_and_saves_while_the_others_wait(kv, folder):
    table = known_table(kv)
    if kv.rank == kv.num_workers - 1:
        for ids in ([3, 40, 3], [[0], [17]]):
            assert_array_equal(table(array(ids)).asnumpy(), VALUES[np.array(ids)])
        table.save_parameters(str(folder / "table"))
    kv.barrier()
    plain, fresh = gluon.nn.Embedding(ROWS, WIDTH), nn.ShardedEmbedding(ROWS, WIDTH, kvstore=kv)
    for layer in (plain, fresh):
        layer.load_parameters(str(folder / "table"))
        assert_array_equal(layer(array(range(ROWS))).asnumpy(), VALUES)
    assert abs(len(fresh.weight.list_data()[0]) - ROWS / kv.num_workers) < 1


@pytest.mark.parametrize("mode", ["numpy_mode"] if MXNET_2 else ["legacy_mode", "numpy_mode"])
def test_data_has_the_rows_of_the_whole_table(kv, mode, request):
    request.getfixturevalue(mode)
    table, expected = known_table(kv), VALUES.copy()
    for data, convert in ((table.weight.data(), array), (expected, np.array)):
        data[0] = 0
        data[-1, 1] = 7
        data[2:9:3] = convert(np.arange(WIDTH))
        data[convert([11, 4], "int32")] = convert([[1.0] * WIDTH, [2.0] * WIDTH])
        data[5] *= 3
        data[6][1:] = 4
        data[7] = data[8] + data[9]
        data *= 0.5
    data = table.weight.data()
    assert data.shape == (ROWS, WIDTH)
    assert_array_equal(table(array(range(ROWS))).asnumpy(), expected)
    assert_array_equal(data.asnumpy(), expected)
    assert_array_equal(data[[3, 1, 3], :2].asnumpy(), expected[[3, 1, 3], :2])
    table.weight.set_data(data * 2)
    assert_array_equal(table.weight.data()[10:].asnumpy(), 2 * expected[10:])
    table.weight.data()[:] = 1
    assert (table.weight.data().asnumpy() == 1).all()


@pytest.mark.ranks(2, 3)
def test_a_ranks_rows_are_never_taken_for_the_table(kv):
    net, trainer = start(Side(kv))
    backward(Side(kv), net, 0)
    weight = net.items.weight
    assert weight.grad().shape == (ROWS, WIDTH)
    trainer.allreduce_grads()
    for whole in (weight.data(), weight.grad()):
        with pytest.raises(AttributeError, match="whose rows lie on"):
            whole.norm()
        with pytest.raises(AssertionError, match="whose rows lie on"):
            mx.nd.norm(whole)
    with pytest.raises(TypeError, match="summed gradient"):
        weight.grad()[0] = 0
    before, gradient = weight.list_grad()[0].asnumpy(), weight.grad()
    gradient *= 2
    assert_array_equal(weight.list_grad()[0].asnumpy(), 2 * before)
    gradient[:] = 0
    assert not weight.list_grad()[0].asnumpy().any()
    with pytest.raises(IndexError, match=f"has {ROWS} rows"):
        weight.data()[ROWS] = 0
    if kv.rank == 0:
        weight.data()[3] = 0
    with pytest.raises(RuntimeError, match="write to it on all ranks"):
        net.items(array([1]))


def test_states_files_resume(kv, folder):
    side = Side(kv)
    net, trainer = start(side, "adam")
    train(side, net, [trainer], range(2))
    net.save_parameters(str(folder / f"weights{kv.rank}"))
    trainer.save_states(str(folder / "states"))
    expected = train(side, net, [trainer], range(2, 4))
    net, trainer = start(side, "adam", seed=1)
    net.load_parameters(str(folder / f"weights{kv.rank}"))
    trainer.load_states(str(folder / "states"))
    assert_close(train(side, net, [trainer], range(2, 4)), expected, 0)


@pytest.mark.ranks(3, 4)
def test_checkpoints_move_between_numbers_of_ranks_and_plain_tables(kv, folder):
    def hand_on(side, step):
        net, trainer = start(side, "adam", seed=step)
        if step:
            checkpoint.load(folder, net, trainer)
        found = train(side, net, [trainer], [step])
        checkpoint.save(folder, net, trainer)
        return found

    sides = [Side(kv), Side(kv), Side(kv.split(kv.rank < 2)), Side(kv, alone=True), Side(kv)]
    for step, (side, takers) in enumerate(zip(sides, [4, 4, 2, 1, 4])):
        found = hand_on(side, step) if kv.rank < takers else None
        kv.barrier()
        assert ('"parts"' in (folder / "manifest.json").read_text()) != side.alone
        kv.barrier()
    if kv.rank == 0:
        oracle = Side(kv, alone=True)
        net, trainer = start(oracle, "adam")
        for step, side in enumerate(sides):
            train(Side(side.kv, alone=True), net, [trainer], [step])
        assert_close(found, weights(net))


@pytest.mark.ranks(4)
def test_on_a_mesh_each_line_of_data_holds_the_table(kv, folder):
    def scenario(side):
        net = Model(side)
        mx.random.seed(0 if side.alone else kv.rank)
        net.initialize(mx.init.Xavier())
        trainer = side.trainer(net, "adagrad")
        train(side, net, [trainer], range(2))
        if not side.alone:
            checkpoint.save(folder, net, trainer)
            train(side, net, [trainer], [0])
            checkpoint.load(folder, net, trainer)
        return train(side, net, [trainer], range(2, 4))

    compare(kvstore_hvd.Mesh(tensor=2).data, scenario)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("kind", "init", "mode"),
    [
        (nn.ShardedEmbedding, mx.init.Xavier(), "numpy_mode"),
        (nn.ShardedEmbedding, mx.init.Normal(), "numpy_mode"),
        (nn.ShardedEmbedding, mx.init.Constant(np.arange(33)), "legacy_mode"),
        (nn.SlicedEmbedding, mx.init.MSRAPrelu(), "numpy_mode" if MXNET_2 else "legacy_mode"),
    ],
    ids=["uniform", "normal", "constant", "sliced"],
)
def test_a_large_table_is_drawn_in_pieces_as_one_process_draws_it(
    kv, kind, init, mode, request, monkeypatch
):
    def draw(table, seed):
        mx.random.seed(seed)
        net = sequence(table, gluon.nn.Dense(2, in_units=33))
        table.initialize(init)
        net[1].initialize(mx.init.Uniform())
        return weights(net)

    request.getfixturevalue(mode)
    monkeypatch.setattr(drawing, "LEAST_PIECE", 1_200_000)
    monkeypatch.setattr(drawing, "draw_whole", None)
    found = draw(kind(70_001, 33, kvstore=kv), kv.rank)
    assert_identical(kv, {"table": found["0.weight"]})
    if isinstance(init, mx.init.Constant):
        assert (found["0.weight"] == init.value).all()
    elif kv.rank == 0:
        assert_close(found, draw(gluon.nn.Embedding(70_001, 33), 0), 0)


@pytest.mark.ranks(2, 3)
def test_an_initializer_that_needs_the_whole_of_a_large_table_is_refused(kv):
    with pytest.raises(ValueError, match="would need the whole table"):
        nn.ShardedEmbedding(2**20, 8, kvstore=kv).initialize(mx.init.Orthogonal())


@pytest.mark.parametrize("bad", [ROWS, -1, np.nan])
def test_an_id_out_of_range_is_an_error_on_all_ranks(kv, bad):
    table, last = known_table(kv), kv.num_workers - 1
    with pytest.raises(IndexError, match=f"Rank {last} has looked up the id {bad}, but"):
        table(array([1, bad if kv.rank == last else 2]))
    assert_array_equal(table(array([kv.rank])).asnumpy(), VALUES[[kv.rank]])


@pytest.mark.ranks(2, 3)
def test_misuses_say_their_cause(kv):
    table = known_table(kv)
    with pytest.raises(ValueError, match="same store"):
        gluon.Trainer(table.collect_params(), "sgd", kvstore=None)
    with pytest.raises(RuntimeError, match="cannot use it directly"), autograd.record():
        table.weight.data()
    with pytest.raises(ValueError, match="use Gluon's Embedding"):
        nn.ShardedEmbedding(1, WIDTH, kvstore=kv)
    with pytest.raises(ValueError, match="on one device"):
        table.weight.reset_ctx([mx.cpu(0), mx.cpu(1)])
    short = nn.ShardedEmbedding(3000, 1, kvstore=kv)
    short.initialize()
    with pytest.raises(ValueError, match="int32 or int64"):
        short(array([2500], "float16"))
    if kv.rank == 0:
        table.weight.set_data(array(2 * VALUES))
    with pytest.raises(RuntimeError, match="have not loaded the same values"):
        table(array([0]))


def test_copies_are_tables_of_their_own(kv):
    table = known_table(kv)
    for other in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        other.cast("float64")
        other.weight.reset_ctx(mx.cpu(1))
        trainer = gluon.Trainer(other.collect_params(), "sgd", {"learning_rate": 1}, kvstore=kv)
        with autograd.record():
            output = other(array([5]))
        output.backward()
        trainer.step(kv.num_workers)
        assert_near(other(array([5])).asnumpy(), VALUES[[5]] - 1)
    assert_array_equal(table(array([5])).asnumpy(), VALUES[[5]])


@pytest.mark.ranks(1)
def test_without_a_store_any_trainer_trains_it():
    table = known_table(None)
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 1})
    with autograd.record():
        output = table(array([5, 5, 6]))
    output.backward()
    trainer.step(1)
    assert_near(table(array([4, 5, 6])).asnumpy(), VALUES[4:7] - [[0], [2], [1]])


@pytest.mark.ranks(2, 3)
def test_a_table_in_a_batch_that_one_rank_alone_has_dropped_is_refused(kv):
    table, head = nn.ShardedEmbedding(ROWS, WIDTH, kvstore=kv), gluon.nn.Dense(1, in_units=WIDTH)
    net = sequence(table, head)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=kv)
    with autograd.record():
        loss = net(array(np.arange(2)))
    loss.backward()
    if kv.rank == 0:
        with autograd.record():
            loss = head(array(VALUES))
        loss.backward()
    with pytest.raises(RuntimeError, match="different numbers of backward passes"):
        trainer.step(2)
