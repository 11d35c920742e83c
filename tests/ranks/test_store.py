"""The KVStore interface. The oracle is MXNet's native store, fed every rank's values."""

import os

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest
from kit import assert_allclose, assert_array_equal

import kvstore_hvd

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo]

DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]


def value(rank, shape=(2, 3), dtype="float32", device=0, turn=0):
    values = np.random.default_rng([rank, device, turn]).integers(0, 9, shape)
    return mx.nd.array(values, mx.cpu(device), dtype)


def total(kv, **options):
    return sum(value(rank, **options).asnumpy() for rank in range(kv.num_workers))


def test_the_name_gives_our_store(kv):
    assert type(kv) is kvstore_hvd.Horovod
    assert isinstance(kv, mx.kv.KVStore)
    assert type(mx.kv.create("Horovod")) is kvstore_hvd.Horovod
    assert kv.type == "horovod"
    assert kv.is_capable("optimizer")
    assert kv.allgather_object(kv.rank) == list(range(kv.num_workers))
    assert (kv.local_rank, kv.local_size) == (kv.rank, kv.num_workers)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pushpull_sums_in_place_and_to_out(kv, dtype):
    own, out = value(kv.rank, dtype=dtype), mx.nd.zeros((2, 3), dtype=dtype)
    kv.pushpull("key", own, out=out)
    assert_array_equal(own.asnumpy(), value(kv.rank, dtype=dtype).asnumpy())
    kv.pushpull(3, own)
    for result in (own, out):
        assert result.dtype == np.dtype(dtype)
        assert_array_equal(result.asnumpy(), total(kv, dtype=dtype))


def test_key_lists_and_several_devices(kv):
    keys = [1, "1", "a b/ü"]
    values = [[value(kv.rank, device=d, turn=k) for d in range(3)] for k in range(3)]
    kv.pushpull(keys, values)
    for turn, arrays in enumerate(values):
        expected = sum(total(kv, device=device, turn=turn) for device in range(3))
        for device, found in enumerate(arrays):
            assert found.context == mx.cpu(device)
            assert_array_equal(found.asnumpy(), expected)


def test_scalars_empty_and_numpy_arrays(kv, numpy_mode):
    scalar, empty, vector = mx.np.array(kv.rank + 1.0), mx.np.zeros((0, 3)), mx.np.ones(4)
    first = mx.np.zeros(())
    kv.broadcast("first", scalar, out=first)
    kv.broadcast("nothing", empty, out=empty)
    kv.pushpull(["scalar", "empty", "vector"], [scalar, empty, vector])
    ranks = kv.num_workers
    assert (first.item(), scalar.item()) == (1, ranks * (ranks + 1) / 2)
    assert (scalar.shape, empty.shape, vector.tolist()) == ((), (0, 3), [ranks] * 4)


def test_one_key_in_flight_many_times(kv):
    values = [value(kv.rank, turn=turn) for turn in range(50)]
    for one in values:
        kv.pushpull("busy", one)
    for turn, one in enumerate(values):
        assert_array_equal(one.asnumpy(), total(kv, turn=turn))


def test_ranks_may_push_keys_in_different_orders(kv):
    values = {key: value(kv.rank, turn=key) for key in range(6)}
    for key in np.random.default_rng(kv.rank).permutation(6):
        kv.pushpull(key, values[key])
    for key, one in values.items():
        assert_array_equal(one.asnumpy(), total(kv, turn=key))


def test_a_key_may_change_its_shape_without_init(kv):
    for shape in [(2,), (5, 3), (2,)]:
        own = value(kv.rank, shape)
        kv.pushpull("changing", own)
        assert_array_equal(own.asnumpy(), total(kv, shape=shape))


def test_an_array_larger_than_one_message(kv):
    own = mx.nd.arange(5_000_000, dtype="int32") + kv.rank
    kv.pushpull("large", own)
    expected = np.arange(5_000_000) * kv.num_workers + sum(range(kv.num_workers))
    assert_array_equal(own.asnumpy(), expected)


@pytest.mark.parametrize("length", [3, 40_000, 4_200_003])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.by_horovod(False)
def test_a_pull_gives_the_last_sum_whatever_became_of_its_output(length, average):
    kv, base = kvstore_hvd.create(average=average), np.arange(length, dtype="float32") % 1000
    found = []
    for turn in range(4):  # ranks differ in whether they sum in place
        own, pulled = mx.nd.array(base * turn + 6 * kv.rank), mx.nd.empty(length)
        out = own if (turn + kv.rank) % 3 else mx.nd.empty(length)
        kv.pushpull("key", [own], out)
        found.append((out.copy(), pulled))
        out[:] = -1
        kv.pull("key", pulled)
    for turn, arrays in enumerate(found):
        mean = base * turn + 3 * (kv.num_workers - 1)
        for array in arrays:
            assert_array_equal(array.asnumpy(), mean if average else mean * kv.num_workers)


def test_a_sum_in_place_of_arrays_in_mkldnns_layout(kv, legacy_mode):
    x = mx.nd.ones((2, 64, 16, 16))
    options = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 64, "no_bias": True}
    values = np.random.default_rng(0).integers(0, 4, (64, 64, 3, 3))
    plain = mx.nd.Convolution(x, mx.nd.array(values), **options).asnumpy()
    for _ in range(20):
        weight = mx.nd.array(values)
        features = mx.nd.Convolution(x, weight, **options)
        kv.pushpull(["weight", "features"], [weight, features])
        assert_array_equal(weight.asnumpy(), values * kv.num_workers)
        assert_array_equal(features.asnumpy(), plain * kv.num_workers)


