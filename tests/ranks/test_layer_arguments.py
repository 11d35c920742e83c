"""Our layers take what the Gluon layers that they stand for take."""

import copy
import pickle
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, assert_close, assert_near, only_mxnet_1, parameters, sequence, weights
from models import assert_parts_close
from mxnet import gluon

from kvstore_hvd import nn

pytestmark = pytest.mark.splits


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def started(net, contexts=None):
    mx.random.seed(0)
    net.initialize(mx.init.Xavier(), contexts)
    return net


def dense_pairs(kv):
    sliced = (
        nn.ColumnDense(7, "tanh", in_units=4, kvstore=kv),
        nn.RowDense(2, in_units=7, kvstore=kv),
    )
    plain = gluon.nn.Dense(7, "tanh", in_units=4), gluon.nn.Dense(2, in_units=7)
    return sequence(*sliced), sequence(*plain)


def passes(net, batches, dtype="float32", times=1, train_mode=True):
    """One batch for each device. Returns the outputs, and the inputs' gradients."""
    inputs = [array(x, dtype, mx.cpu(index)) for index, x in enumerate(batches)]
    for x in inputs:
        x.attach_grad("add" if times > 1 else "write")
    with mx.autograd.record(train_mode):
        outputs = [net(x) for x in inputs]
        losses = [y * y * y if y.size else y for y in outputs]
    for _ in range(times):
        mx.autograd.backward(losses, retain_graph=True, train_mode=train_mode)
    return [found.asnumpy() for found in (*outputs, *(x.grad for x in inputs))]


USES = {
    "two devices": {"devices": 2},
    "two backward passes that add": {"times": 2},
    "float64": {"dtype": "float64"},
    "predict mode": {"train_mode": False},
}


def prepare(nets, devices=1, **use):
    for net in nets:
        started(net, [mx.cpu(index) for index in range(devices)])
        net.cast(use.get("dtype", "float32"))
        for parameter in parameters(net).values():
            if parameter.grad_req == "write" and "times" in use:
                parameter.grad_req = "add"
    return range(devices), use


@pytest.mark.parametrize("use", USES)
def test_sliced_dense(kv, use):
    nets = dense_pairs(kv)
    devices, options = prepare(nets, **USES[use])
    batches = [normal(3, 4, seed=device) for device in devices]
    for found, expected in zip(*(passes(net, batches, **options) for net in nets)):
        assert_near(found, expected, 1e-4)
    if len(devices) == 1:
        assert_parts_close(*nets, "grad")


@pytest.mark.parametrize("empty_rank", [None, 1])
@pytest.mark.parametrize("use", [*list(USES)[1:], "no centre", "global statistics"])
def test_sync_batch_norm(kv, numpy_mode, use, empty_rank):
    settings = {"center": use != "no centre", "use_global_stats": use == "global statistics"}
    settings.update(epsilon=0.01, gamma_initializer=mx.init.Constant(0.5), in_channels=3)
    synced, plain = nn.SyncBatchNorm(**settings, kvstore=kv), gluon.nn.BatchNorm(**settings)
    devices, options = prepare([synced, plain], **USES.get(use, {}))
    owners = np.repeat([rank for rank in range(kv.num_workers) if rank != empty_rank], 3)
    batches = [normal(len(owners), 3, 2, seed=device) for device in devices]
    found = passes(synced, [x[owners == kv.rank] for x in batches], **options)
    for own, whole in zip(found, passes(plain, batches, **options)):
        assert_near(own, whole[owners == kv.rank], 1e-3)
    for own, whole in zip(synced.gamma.list_grad(), plain.gamma.list_grad()):
        assert_near(kv.allreduce(own).asnumpy(), whole.asnumpy(), 1e-3)
    if "times" not in options:  # MXNet may move its statistics in every backward pass
        assert_close(weights(synced), weights(plain), 1e-4)


def test_sync_batch_norms_input_may_change_once_the_backward_pass_is_queued(kv):
    whole, found = normal(2 * kv.num_workers, 3, 4, 4), []
    own = slice(2 * kv.rank, 2 * kv.rank + 2)
    for norm, rows in ((nn.SyncBatchNorm(kvstore=kv), own), (gluon.nn.BatchNorm(), slice(None))):
        x = array(whole[rows])
        x.attach_grad()
        started(norm)
        with mx.autograd.record():
            loss = norm(x) ** 3
        loss.backward()
        x -= x.grad
        found.append(x.asnumpy())
    assert_near(found[0], found[1][own], 1e-4)


@pytest.mark.first_cpu
def test_sync_batch_norm_keeps_its_statistics_if_no_rank_has_samples(kv, numpy_mode):
    norm = started(nn.SyncBatchNorm(in_channels=3, kvstore=kv))
    before = weights(norm)
    assert passes(norm, [normal(0, 3)])[0].shape == (0, 3)
    assert_close(weights(norm), before, 0)
    assert not norm.beta.grad().asnumpy().any()


def test_sync_batch_norm_trains_on_one_device_only(kv):
    norm = started(nn.SyncBatchNorm(kvstore=kv), [mx.cpu(0), mx.cpu(1)])
    passes(norm, [normal(2, 3)] * 2, train_mode=False)
    with pytest.raises(ValueError, match="one device a rank"):
        passes(norm, [normal(2, 3)])


