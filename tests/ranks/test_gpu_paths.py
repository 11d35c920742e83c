"""What a CPU can show of GPUs.

The plugin is told that only cpu(0) is the host, and so takes the ways that it would for a GPU.
"""

import mxnet as mx
import numpy as np
import pytest
from fuzz import campaign
from harness import contexts
from kit import (
    Side,
    SparseEmbedding,
    array,
    assert_array_equal,
    both_modes,
    compare,
    mlp,
    only_mxnet_1,
    sequence,
    weights,
)
from mxnet.gluon import nn
from mxnet.ndarray import register

import kvstore_hvd
from kvstore_hvd import devices, randomness
from kvstore_hvd.frontends.horovod_trainer import replica_of
from kvstore_hvd.mxcompat import dropout, generators, pickling
from kvstore_hvd.params.rows import add_up

pytestmark = [pytest.mark.ranks(3), pytest.mark.splits]


@pytest.fixture(autouse=True)
def device(kv, monkeypatch):
    monkeypatch.setattr(devices, "is_host", lambda context: context == mx.cpu())
    monkeypatch.setattr(
        register, "_imperative_invoke", contexts.strict(register._imperative_invoke)
    )
    monkeypatch.setattr(randomness, "_process", randomness._Process())
    with mx.cpu(4 + kv.rank) as context:
        yield context


def test_the_check_sees_an_array_that_strays(device):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match="strayed"):
        patch.setattr(mx.nd.NDArray, "as_in_context", lambda self, _: self)
        add_up([mx.nd.ones(1, device), mx.nd.ones(1, mx.cpu())])


@pytest.mark.once
def test_random_programs_equal_one_process(kv):
    outcomes = campaign.run(kv, range(200, 212), shown=1)
    assert not any(outcome.failed for outcome in outcomes.values()), campaign.summary(outcomes)


@both_modes
def test_tensors_and_shards_start_at_multiples_of_256_bytes(kv, sharded):
    def scenario(side):
        net = side.start(mlp())
        found = side.train(net, trainer := side.trainer(net), 3)
        if not side.alone:
            (bucket,) = replica_of(trainer).gradients.buckets.all
            starts = [bucket.own_span[0] * sharded, *(slot.span[0] for slot in bucket.slots)]
            assert [4 * start % 256 for start in starts] == [0] * 7
        return found

    compare(kv, scenario, sharded=sharded)


@pytest.mark.parametrize("kind", ["fp16", "2bit", "powersgd"])
def test_compression_over_the_gaps_equals_the_hosts(kv, kind):
    def train():
        net = side.start(mlp())
        return side.train(net, side.trainer(net, "sgd", compression_params={"type": kind}), 3)

    side = Side(kv)
    found = train()
    with mx.cpu():
        expected = train()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, equal_nan=False)


def test_large_sums_go_in_one_piece(kv, device):
    counts = []
    for context in (mx.cpu(), device):
        kv.pushpull(str(context == device), value := mx.nd.ones(5 << 20, context))
        value.wait_to_read()
        before = kv.stats()["collectives"]
        kv.pushpull(str(context == device), value)
        counts.append(kv.stats()["collectives"] - before)
        assert value[-1].asscalar() == 9
    assert counts == [2, 1]


def test_sparse_values_stay_on_the_device(kv, monkeypatch):
    def scenario(side):
        net = side.start(SparseEmbedding(9, 3))
        trainer = side.trainer(net, "sgd")
        with mx.autograd.record():
            loss = net(array([row for rank in side.ranks for row in (rank, 7)], "int32")) ** 2
        loss.backward()
        trainer.step(6)
        return weights(net)

    monkeypatch.delattr("kvstore_hvd.reduce.reducers.sparse_rows._values_on_host")
    compare(kv, scenario)


def test_a_keys_buffer_follows_its_values(kv, device):
    for context, dtype in ((mx.cpu(), "float32"), (device, "float32"), (mx.cpu(), "float64")):
        kv.pushpull("key", value := mx.nd.ones(3, context, dtype))
        assert kv._keys.value("key").context == context
        assert_array_equal(value.asnumpy(), [3, 3, 3])


def test_a_pickled_array_is_copied_to_the_host_first(device, monkeypatch):
    def note(self):
        pickled.append(self.context)
        return original(self)

    pickled, original = [], mx.nd.NDArray.__getstate__
    monkeypatch.setattr(mx.nd.NDArray, "__getstate__", note)
    pickling.dumps({"a": mx.nd.ones(2, device)})
    assert pickled == [mx.cpu()]


def test_running_statistics(kv):
    net = Side(kv).start(nn.BatchNorm(in_channels=2))
    net.running_mean.set_data(array([kv.rank, 1]))
    kvstore_hvd.nn.average_running_statistics(net, kv)
    assert_array_equal(net.running_mean.data().asnumpy(), [1, 1])


def test_a_stage_without_parameters_runs_on_the_pipelines_context(kv, device):
    blocks = [nn.Dense(3, in_units=5), nn.Dense(2, in_units=3), nn.Activation("tanh")]
    with mx.cpu():
        model = kvstore_hvd.Pipeline(blocks, kvstore=kv, balance=[1, 1, 1])
        model.initialize(ctx=device)
        assert model.predict(array(np.ones((4, 5)))).context == device


def test_devices_of_ranks_that_draw_alike_get_one_seed(kv, device, monkeypatch):
    def note(seed, context=None):
        given.append((seed, context == device))
        original(seed, context)

    mx.random.seed(2)
    expected = mx.nd.random.uniform(shape=4).asnumpy()
    given, original = [], generators.seed
    monkeypatch.setattr(generators, "seed", note)
    mx.random.seed(1)
    sequence(kvstore_hvd.nn.ColumnDense(6, in_units=2, kvstore=kv)).initialize()
    assert [on_device for _, on_device in given] == [True]
    mx.random.seed(3, device)  # the script's own choice for the device stays
    mx.random.seed(2)
    assert [on_device for _, on_device in given] == [True, True]
    assert kv.allgather_object(given) == [given] * 3
    # MXNet seeds the CPU along with any device, and that has been undone.
    assert mx.nd.random.uniform(shape=4).asnumpy().tolist() == expected.tolist()


@only_mxnet_1
def test_dropout_can_be_kept_from_cudnn(monkeypatch):
    for module in (mx.nd, mx.sym, mx.npx, mx.nd.npx, mx.sym.npx):
        name = "Dropout" if hasattr(module, "Dropout") else "dropout"
        monkeypatch.setattr(module, name, getattr(module, name))
    assert nn.Dropout(0.5)(mx.sym.var("x")).list_attr()["cudnn_off"] == "False"
    dropout.switch_cudnn_off()
    assert nn.Dropout(0.5)(mx.sym.var("x")).list_attr()["cudnn_off"] == "True"
    with pytest.raises(ValueError, match="cannot repeat its dropout"):
        dropout.refuse_recurrent([mx.gluon.rnn.LSTM(4, 2, dropout=0.5)], "recompute=True")
