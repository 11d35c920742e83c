from itertools import zip_longest

import mxnet as mx
import numpy as np
import pytest
from kit import (
    Side,
    assert_allclose,
    assert_array_equal,
    assert_close,
    assert_identical,
    assert_near,
    both_modes,
    sequence,
    weights,
)
from mxnet.gluon import nn

import kvstore_hvd
from kvstore_hvd.comm.library import horovod
from kvstore_hvd.native import codecs as native
from kvstore_hvd.plans.digits import Digits
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.reduce.codecs.base import Exchange
from kvstore_hvd.reduce.encoded_sum import EncodedSum
from kvstore_hvd.reduce.half_sum import HalfSum

pytestmark = [pytest.mark.under_gloo, pytest.mark.once]

COMPRESSORS = [
    {"type": "fp16"},
    {"type": "2bit", "threshold": 0.5},
    {"type": "1bit", "threshold": 0},
    {"type": "powersgd", "rank": 2},
]
each_compressor = pytest.mark.parametrize("compression", COMPRESSORS, ids=lambda one: one["type"])


def gradient(rank, turn=0, shape=(41, 63)):
    return np.random.default_rng([rank, turn]).normal(size=shape).astype("float32")


def pushpull(kv, values):
    own = mx.nd.array(values, dtype=values.dtype)
    kv.pushpull("key", own)
    assert_identical(kv, {"sum": own.asnumpy()})
    return own.asnumpy()


@pytest.mark.parametrize("scale", [1e-12, 1, 6e4, 1e15, 0])
def test_fp16_neither_overflows_nor_underflows(kv, scale):
    kv.set_gradient_compression({"type": " FP16"})
    exact = sum(gradient(rank) * scale for rank in range(kv.num_workers))
    assert_allclose(pushpull(kv, gradient(kv.rank) * scale), exact, 0, 1e-2 * scale)


@pytest.mark.parametrize("kind", ["2bit", "1bit"])
def test_thresholds_and_error_feedback(kv, kind):
    kv.set_gradient_compression({"type": kind, "threshold": 0.75})
    residuals = np.zeros((kv.num_workers, 41, 63), "float32")
    for turn in range(4):
        gradients = [np.round(gradient(rank, turn) * 4) / 4 for rank in range(kv.num_workers)]
        residuals += gradients
        if kind == "2bit":
            sent = 0.75 * (residuals >= 0.75) - 0.75 * (residuals <= -0.75)
        else:
            sent = np.where(residuals > 0.75, 1, -1)
        residuals -= sent
        assert_array_equal(pushpull(kv, gradients[kv.rank]), sent.sum(0))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", ["2bit", "1bit"])