def test_repeated_calls_whose_keys_swap_their_arrays(kv):
    for _ in range(3):
        first, second = value(kv.rank), value(kv.rank, turn=1)
        kv.pushpull([0, 1], [first, second], [second, first])
        assert_array_equal(first.asnumpy(), total(kv, turn=1))
        assert_array_equal(second.asnumpy(), total(kv))


def pushes_and_pulls(store, ranks, turns=range(3)):
    history = []
    for turn in turns:
        store.push("w", [value(rank, turn=turn) for rank in ranks])
        history.append(mx.nd.zeros((2, 3)))
        store.pull("w", out=history[-1])
    return [one.asnumpy() for one in history]


def halve_and_add(_key, received, stored):
    stored[:] = stored / 2 + received


@pytest.mark.parametrize("updater", ["none", "function", "adam"])
def test_init_push_pull(kv, legacy_mode, updater):
    native = mx.kv.create("local")
    for store, rank in ((kv, kv.rank), (native, 0)):
        store.init("w", value(rank, turn=9))
        if updater == "function":
            store._set_updater(halve_and_add)
        elif updater == "adam":
            store.set_optimizer(mx.optimizer.Adam(0.1))
    assert_allclose(
        pushes_and_pulls(kv, [kv.rank]), pushes_and_pulls(native, range(kv.num_workers))
    )


def test_optimizer_states_resume_in_a_native_store(kv, legacy_mode, folder):
    kv.init("w", value(kv.rank))
    kv.set_optimizer(mx.optimizer.Adam(0.1))
    reached = pushes_and_pulls(kv, [kv.rank])[-1]
    kv.save_optimizer_states(folder / "states", dump_optimizer=True)
    expected = pushes_and_pulls(kv, [kv.rank], range(3, 5))
    for store, ranks in (("local", range(kv.num_workers)), ("horovod", [kv.rank])):
        resumed = mx.kv.create(store)
        resumed.init("w", mx.nd.array(reached))
        resumed.set_optimizer(mx.optimizer.Adam())
        resumed.load_optimizer_states(str(folder / "states"))
        assert_allclose(pushes_and_pulls(resumed, ranks, range(3, 5)), expected, 1e-6)


def test_pull_is_local(kv):
    out = mx.nd.zeros((2, 3))
    kv.init(0, value(kv.rank))
    for _ in range(kv.rank + 1):
        kv.pull(0, out=out)
    assert_array_equal(out.asnumpy(), value(0).asnumpy())


def test_average_by_argument_and_by_variable(kv, monkeypatch):
    monkeypatch.setitem(os.environ, "KVSTORE_HVD_AVERAGE", " True\r")
    stores = mx.kv.create("horovod"), kvstore_hvd.create(average=False)
    for store, divisor in zip(stores, (kv.num_workers, 1)):
        own = value(kv.rank)
        store.pushpull(0, own)
        assert_allclose(own.asnumpy(), total(kv) / divisor, 1e-6)


def test_beside_the_users_own_horovod(kv):
    hvd.init()
    ours, theirs = value(kv.rank), value(kv.rank, turn=1)
    kv.pushpull("same name", ours)
    hvd.allreduce_(theirs, name="same name", op=hvd.Sum)
    assert_array_equal(ours.asnumpy(), total(kv))
    assert_array_equal(theirs.asnumpy(), total(kv, turn=1))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda kv: kv.pushpull("k", np.ones(2)), TypeError, "'k'.*MXNet array"),
        (lambda kv: kv.pushpull(1.5, value(0)), TypeError, "int or a str, not 1.5"),
        (lambda kv: kv.pushpull([1, 2], [value(0)]), ValueError, r"\[1, 2\] need a list of 2"),
        (lambda kv: kv.pushpull("k", value(0), out=value(0, (3,))), ValueError, "'k' has shape"),
        (lambda kv: kv.pushpull("k", [value(0), value(0, (3,))]), ValueError, "'k'.*differ"),
        (lambda kv: kv.pushpull("k", value(0).astype("bool")), TypeError, "'k'.*cannot send bool"),
        (lambda kv: kv.push("k", value(0).tostype("csr")), TypeError, "'k'.*CSR"),
        (lambda kv: kv.pull("k", out=value(0)), KeyError, "'k' has no value"),
        (lambda kv: kv.init("k", [value(0), value(0)]), ValueError, "'k'.*one value"),
        (lambda kv: kv.save_optimizer_states("unused"), RuntimeError, "set_optimizer first"),
        (lambda kv: kv.is_capable("flying"), ValueError, "'optimizer'"),
        (lambda kv: kvstore_hvd.create(timeuot=3), TypeError, "'timeuot'.*timeout"),
        (lambda kv: kvstore_hvd.create(timeout=-1), ValueError, "positive number of seconds"),
        (lambda kv: kvstore_hvd.create(comm="world"), TypeError, "mpi4py communicator"),
    ],
)
@pytest.mark.under_gloo(False)
@pytest.mark.by_horovod(False)
def test_bad_arguments_raise_at_the_call(kv, call, error, words):
    with pytest.raises(error, match=words):
        call(kv)
    assert kv.stats()["collectives"] == 0


@pytest.mark.parametrize(
    "option", ["average", "timeout", "bucket_bytes", "check_every", "reduce_scatter", "log"]
)
@pytest.mark.under_gloo(False)
@pytest.mark.by_horovod(False)
def test_a_bad_option_or_variable_is_named(option, monkeypatch):
    with pytest.raises(ValueError, match=f"{option} must be"):
        kvstore_hvd.create(**{option: "nonsense"})
    monkeypatch.setenv(variable := f"KVSTORE_HVD_{option.upper()}", "nonsense")
    with pytest.raises(ValueError, match=f"{variable} must be"):
        kvstore_hvd.create()
