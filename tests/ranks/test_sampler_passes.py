"""What a script does during a sampler's pass never makes a resume or a metric silently wrong."""

import threading

import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, assert_near, mlp
from mxnet import autograd, gluon
from mxnet.gluon.contrib import estimator
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset

from kvstore_hvd import DistributedSampler, checkpoint, reduce_metric
from kvstore_hvd.mxcompat.metrics import metric

pytestmark = pytest.mark.ranks(3)


def test_an_epoch_that_is_drawn_at_once_is_saved_only_when_it_is_over(kv, folder):
    side, sampler = Side(kv), DistributedSampler(36, kv)
    net = side.start(mlp())
    state = folder, net, (trainer := side.trainer(net)), sampler
    list(sampler)
    for _ in range(2):
        side.train(net, trainer, 1)
        with pytest.raises(RuntimeError, match=r"whole epoch at once.*set_epoch"):
            checkpoint.save(*state)
    side.train(net, trainer, 1)  # the last 12 samples
    checkpoint.save(*state)
    list(sampler)
    side.train(net, trainer, 1)
    sampler.set_epoch(sampler.epoch)
    checkpoint.save(*state)


def test_threads_fetch_ahead_unless_they_draw_from_shared_generators(kv, folder, recwarn):
    def make():
        sampler = DistributedSampler(24, kv)
        data = SimpleDataset(range(24)).transform(draw)
        return sampler, DataLoader(data, 2, sampler=sampler, num_workers=2, thread_pool=True)

    def draw(index):
        if index == last:
            has_loaded_last.set()
        return mx.nd.random.uniform(shape=1).asnumpy()

    last, has_loaded_last = list(DistributedSampler(24, kv))[-1], threading.Event()
    net, (sampler, loader) = Side(kv).start(mlp()), make()
    next(batches := iter(loader))
    assert has_loaded_last.wait(60)
    checkpoint.save(folder, net, sampler=sampler, kvstore=kv)
    expected = [batch.asnumpy().tolist() for batch in batches]
    sampler, loader = make()
    checkpoint.load(folder, net, sampler=sampler, kvstore=kv)
    assert [batch.asnumpy().tolist() for batch in loader] == expected
    assert not [one for one in recwarn if "draws" in str(one.message)]


@pytest.mark.parametrize("trains", [False, True])
def test_a_metric_counts_a_repeated_sample_only_in_training(kv, trains):
    side, error = Side(kv), metric.MAE()
    net = side.start(mlp())
    trainer = side.trainer(net)
    for batch in DataLoader(np.ones(7, "float32"), 2, sampler=DistributedSampler(7, kv)):
        error.update([batch], [batch * 3])
        side.train(net, trainer, int(trains))
    if trains:
        assert reduce_metric(error, kv)[1] == 2
    else:
        with pytest.raises(ValueError, match=r"has had samples twice.*pad=False"):
            reduce_metric(error, kv)
        error.reset()
        error.update([array([1])], [array([2])])
        assert reduce_metric(error, kv)[1] == 1


def backward():
    (weight := array([1])).attach_grad()
    with autograd.record():
        loss = weight * 2
    loss.backward()
    return weight.grad


@pytest.mark.parametrize("way", ["pushpull", "optimizer", "allreduce", "figures", "none"])
def test_a_loop_that_sums_by_hand_is_training(kv, way):
    store, error = mx.kv.create("horovod"), metric.MAE()
    store.init(0, array([1]))
    if way == "optimizer":
        store.set_optimizer(mx.optimizer.SGD())
    sampler = DistributedSampler(7, kv)
    for batch in DataLoader(np.ones(7, "float32"), 2, sampler=sampler):
        error.update([batch], [batch * 3])
        gradient = array([1]) if way == "figures" else backward()
        if way == "allreduce":
            store.allreduce(gradient)
        elif way != "none":
            store.pushpull(0, gradient)
    if way in ("figures", "none"):
        with pytest.raises(ValueError, match="has had samples twice"):
            reduce_metric(error, kv)
    else:
        assert reduce_metric(error, kv)[1] == 2


def test_a_sum_after_a_pass_is_training_only_with_a_backward_pass(kv, folder):
    store, error, sampler = mx.kv.create("horovod"), metric.MAE(), DistributedSampler(7, kv)
    error.update(*[[array(list(sampler))]] * 2)
    store.pushpull(0, array([1]))
    with pytest.raises(ValueError, match="has had samples twice"):
        reduce_metric(error, kv)
    store.pushpull(0, backward())
    assert reduce_metric(error, kv)[1] == 0
    with pytest.raises(RuntimeError, match="whole epoch at once"):
        checkpoint.save(folder, Side(kv).start(mlp()), sampler=sampler, kvstore=kv)


@pytest.mark.first_cpu
def test_the_estimator_evaluates_each_sample_once(kv):
    side, loss = Side(kv), gluon.loss.L2Loss()
    net, x, y = side.start(mlp()), np.eye(7, 5, dtype="float32"), np.arange(7, dtype="float32")
    fitter = estimator.Estimator(net, loss, [], trainer=side.trainer(net))
    fitter.evaluate(DataLoader(ArrayDataset(x, y), 2, sampler=DistributedSampler(7, kv)))
    assert_near(fitter.val_metrics[-1].get()[1], loss(net(array(x)), array(y)).asnumpy().mean())