def test_an_average_is_the_sum_of_what_was_sent_over_the_ranks(kv, kind):
    def gradients(average):
        side = Side(kvstore_hvd.create(average=average))
        net = side.start(sequence(nn.Dense(1, in_units=5)))
        trainer = side.trainer(net, compression_params={"type": kind, "threshold": 1.5})
        side.backward(net, 0)
        trainer.allreduce_grads()
        return net[0].weight.grad().asnumpy()

    total = gradients(False)
    assert total.any()
    assert_near(gradients(True), total / kv.num_workers)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "compression",
    [{"type": "fp16"}, {"type": "2bit", "threshold": 0.1}, {"type": "1bit", "threshold": -0.3}],
    ids=lambda one: one["type"],
)
@pytest.mark.parametrize("length", [1, 7, 40, 70_001])
@pytest.mark.under_gloo(False)
@pytest.mark.ranks(3)
def test_compiled_codecs_match_the_operators_that_serve_a_gpu(kv, compression, dtype, length):
    """Pinned memory takes a GPU's way, and needs no GPU."""
    flats = [mx.nd.zeros(length, context, dtype) for context in (mx.cpu(), mx.cpu_pinned())]
    assert [native.accepts(flat) for flat in flats] == [True, False]
    settings = Compression.read(compression)
    ways = [EncodedSum(kv._group, "codec", flat, [(length,)], settings) for flat in flats]
    largest = min(float(np.finfo(dtype).max), 1e35)
    for turn, last in enumerate([0.1, -0.1, np.nan, 1, -np.inf, largest, -0.3, 0]):
        # Sizes far apart reach float16's subnormal numbers.
        values = gradient(kv.rank, turn, length) * 10.0 ** -(np.arange(length) % 12)
        values[: length // 2] = gradient(kv.rank, turn, length // 2)
        if kv.rank == turn % kv.num_workers:
            values[-1] = last
        found = []
        for flat, way in zip(flats, ways):
            flat[:] = values.astype(dtype)
            way.start()
            found.append([array.asnumpy() for array in (flat, *way.codec.memory(0).values())])
        for compiled, by_operators in zip(*found):
            np.testing.assert_array_equal(compiled, by_operators)
        assert np.isfinite(found[0][1:]).all()
        assert_identical(kv, {"sum": found[0][0]})


def quantizer(kv, monkeypatch, compression, flat, tallied):
    """By itself, a job this small would never choose tallies."""
    monkeypatch.setattr(Digits, "cheapest", lambda digits: digits._replace(tallied=tallied))
    name = f"{flat.context} {tallied}"
    return EncodedSum(kv._group, name, flat, [flat.shape], Compression.read(compression))


@pytest.mark.parametrize(
    ("kind", "threshold", "length", "dtype"),
    [
        ("1bit", 0, 1, "float32"),
        ("1bit", -0.3, 600_001, "float32"),
        ("1bit", 0.5, 1000, "float16"),
        ("2bit", 0.1, 7, "float64"),
        ("2bit", 0.1, 70_001, "float32"),
        ("2bit", 0.5, 960, "float16"),
    ],
)
@pytest.mark.ranks(2, 3)
def test_tallies_give_the_bits_of_gathered_messages(
    kv, monkeypatch, kind, threshold, length, dtype
):
    contexts = mx.cpu(), mx.cpu(), mx.cpu_pinned()
    flats = [mx.nd.zeros(length, context, dtype) for context in contexts]
    ways = [
        quantizer(kv, monkeypatch, {"type": kind, "threshold": threshold}, flat, tallied)
        for flat, tallied in zip(flats, [False, True, True])
    ]
    for turn, last in enumerate([0.1, np.nan, -np.inf, 1]):
        values = gradient(kv.rank, turn, length).astype(dtype)
        if kv.rank == turn % kv.num_workers:
            values[-1] = last
        found = []
        for flat, way in zip(flats, ways):
            flat[:] = values
            way.start()
            found.append([flat.asnumpy(), way.codec.memory(0)["residual"].asnumpy()])
        for by_tallies in found[1:]:
            for array, expected in zip(by_tallies, found[0]):
                np.testing.assert_array_equal(array, expected)
        assert np.isfinite(found[1][0]).all() == np.isfinite(last)


@pytest.mark.ranks(8)
def test_a_trainer_and_a_key_choose_tallies_and_add_in_the_order_of_the_ranks(capfd):
    kv, shape, level = kvstore_hvd.create(log=True), (300, 301), np.float32(0.1)
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.1})
    net = Side(kv).start(nn.Dense(300, use_bias=False, in_units=301))
    trainer = Side(kv).trainer(net, "sgd", {})
    residuals = np.zeros((kv.num_workers, *shape), "float32")
    for turn in range(2):
        parts = [gradient(rank, turn, shape) for rank in range(kv.num_workers)]
        residuals += parts
        sent = level * (residuals >= level) - level * (residuals <= -level)
        residuals -= sent
        with mx.autograd.record():
            loss = net.weight.data().as_nd_ndarray() * mx.nd.array(parts[kv.rank])
        loss.backward()
        trainer.step(1)
        assert_array_equal(net.weight.grad().asnumpy(), sum(sent))
        assert_array_equal(pushpull(kv, parts[kv.rank]), sum(sent))
    assert capfd.readouterr().err.count("(alltoall, ") == 4


@pytest.mark.parametrize(("kind", "threshold", "ranks"), [("1bit", 0, 16), ("2bit", 0.1, 64)])
@pytest.mark.ranks(1)
def test_the_codecs_of_many_ranks_sum_by_tallies_in_few_bytes(kind, threshold, ranks):
    """One process holds them all, and carries their messages by hand."""
    length, level = 50_001, np.float32(threshold or 1)
    random = np.random.default_rng(0)
    # Each column leans its own way, so that the sums reach both ends of their range.
    leans = random.normal(size=(ranks, length)) + np.linspace(-5, 5, length)
    sent = level * np.sign(np.round(leans) if kind == "2bit" else leans).astype("float32")
    flats = [mx.nd.array(own) for own in sent]
    compression = Compression.read({"type": kind, "threshold": threshold})
    codecs, moved = [compression.codec(flat, [flat.shape], ranks) for flat in flats], 0
    for messages in zip_longest(*(codec.messages() for codec in codecs)):
        arrays = np.stack([message.array.asnumpy() for message in messages])
        for rank, message in enumerate(messages):
            is_exchange = isinstance(message, Exchange)
            parts = arrays.reshape(ranks, ranks, -1)[:, rank] if is_exchange else arrays
            message.output[:] = parts.reshape(-1)
        moved += parts[1:].nbytes
    for flat in flats:
        assert_array_equal(flat.asnumpy(), sum(sent))
    assert moved < 2 * sent[0].nbytes / 5


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("length", [5, 70_001])
def test_halves_are_added_in_float32_and_rounded_once(kv, length):
    array = mx.nd.zeros(length, dtype="float16")
    half_sum = HalfSum(kv._group, array, "halves")
    for turn in range(2):
        parts = [gradient(rank, turn, length).astype("float16") for rank in range(kv.num_workers)]
        parts[0][0], parts[-1][-1] = np.inf, np.nan
        array[:] = parts[kv.rank]
        half_sum.start()
        expected = sum(part.astype("float32") for part in parts).astype("float16")
        np.testing.assert_array_equal(array.asnumpy(), expected)


