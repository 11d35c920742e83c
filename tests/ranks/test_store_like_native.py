"""Unusual calls that MXNet's own store accepts or refuses, made on both stores."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from kit import Side, assert_close, assert_near, both_modes, mlp, weights

import kvstore_hvd
from kvstore_hvd.events import store_summed
from kvstore_hvd.mxcompat import pickling

STYPES = ["default", "row_sparse", "csr"]


@pytest.fixture(params=[False, True], ids=["legacy shapes", "numpy shapes"])
def shapes(request):
    with mx.util.np_array(False), mx.np_shape(request.param):
        yield


def table(seed, stype="default", dtype="float32"):
    values = np.random.default_rng(seed).integers(1, 9, (5, 2))
    values[seed % 5] = 0
    return mx.nd.array(values, dtype=dtype).tostype(stype)


def blank(stype="default"):
    return mx.nd.zeros((5, 2), stype=stype)


def like_native(kv, calls):
    """`calls(store, ranks)` pushes the values of `ranks`, and returns arrays."""
    native = mx.kv.create("local")
    expected = calls(native, range(kv.num_workers))
    mx.nd.waitall()  # freeing a native store that has sums queued can crash
    found = calls(kv, [kv.rank])
    assert [one.stype for one in found] == [one.stype for one in expected]
    assert_near([one.asnumpy() for one in found], [one.asnumpy() for one in expected])


@pytest.mark.parametrize("names", [[7, 2, 4], ["b", "c", "a"]])
def test_outputs_may_be_inputs_and_each_other(kv, shapes, names):
    def calls(store, ranks):
        first, second, shared = blank(), table(9), blank()
        store.broadcast(names[:2], [second, first], out=[first, second])
        store.init(names[2], blank())
        inputs = [[table(3 * rank + turn) for rank in ranks] for turn in range(3)]
        # MXNet's store would keep a lone input itself as the value.
        inputs = [[*arrays, blank()] for arrays in inputs]
        store.pushpull(names, inputs, out=[inputs[1][0], inputs[2][0], inputs[0][0]])
        store.pull(names[::-1], out=[shared] * 3)
        return [first, second, shared, *(arrays[0] for arrays in inputs)]

    like_native(kv, calls)


@pytest.mark.parametrize("stored", STYPES)
def test_any_storage_type_is_initialised_and_pulled(kv, shapes, stored):
    def calls(store, ranks):
        store.init(["full", "empty"], [table(ranks[0], stored), blank(stored)])
        outputs = []
        for key in ("full", "empty"):
            for ignore_sparse in (True, False):
                outputs += [table(8), table(8, stored)]
                store.pull(key, out=outputs[-2:], ignore_sparse=ignore_sparse)
        return outputs

    like_native(kv, calls)


@pytest.mark.parametrize("updater", [None, "function", "sgd"])
@pytest.mark.parametrize("stored", STYPES[:2])
def test_sparse_pushes(kv, shapes, stored, updater):
    def calls(store, ranks):
        store.init(0, mx.nd.ones((5, 2)).tostype(stored))
        if updater == "sgd":
            store.set_optimizer(mx.optimizer.SGD(learning_rate=0.1, momentum=0.5))
        elif updater:
            store._set_updater(lambda _, received, kept: (kept + received).copyto(kept))
        outputs = []
        for turn in range(3):
            sent = [
                table(r + turn, "row_sparse") if r < turn else blank("row_sparse") for r in ranks
            ]
            store.push(0, sent)
            outputs.append(blank())
            store.pull(0, out=outputs[-1])
        if stored == "row_sparse":
            outputs.append(blank(stored))
            store.row_sparse_pull(0, out=outputs[-1], row_ids=mx.nd.array([[3, 1], [3, 0]]))
        return outputs

    like_native(kv, calls)


def test_a_keys_arrays_may_differ_in_dtype_and_storage(kv, shapes):
    def calls(store, ranks):
        out, forms = blank(), [(), ("row_sparse",), ("default", "float64")]
        store.init(0, blank())
        store.pushpull(0, [table(rank, *form) for rank in ranks for form in forms], out=out)
        return [out]

    like_native(kv, calls)


def test_objects_may_hold_sparse_arrays(kv, shapes):
    def arrays(rank):
        return [one for stype in STYPES for one in (table(rank, stype, "float64"), blank(stype))]

    with mx.np_shape(not mx.is_np_shape()):
        from_other_mode = pickling.dumps(arrays(0)[2:])
    for found, expected in [
        (kv.broadcast_object(arrays(kv.rank)), arrays(0)),
        (kv.allgather_object(arrays(kv.rank))[-1], arrays(kv.num_workers - 1)),
        (pickle.loads(from_other_mode), arrays(0)[2:]),
    ]:
        assert [(a.stype, a.dtype) for a in found] == [(a.stype, a.dtype) for a in expected]
        assert_near([a.asnumpy() for a in found], [a.asnumpy() for a in expected])


@pytest.mark.parametrize(
    ("call", "released"),
    [
        (lambda kv: kv.push(1.5, blank()), TypeError),
        (lambda kv: kv.push("k", [np.ones(2)]), TypeError),
        (lambda kv: kv.push(["k", "l"], [blank()]), ValueError),
        (lambda kv: kv.push("k", blank("csr")), TypeError),
        (lambda kv: kv.pull("k"), TypeError),
        (lambda kv: kv.pull("unknown", out=blank()), KeyError),
        (lambda kv: kv.pull("k", out=mx.nd.zeros(3)), ValueError),
        (lambda kv: kv.init("l", [blank(), blank()]), ValueError),
        (lambda kv: kv.row_sparse_pull("k", blank(), row_ids=mx.nd.ones(1)), TypeError),
        (lambda kv: kv.save_optimizer_states("unused"), RuntimeError),
        (lambda kv: kv.load_optimizer_states("unused"), RuntimeError),
        (lambda kv: kv.set_gradient_compression({"type": "zip"}), ValueError),
    ],
)
def test_errors_have_mxnets_class_too(kv, legacy_mode, call, released):
    native = mx.kv.create("device")
    for store in (native, kv):
        store.init("k", blank())
    with pytest.raises((AssertionError, mx.MXNetError)) as theirs:
        call(native)
    with pytest.raises(released) as ours:
        call(kv)
    restored = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(restored, theirs.type)
    assert (type(restored), str(restored)) == (ours.type, str(ours.value))


@both_modes
def test_a_trainers_states_are_saved_through_the_store(kv, sharded, folder):
    results = []
    for save, load in (
        ("save_states", "load_states"),
        ("save_optimizer_states", "load_optimizer_states"),
    ):
        side = Side(kv, sharded=sharded)
        net = side.start(mlp())
        trainer = side.trainer(net, "sgd", {"momentum": 0.9})
        owner = trainer if save == "save_states" else kv
        side.train(net, trainer, 1)
        getattr(owner, save)(str(folder / save))
        side.train(net, trainer, [1, 2])
        getattr(owner, load)(str(folder / save))
        side.train(net, trainer, [3])
        results.append(weights(net))
    assert kv._updater.optimizer is trainer.optimizer
    assert_close(*results)


def test_a_copy_is_the_store_and_a_stray_pickle_says_what_it_is():
    kv = kvstore_hvd.create()
    data, place = pickle.dumps(kv), (kv.rank, kv.num_workers, kv.local_rank)
    assert copy.copy(kv) is copy.deepcopy(kv) is pickle.loads(data) is kv
    del kv
    stray = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert (stray.rank, stray.num_workers, stray.local_rank) == place
    with pytest.raises(RuntimeError, match=r"unpickled.*mx.kv.create"):
        stray.pushpull(0, blank())


@pytest.mark.parametrize("threads", [1, 3])
def test_ranks_may_begin_to_use_their_stores_in_any_order(kv, threads):
    onlookers = [kvstore_hvd.create() for _ in range(kv.rank)]
    stores = [kvstore_hvd.create() for _ in range(3)]
    onlookers += [kvstore_hvd.create() for _ in range(kv.rank == 0)]
    values = [mx.nd.array([10**index]) for index in range(3)]
    with ThreadPoolExecutor(threads) as pool:
        order = np.roll(range(3), kv.rank)
        list(pool.map(lambda index: stores[index].pushpull("loss", values[index]), order))
    assert [one.asscalar() / kv.num_workers for one in values] == [1, 10, 100]


@pytest.mark.parametrize("call", ["pushpull", "allreduce"])
def test_stores_from_different_lines_are_matched_only_if_both_orders_agree(kv, call):
    def make():
        if kv.rank == 0:
            return [kvstore_hvd.create() for _ in range(2)]
        return [kvstore_hvd.create() for _ in range(2)]

    def total(store):
        value = mx.nd.ones(1)
        if call == "allreduce":
            return store.allreduce(value).asscalar()
        store.pushpull(0, value)
        return value.asscalar()

    assert [total(store) for store in make()] == [kv.num_workers] * 2
    stores = make()
    if kv.num_workers > 1:
        with pytest.raises(RuntimeError, match="Make the stores by the same lines"):
            total(stores[kv.rank == 0])
    assert [total(store) for store in stores] == [kv.num_workers] * 2


def test_a_store_that_only_one_rank_makes_does_not_count(kv):
    stores = [kvstore_hvd.create() for _ in range(1 + kv.rank)]
    value = mx.nd.ones(1)
    stores[-1].pushpull(0, value)
    assert value.asscalar() == kv.num_workers


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_a_key_with_an_updater_keeps_one_array(kv, legacy_mode, compression):
    out = mx.nd.zeros(1000)

    def add(_key, total, stored):
        stored += total

    kv.set_gradient_compression({"type": compression})
    kv._set_updater(add)
    kv.init(0, out)
    for _ in range(30):
        kv.pushpull(0, mx.nd.ones(1000), out=out)
    assert_near(out.asnumpy(), 30 * kv.num_workers)
    assert elements_held(kv._keys) == 1001


def elements_held(owner):
    seen, waiting = {}, [owner._values, owner._buffers]
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type):
            seen[id(one)] = one
            waiting += gc.get_referents(one)
    return sum(one.size for one in seen.values() if isinstance(one, mx.nd.NDArray))


def test_listeners_learn_which_arrays_hold_a_sum(kv, legacy_mode, monkeypatch):
    heard, own, out = [], table(kv.rank), blank()
    monkeypatch.setattr(store_summed, "listeners", [lambda _, found: heard.extend(map(id, found))])
    kv.broadcast(0, own, out=out)
    kv.pushpull(0, own)
    kv.pull(0, out=out)
    kv.set_optimizer(mx.optimizer.SGD())
    kv.pushpull(0, own)
    assert heard == [id(own), id(out)]