def test_sliced_layers_take_an_empty_batch(kv, numpy_mode):
    attention = nn.MultiHeadAttention(6, 3, kvstore=kv)
    head = nn.ColumnDense(5, flatten=False, kvstore=kv)
    net = started(sequence(nn.SlicedEmbedding(5, 6, kvstore=kv), attention, head))
    for samples in (2, 0):
        words = array(np.ones((samples, 3)))
        with mx.autograd.record():
            loss = nn.SlicedSoftmaxCrossEntropyLoss(kvstore=kv)(net(words), words)
        loss.backward()
        assert loss.shape == (samples,)
        assert any(p.grad().asnumpy().any() for p in parameters(net).values()) == bool(samples)
    assert nn.gather(net(words), kv).shape == (0, 3, 5)


@pytest.mark.parametrize(
    "settings",
    [{"axis": 1}, {"sparse_label": False}, {"from_logits": True, "weight": 3, "batch_axis": 1}, {}],
    ids=str,
)
def test_the_arguments_of_the_loss(kv, settings):
    axis, values = settings.get("axis", -1), normal(2, 7, 7)
    dense = "sparse_label" in settings
    labels = array(np.abs(normal(2, 7, 7, seed=1)) if dense else np.arange(14).reshape(2, 7) % 3)
    if not settings:
        values[..., 3:] = -np.inf
    sliced, results = nn.SlicedSoftmaxCrossEntropyLoss(**settings, kvstore=kv), []
    for loss in (
        lambda x, y: sliced(nn.scatter(x, kv, axis), y),
        gluon.loss.SoftmaxCELoss(**settings),
    ):
        logits = array(values)
        logits.attach_grad()
        with mx.autograd.record():
            found = loss(logits, labels)
        found.backward()
        results.append({"loss": found.asnumpy(), "gradient": logits.grad.asnumpy()})
    assert_close(*results, 1e-4)


def test_a_sparse_gradient_is_refused(kv):
    with pytest.raises(ValueError, match="no sparse gradient"):
        nn.SlicedEmbedding(5, 2, sparse_grad=True, kvstore=kv)


@pytest.mark.ranks(2, 3)
def test_a_gradient_can_be_recorded_but_not_differentiated(kv):
    gradients = []
    for net in map(started, dense_pairs(kv)):
        x = array(normal(3, 4))
        x.attach_grad()
        with mx.autograd.record():
            gradients += mx.autograd.grad(net(x), [x], create_graph=True)
    assert_near(*(gradient.asnumpy() for gradient in gradients))
    with pytest.raises(mx.MXNetError, match=r"higher-order gradients.*kvstore_hvd\.nn"):
        gradients[0].backward()


@pytest.mark.parametrize("first_rank", ["has rows", "has none", "has constants"])
def test_allgather_sums_the_gradients_of_each_row(kv, numpy_mode, first_rank):
    counts = [rank + (first_rank != "has none") for rank in range(kv.num_workers)]
    owners = np.repeat(range(kv.num_workers), counts)
    rows = normal(len(owners), 2)
    heads = [normal(*rows.shape, seed=rank + 1) for rank in range(kv.num_workers)]
    x, variable = array(rows[owners == kv.rank]), kv.rank or first_rank != "has constants"
    if variable:
        x.attach_grad()
    with mx.autograd.record():
        gathered = nn.allgather(x, kv)
    assert_near(gathered.asnumpy(), rows)
    if kv.num_workers > 1:
        gathered.backward(array(heads[kv.rank]))
        if variable:
            assert_near(x.grad.asnumpy(), sum(heads)[owners == kv.rank])


@pytest.mark.parametrize("name", ["allreduce", "allgather", "reducescatter", "alltoall"])
def test_a_keyless_collective_refuses_to_drop_a_gradient(kv, name):
    collective, x = getattr(kv, name), array(normal(6, 4))
    net = started(gluon.nn.Dense(2))
    net.hybridize()
    with mx.autograd.record():
        y = net(x)
        for constant in (x, x * 2, y.detach(), y.astype("int32")):
            collective(constant)
        with pytest.raises(ValueError, match=rf"No gradient can flow back through kv.{name}\(\)"):
            collective(y)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("how", [copy.deepcopy, pickled])
@pytest.mark.first_cpu
def test_a_copy_still_spans_the_ranks(kv, how):
    sliced = started(nn.ColumnDense(7, in_units=4, gather=True, kvstore=kv))
    norm = started(nn.SyncBatchNorm(in_channels=4, kvstore=kv))
    for net, x in ((sliced, normal(3, 4)), (norm, normal(3, 4, seed=kv.rank))):
        with mx.autograd.train_mode():
            assert_near(how(net)(array(x)).asnumpy(), net(array(x)).asnumpy(), 0)


@pytest.mark.ranks(2, 3)
def test_a_slice_loads_only_on_its_own_rank(kv):
    pickles = kv.allgather_object(pickle.dumps(started(nn.RowDense(2, in_units=7, kvstore=kv))))
    with pytest.raises(pickle.UnpicklingError, match="holds only a slice"):
        pickle.loads(pickles[kv.rank - 1])


@only_mxnet_1
@pytest.mark.ranks(3)
@pytest.mark.first_cpu
def test_a_pickled_sync_batch_norm_loads_in_a_plain_process(kv):
    norm = Side(kv).start(nn.SyncBatchNorm(in_channels=1, kvstore=kv))
    script = """
import pickle, sys, mxnet as mx
norm = pickle.load(sys.stdin.buffer)
with mx.autograd.train_mode():
    print(norm(mx.nd.array([[1], [5]])).asnumpy().round(2).tolist())
"""
    if kv.rank == 0:
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, input=pickle.dumps(norm), capture_output=True, timeout=80)
        assert done.stdout.strip() == b"[[-1.0], [1.0]]", done.stderr