@pytest.mark.ranks(2, 3)
def test_a_large_fp16_bucket_avoids_gloos_slow_sum(capfd):
    kv = kvstore_hvd.create(log=True)
    net = Side(kv).start(nn.Dense(257, use_bias=False, in_units=257))
    trainer = Side(kv).trainer(net, "sgd", {}, compression_params={"type": "fp16"})
    for turn in range(2):
        parts = [gradient(rank, turn, (257, 257)) for rank in range(kv.num_workers)]
        with mx.autograd.record():
            loss = net.weight.data().as_nd_ndarray() * mx.nd.array(parts[kv.rank])
        loss.backward()
        trainer.step(1)
        assert_allclose(net.weight.grad().asnumpy(), sum(parts), 0, 1e-2)
    assert_identical(kv, weights(net))
    assert ("(alltoall, " in capfd.readouterr().err) != horovod().mpi_enabled()


def test_powersgd_is_exact_for_a_low_rank_and_loses_nothing_over_time(kv):
    kv.set_gradient_compression({"type": "powersgd", "rank": 2})
    low = gradient(0, 0, (41, 2)) @ gradient(0, 1, (2, 63))
    ranks = range(kv.num_workers)
    assert_allclose(pushpull(kv, low * (kv.rank + 1)), low * sum(r + 1 for r in ranks), 0, 2e-3)
    delivered = sum(pushpull(kv, gradient(kv.rank) * (turn == 0)) for turn in range(30))
    assert_allclose(delivered, sum(map(gradient, ranks)), 0, 2e-3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("compression", "factor"), list(zip(COMPRESSORS, [1.99, 16, 31, 12])))
def test_fewer_bytes_are_sent(kv, compression, factor):
    kv.set_gradient_compression(compression)
    kv.pushpull(0, mx.nd.array(gradient(0)))
    assert 0 < kv.stats()["bytes_sent"] < gradient(0).nbytes / factor


def start(side, compression, seed=0):
    net = side.start(sequence(nn.Dense(24, "tanh", in_units=20), nn.Dense(1, in_units=24)), seed)
    return net, side.trainer(net, "sgd", {"momentum": 0.5}, compression_params=compression)


@each_compressor
def test_sharding_and_a_checkpoint_change_nothing(kv, compression, folder):
    replicated, sharded = (Side(kv, sharded=mode, shape=(20,)) for mode in (False, True))
    expected = replicated.train(*start(replicated, compression), 6)
    assert_identical(kv, expected)
    assert kv.stats()["steps"] == 6
    assert not np.array_equal(
        replicated.train(*start(replicated, None), 6)["0.weight"], expected["0.weight"]
    )

    net, trainer = start(sharded, compression)
    sharded.train(net, trainer, 3)
    kvstore_hvd.checkpoint.save(folder, net, trainer)
    net, trainer = start(sharded, compression, seed=1)
    kvstore_hvd.checkpoint.load(folder, net, trainer)
    assert_close(sharded.train(net, trainer, [3, 4, 5]), expected, 1e-6)
    assert_identical(kv, weights(net))


@both_modes
@each_compressor
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.under_gloo(False)
def test_the_sum_reaches_the_real_gradient(kv, sharded, compression, dtype):
    """Each rank's gradient is a matrix of rank 1 whose values all the compressors can send."""
    side = Side(kv, sharded=sharded)
    net = side.start(nn.Dense(16, use_bias=False, in_units=16, dtype=dtype))
    compression = {**compression, "threshold": 1} if compression["type"] == "2bit" else compression
    trainer = side.trainer(net, "sgd", {"multi_precision": True}, compression_params=compression)
    signs = np.sign(np.outer(gradient(0, 0, 16), gradient(0, 1, 16))).astype(dtype)
    before = net.weight.data().asnumpy()
    with mx.autograd.record():
        loss = net.weight.data().as_nd_ndarray() * mx.nd.array(signs, dtype=dtype)
    loss.backward()
    trainer.allreduce_grads()
    assert_allclose(net.weight.grad().asnumpy(), signs * kv.num_workers, 1e-3)
    trainer.update(kv.num_workers)
    assert_allclose(net.weight.data().asnumpy(), before - 0.05 * signs, 0, 1e-3)
    assert_identical(kv, weights(net))


