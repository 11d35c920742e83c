"""Sparse arrays exist only outside NumPy mode, which MXNet 2 starts in."""

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_allclose,
    assert_array_equal,
    both_modes,
    compare,
    parameter,
    sequence,
    weights,
)
from mxnet import gluon
from mxnet.gluon import nn

import kvstore_hvd

pytestmark = pytest.mark.under_gloo

ROWS = 40


class Words(gluon.Block):
    def __init__(self, stype="default"):
        super().__init__()
        parameter(self, "table_weight", shape=(ROWS, 3), stype=stype, grad_stype="row_sparse")
        parameter(self, "head_weight", shape=(1, 3))

    def forward(self, words, total):
        if words is not None:
            sparse = self.table_weight._stype != "default"
            table = self.table_weight.row_sparse_data(words) if sparse else self.table_weight.data()
            total = total + mx.nd.Embedding(words, table, ROWS, 3, sparse_grad=True).tanh().sum(0)
        return (total * self.head_weight.data()).sum()


def words_of(step, rank):
    """They overlap and repeat; some ranks have none; in step 2 all have the same."""
    if step == 2:
        return [1, 2, 3]
    count = [7, 0, 2][(rank + step) % 3]
    return np.random.default_rng([step, rank]).integers(0, 12, count).tolist()


def train_words(side, net, trainer, steps):
    for step in steps:
        words = [word for rank in side.ranks for word in words_of(step, rank)]
        with mx.autograd.record():
            loss = net(mx.nd.array(words) if words else None, mx.nd.ones(3) * len(side.ranks))
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    return weights(net)


def start_words(side, stype, optimizer="adam", seed=0):
    net = side.start(Words(stype), seed)
    settings = {"learning_rate": 0.1, "wd": 0.1, "lazy_update": True}
    if side.alone:  # a row_sparse weight lives in a native store
        return net, gluon.Trainer(net.collect_params(), optimizer, settings, kvstore="local")
    return net, side.trainer(net, optimizer, settings)


@pytest.mark.ranks(2, 3)
@both_modes
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_an_embedding_beside_a_dense_layer(kv, legacy_mode, sharded, stype, optimizer, folder):
    def scenario(side):
        net, trainer = start_words(side, stype, optimizer)
        first = weights(net)["table_weight"]
        train_words(side, net, trainer, [0, 2, 3])
        if side.ranks == [0]:
            net.save_parameters(str(folder / "saved alone"))
        if not side.alone:
            kvstore_hvd.checkpoint.save(folder, net, trainer)
            net, trainer = start_words(side, stype, optimizer, seed=1)
            kvstore_hvd.checkpoint.load(folder, net, trainer)
        last = train_words(side, net, trainer, [5, 6])
        assert_array_equal(last["table_weight"][12:], first[12:])  # despite the weight decay
        return last

    compare(kv, scenario, sharded=sharded)


@both_modes
@pytest.mark.parametrize("hybridized", [False, True])
def test_gluons_own_embedding(kv, sharded, hybridized):
    def scenario(side):
        net = side.start(sequence(nn.Embedding(ROWS, 3, sparse_grad=not MXNET_2), nn.Dense(1)))
        net.hybridize(hybridized)
        trainer = side.trainer(net)
        for step in range(3):
            x, y = side.batch(step)
            with mx.autograd.record():
                loss = (net(array(np.floor(abs(x.asnumpy()) * 5))) - y) ** 2
            loss.backward()
            trainer.step(sum(side.sizes))
        assert type(net[0].weight.data()) is type(x)
        return weights(net)

    compare(kv, scenario, sharded=sharded)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("optimizer", "settings", "lazy"),
    [
        ("sgd", {"wd": 0.1, "lazy_update": True}, True),
        ("sgd", {"wd": 0.1, "momentum": 0.9, "lazy_update": True}, True),
        ("sgd", {"wd": 0.1, "lazy_update": False}, False),
        ("adam", {"wd": 0.1, "lazy_update": True}, True),
        ("adam", {"lazy_update": False}, False),
        ("adagrad", {}, True),
        ("rmsprop", {"wd": 0.1}, False),
    ],
)
def test_a_ranks_other_devices_get_the_changed_rows(kv, legacy_mode, optimizer, settings, lazy):
    def scenario(side):
        contexts = [mx.cpu(0)] if side.alone else [mx.cpu(0), mx.cpu(1)]
        table = gluon.Parameter("table", shape=(ROWS, 3), grad_stype="row_sparse")
        table.initialize(mx.init.One(), contexts)
        trainer = side.trainer([table], optimizer, settings)
        for step in range(4):
            if step == 3 and not side.alone:
                table.list_data()[1][-1] = 77  # only a copy of the whole table would undo this
            # The table's first row keeps every device busy.
            words = [word for rank in side.ranks for word in [0, 0, *words_of(step, rank)]]
            for device, weight in enumerate(table.list_data()):
                own = mx.nd.array(words[device :: len(contexts)], weight.context)
                with mx.autograd.record():
                    loss = mx.nd.Embedding(own, weight, ROWS, 3, sparse_grad=True).tanh()
                loss.backward()
            trainer.step(1)
        last = table.list_data()[-1].asnumpy()
        assert_array_equal(last[:-1], table.list_data()[0].asnumpy()[:-1])
        assert side.alone or (last[-1] == 77).all() == lazy
        return {"table": last[:-1]}

    compare(kv, scenario)


