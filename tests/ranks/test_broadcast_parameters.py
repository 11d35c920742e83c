"""broadcast_parameters, against what root alone would have drawn."""

import copy

import mxnet as mx
import pytest
from kit import (
    Side,
    array,
    assert_close,
    assert_identical,
    compare,
    mlp,
    parameters,
    sequence,
    weights,
)
from models import assert_parts_close
from mxnet import gluon

from kvstore_hvd import Mesh, Pipeline, broadcast_parameters, nn

pytestmark = [pytest.mark.under_gloo, pytest.mark.splits]


def drawn(net, seed, contexts=None):
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier(), contexts)
    return net


def used(net):
    net(array([[1, 2, 3, 4, 5]]))
    return net


@pytest.mark.parametrize("form", ["block", "dict", "dict in another order", "list", "one by one"])
def test_every_form(kv, form):
    root = kv.num_workers - 1
    net = drawn(mlp(), kv.rank, [mx.cpu(index) for index in range(1 + kv.rank % 2)])
    own = parameters(net)
    for given in {
        "block": [net],
        "dict": [net.collect_params()],
        "dict in another order": [dict(sorted(own.items(), reverse=kv.rank == 0))],
        "list": [list(own.values())],
        "one by one": own.values(),
    }[form]:
        broadcast_parameters(given, kv, root)
    assert_close(weights(net), weights(drawn(mlp(), root)), 0)


@pytest.mark.parametrize("known_on", [None, 0, 1])
@pytest.mark.parametrize("first_user", [None, 0, 1])
def test_deferred_shapes(kv, known_on, first_user):
    root = kv.num_workers - 1
    expected = weights(used(drawn(mlp(deferred=True), root)))
    net = drawn(mlp(deferred=True), kv.rank)
    net.hybridize()
    if kv.rank == known_on:
        used(net)
    broadcast_parameters(net, kv, root)
    if kv.rank == first_user:
        used(net)
    kv.barrier()
    twin = copy.deepcopy(net[0].weight)
    assert_close(weights(used(net)), expected, 0)
    twin.shape = net[0].weight.shape
    twin._finish_deferred_init()
    assert kv.num_workers == 1 or (twin.data().asnumpy() == expected["0.weight"]).all()


def test_only_root_needs_values(kv):
    net = used(drawn(mlp(True), 0)) if kv.rank == 0 else mlp(True)
    broadcast_parameters(net, kv)
    assert_close(weights(net), weights(used(drawn(mlp(True), 0))), 0)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("trained", [slice(None), slice(2, 3)], ids=["all", "head"])
def test_beside_a_trainer(kv, deferred, trained):
    def scenario(side):
        net = side.start(mlp(deferred))
        broadcast_parameters(net, None if side.alone else kv)
        held = [p for block in list(net)[trained] for p in block.collect_params().values()]
        return side.train(net, side.trainer(held, "sgd"), 2)

    compare(kv, scenario)


@pytest.mark.parametrize("with_trainer", [False, True])
def test_a_sparse_weight(kv, legacy_mode, with_trainer):
    table = gluon.Parameter("weight", shape=(4, 2), stype="row_sparse", grad_stype="row_sparse")
    table.initialize(mx.init.Constant(kv.rank + 1))
    trainer = with_trainer and gluon.Trainer([table], "sgd", kvstore="local")
    if with_trainer:
        table.row_sparse_data(mx.nd.array([1]))
    broadcast_parameters(table, kv)
    trainer = trainer or gluon.Trainer([table], "sgd", kvstore="local")
    assert table.row_sparse_data(mx.nd.arange(4)).asnumpy().tolist() == [[1, 1]] * 4


@pytest.mark.ranks(2, 3, 8)
@pytest.mark.parametrize("in_units", [0, 5])
def test_a_slice_goes_to_those_who_hold_it(in_units):
    ranks = mx.kv.create("horovod").num_workers
    mesh = Mesh(tensor=2 if ranks == 8 else ranks)
    sliced = nn.ColumnDense(7, in_units=in_units, gather=True, kvstore=mesh.tensor)
    net = drawn(sequence(sliced, gluon.nn.Dense(2)), mesh.world.rank)
    broadcast_parameters(net, mesh.world)
    used(net)
    plain = sequence(gluon.nn.Dense(7, in_units=in_units), gluon.nn.Dense(2))
    assert_parts_close(net, used(drawn(plain, 0)), "data", 0)


@pytest.mark.ranks(2, 3)
def test_misuse_is_refused_on_all_ranks(kv):
    with pytest.raises(ValueError, match="root must be a rank"):
        broadcast_parameters(mlp(), kv, kv.num_workers)
    with pytest.raises(TypeError, match="takes a Block"):
        broadcast_parameters({"weight": array([1])}, kv)
    with pytest.raises(RuntimeError, match="not been initialized on rank 0"):
        broadcast_parameters(drawn(mlp(), 0) if kv.rank else mlp(), kv)
    with pytest.raises(ValueError, match=r"disagree.*the shape of"):
        broadcast_parameters(drawn(gluon.nn.Dense(1 + kv.rank, in_units=2), 0), kv)
    pipeline = Pipeline([gluon.nn.Dense(2, in_units=2) for _ in range(kv.num_workers)], kvstore=kv)
    pipeline.initialize()
    with pytest.raises(ValueError, match="different stages"):
        broadcast_parameters(pipeline, kv)
    net = Side(kv).start(mlp())
    broadcast_parameters(net, kv)
    assert_identical(kv, weights(net))