@pytest.mark.parametrize(
    ("compression", "words"),
    [
        ({"type": "zip"}, "none, fp16, 2bit, 1bit, powersgd"),
        ("fp16", "needs a dict"),
        ({"type": "2bit", "treshold": 1}, "no option 'treshold'. Its options: threshold"),
        ({"type": "2bit", "threshold": 0}, "above 0"),
        ({"type": "powersgd", "rank": 1.5}, "whole number"),
    ],
)
@pytest.mark.under_gloo(False)
def test_bad_settings_are_refused_at_set_up(kv, compression, words):
    with pytest.raises(ValueError, match=words):
        kv.set_gradient_compression(compression)
    with pytest.raises(ValueError, match=words):
        start(Side(kv), compression)


@each_compressor
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.under_gloo(False)
def test_a_step_that_is_not_finite_shows_and_leaves_no_trace(kv, compression, bad):
    undisturbed = kvstore_hvd.create()
    for store in (kv, undisturbed):
        store.set_gradient_compression(compression)
    for turn in range(3):
        spoilt = gradient(kv.rank, 9)
        if kv.rank == turn % kv.num_workers:
            spoilt[40, 62] = bad
        assert not np.isfinite(pushpull(kv, spoilt)[40, 62])
        found, expected = (pushpull(store, gradient(kv.rank, turn)) for store in (kv, undisturbed))
        assert_near(found, expected, 0)


@each_compressor
@pytest.mark.under_gloo(False)
def test_a_nan_does_not_stay_in_the_padding_of_a_sharded_bucket(kv, compression):
    side = Side(kv, sharded=True)
    net = side.start(nn.Dense(1, in_units=22))
    trainer = side.trainer(net, "sgd", compression_params=compression)
    for value in (1, np.nan, 1):
        with mx.autograd.record():
            loss = net.weight.data().as_nd_ndarray() * value + net.bias.data().as_nd_ndarray()
        loss.backward()
        trainer.allreduce_grads()
        assert np.isfinite(net.weight.grad().asnumpy()).all() == (value == 1)


def two_matrices(kv, compression, dtype="float64"):
    """With another type for the second, each has a bucket of its own."""
    side = Side(kv)
    net = side.start(sequence(*(nn.Dense(41, in_units=63, use_bias=False) for _ in range(2))))
    net[1].cast(dtype)
    return net, side.trainer(net, "sgd", compression_params=compression)


def pull_weights(kv, net, turn, factors=(1, 1)):
    with mx.autograd.record():
        losses = []
        for layer, factor in zip(net, factors):
            weight = layer.weight.data().as_nd_ndarray()
            slope = mx.nd.array(gradient(kv.rank, turn) * factor, weight.context, weight.dtype)
            losses += [weight * slope] * (layer.weight.grad_req != "null")
    mx.autograd.backward(losses)


@each_compressor
@pytest.mark.under_gloo(False)
def test_a_skipped_batch_leaves_no_trace_in_the_tensors_that_stayed_finite(kv, compression):
    found = []
    for turns in ([0, 1, 2], ["bad", 0, "bad", 1, 2]):
        net, trainer = two_matrices(kv, compression)
        for turn in turns:
            if turn == "bad":
                pull_weights(kv, net, 9, (1e20, np.inf) if kv.rank == 0 else (1, 1))
            else:
                pull_weights(kv, net, turn)
            trainer.allreduce_grads()
            if np.isfinite(net[1].weight.grad().asnumpy()).all():
                trainer.update(1)
        found.append(weights(net))
    assert_close(*found, 0)


@each_compressor
@pytest.mark.under_gloo(False)
def test_a_parameter_that_is_frozen_during_a_resume_keeps_its_residual(kv, compression, folder):
    def go_on(net, trainer):
        for turn, request in enumerate(["null", "null", "write"], 1):
            net[0].weight.grad_req = request
            pull_weights(kv, net, turn)
            trainer.step(1)
        return weights(net)

    unbroken = net, trainer = two_matrices(kv, compression, "float32")
    pull_weights(kv, net, 0)
    trainer.step(1)
    for _ in range(2):
        kvstore_hvd.checkpoint.save(folder, net, trainer)
        net, trainer = two_matrices(kv, compression, "float32")
        net[0].weight.grad_req = "null"
        kvstore_hvd.checkpoint.load(folder, net, trainer)
    assert_close(go_on(net, trainer), go_on(*unbroken), 0)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_powersgd_finds_the_gradient_after_zeros_and_at_any_scale(kv, scale):
    kv.set_gradient_compression({"type": "powersgd", "rank": 2})
    low = gradient(0, 0, (41, 2)) @ gradient(0, 1, (2, 63))
    low[:5] = 0
    assert not pushpull(kv, low * 0).any()
    for _ in range(2):
        assert_near(pushpull(kv, low * np.float32(scale)) / scale, low * kv.num_workers, 2e-3)