def test_asking_for_a_sparse_weight_in_numpy_mode_fails_at_once(numpy_mode):
    with pytest.raises(ValueError, match=r"stype.*row_sparse"):
        Words("row_sparse").initialize()


def sparse(rows, height, scale=1):
    if not rows:
        return mx.nd.sparse.zeros("row_sparse", (height, 2))
    values = np.full((len(rows), 2), scale, "float32")
    return mx.nd.sparse.row_sparse_array((values, np.array(rows)), shape=(height, 2))


@pytest.mark.parametrize(
    "rows", [[[0, 2**24 + 1], [], [2**24 + 1, 2**24 + 3]], [[5, 2**29 + 1]] * 3, [[], [], []]]
)
def test_the_sum_covers_the_union_with_exact_indices(kv, legacy_mode, rows):
    """The table would take 8 GB if anything made it dense."""
    own = sparse(rows[kv.rank], 2**30 - 1, kv.rank + 1)
    kv.pushpull("table", own)
    union = sorted({row for held in rows[: kv.num_workers] for row in held})
    totals = [sum(r + 1 for r in range(kv.num_workers) if row in rows[r]) for row in union]
    assert own.stype == "row_sparse"
    assert own.indices.size == len(union)
    if union:
        assert own.indices.asnumpy().tolist() == union
        assert own.data.asnumpy()[:, 0].tolist() == totals
    assert kv.stats()["bytes_sent"] < 100


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_sums_of_changing_size_leave_nothing_behind(legacy_mode, dtype):
    kv = kvstore_hvd.create(average=True)
    pushed = []
    for step, count in enumerate([3, 30, 1, 60, 12, 0, 5]):
        tables = np.zeros((kv.num_workers, 64, 2, 3), dtype)
        for rank, table in enumerate(tables):
            random = np.random.default_rng([step, rank])
            rows = random.choice(64, count + rank, replace=False)
            table[rows] = random.integers(1, 9, (len(rows), 2, 3))
        own = mx.nd.array(tables[kv.rank], dtype=dtype).tostype("row_sparse")
        kv.pushpull("table", own)
        pushed.append((own, tables.mean(0)))
    for found, expected in pushed:
        assert_allclose(found.asnumpy(), expected, 1e-3)


def test_a_row_that_sums_to_zero_stays(kv, legacy_mode):
    own = sparse([3], 9, 1 if kv.rank else 1 - kv.num_workers)
    kv.pushpull(0, own)
    assert own.indices.asnumpy().tolist() == [3]


def test_row_sparse_pull_is_local_and_matches_the_native_store(kv, legacy_mode):
    pulled = []
    for store, ranks in ((kv, [kv.rank]), (mx.kv.create("local"), range(kv.num_workers))):
        store.init("t", sparse(list(range(9)), 9, ranks[0] + 1))
        store.set_optimizer(mx.optimizer.Adam(0.1))
        store.push("t", [sparse([rank, 7], 9, rank + 1) for rank in ranks])
        out = sparse([], 9)
        for _ in range(kv.rank + 1):
            store.row_sparse_pull("t", out=out, row_ids=mx.nd.array([[7, 0], [7, 4]]))
        assert out.indices.asnumpy().tolist() == [0, 4, 7]
        pulled.append(out.asnumpy())
    assert_allclose(*pulled)
    with pytest.raises(IndexError, match="no row 9"):
        kv.row_sparse_pull("t", out=out, row_ids=mx.nd.array([9]))


def test_csr_is_refused(kv, legacy_mode):
    with pytest.raises(TypeError, match="CSR is not supported"):
        Side(kv).trainer(Side(kv).start(Words("csr")))
