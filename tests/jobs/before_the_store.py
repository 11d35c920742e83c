"""A script for 2 ranks that makes its store last."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon.utils import clip_global_norm
from mxnet.util import use_np_shape

import kvstore_hvd
from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.metrics import metric
from kvstore_hvd.native import arena
from kvstore_hvd.training.metric_records import record_of


@use_np_shape
class OwnParameter(gluon.Parameter):
    """Has its own copies of MXNet's methods, from before any hook."""


@use_np_shape
class OwnTrainer(gluon.Trainer):
    pass


class CallsItsBase(gluon.Trainer):
    def step(self, batch_size):
        gluon.Trainer.allreduce_grads(self)
        gluon.Trainer.update(self, batch_size)


def patched_step(trainer, batch_size, stock=gluon.Trainer.step):
    stock(trainer, batch_size * 2)


def new_weight():
    weight = OwnParameter("weight", shape=(64,), init="zeros")
    weight.initialize()
    return weight


def backward(weight):
    with autograd.record():
        loss = weight.data() * (kv.rank + 1)
    loss.backward()


def stepped(kind, weight, clip=None, **options):
    trainer = kind([weight], "sgd", {"learning_rate": 1}, kv, **options)
    backward(weight)
    if clip:
        assert np.isclose(clip_global_norm([weight.grad()], clip), 3 * 8)
    trainer.step(1)
    return type(trainer).__name__, round(float(weight.data().asnumpy().mean()), 4)


early = new_weight()
assert arena.locate(mxcompat.legacy(early.grad()))
errors = metric.MAE()
errors.update(*[[mxcompat.in_gluon_class(mx.nd.ones(2))]] * 2)
assert mxcompat.MXNET_2 or len(record_of(errors).batches) == 1
under_way = iter(gluon.data.DataLoader(np.arange(12), 2, num_workers=1, thread_pool=True))
next(under_way)

kv = kvstore_hvd.create()

assert [batch.asnumpy()[0] for batch in under_way] == [2, 4, 6, 8, 10]
assert stepped(gluon.Trainer, early, clip=8) == ("HorovodTrainer", -1)
assert stepped(OwnTrainer, new_weight()) == ("OwnTrainer", -3)
assert stepped(CallsItsBase, new_weight(), update_on_kvstore=True) == ("CallsItsBase", -3)
ours = gluon.Trainer([weight := new_weight()], "sgd", {"learning_rate": 1}, kv)
assert stepped(lambda *given: type(ours)(*given[:3], None), new_weight())[1] == -1 - kv.rank
gluon.Trainer.step = patched_step
assert stepped(lambda *_: ours, weight) == ("Trainer", -1.5)
assert stepped(gluon.Trainer, new_weight()) == ("Trainer", -1.5)
