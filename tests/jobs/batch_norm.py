"""With every BatchNorm covering all ranks, uneven parts must give what MXNet gives for the
whole. Then rank 1 ends while the others wait for it in an operator, which must fail the job."""

import itertools
import os

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, array, assert_identical, assert_near, parameters
from mxnet.gluon.model_zoo import vision

import kvstore_hvd
from kvstore_hvd.split import batch_norm
from kvstore_hvd.store import internals

kv = kvstore_hvd.create()
batch_norm.install(internals(kv).group)
OWNERS = np.repeat(range(kv.num_workers), [3, 1, 2][: kv.num_workers])
OWN, ALL = kv.rank == OWNERS, OWNERS >= 0


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def compare(run, tolerance, case):
    """`run(rows)` returns arrays of samples, parts of sums, and what all ranks must have alike."""
    samples, parts, common = run(OWN)
    with batch_norm.local():
        expected = run(ALL)
    assert_identical(kv, dict(enumerate(common)))
    sums = [kv.allreduce(mx.nd.array(part, dtype=part.dtype)).asnumpy() for part in parts]
    own_samples = [x[OWN] for x in expected[0]]
    pairs = zip([*samples, *sums, *common], [*own_samples, *expected[1], *expected[2]])
    for index, (found, wanted) in enumerate(pairs):
        scale = max(np.abs(wanted).max(), 1)
        assert_near(found / scale, wanted / scale, tolerance, f"array {index} of {case}")


def operator(shape, axis, dtype, request, fix_gamma=False, shift=0):
    def run(rows):
        whole = len(OWNERS), *shape
        x, head = (mx.nd.array(normal(*whole, seed=i)[rows], dtype=dtype) for i in (0, 1))
        x += shift
        wide = "float64" if dtype == "float64" else "float32"
        own = [mx.nd.array(normal(whole[axis], seed=i) ** 2, dtype=wide) for i in range(2, 6)]
        for value, wanted in zip((x, *own), (request, "add", request)):
            value.attach_grad(wanted)
        if request == "add":
            x.grad[:] = 1
        with mx.autograd.record():
            y, *moments = mx.nd.BatchNorm(
                x, *own, 0.01, 0.7, fix_gamma, output_mean_var=True, axis=axis
            )
        before = own[2].asnumpy()
        y.backward(head)
        groups = [y, x.grad], [own[0].grad, own[1].grad], [*moments, *own]
        found = [[value.asnumpy() for value in group if value is not None] for group in groups]
        return *found[:2], [*found[2], before]

    tolerance = {"float16": 1e-2, "float32": 1e-5, "float64": 1e-7}[dtype]
    compare(run, tolerance, (shape, axis, dtype, request))


def operators():
    shapes = ((5,), 1), ((3, 7, 3), 1), ((2, 3, 19), -1), ((2, 32, 3, 3), 2), ((600,), 1)
    for (shape, axis), dtype in itertools.product(shapes, ("float32", "float64", "float16")):
        operator(shape, axis, dtype, "write")
    operator((3, 9), 1, "float32", "add")
    operator((3, 9), 1, "float32", "null")
    operator((3, 9), 1, "float32", "write", fix_gamma=True)
    operator((3, 9), 1, "float64", "write", shift=1e6)


def resnet():
    mx.random.seed(0)
    net = vision.ResNetV1(vision.BasicBlockV1, [1, 1], [16, 16, 32], classes=3)
    net.initialize(mx.init.Xavier())
    net(array(IMAGES[:1]))
    for value in parameters(net).values():
        value.set_data(array(kv.broadcast_object(value.data().asnumpy())))
    return net


def block(net, **flags):
    def run(rows):
        statistics = [p for p in parameters(net).values() if p.grad_req == "null"]
        for value in statistics:
            value.data()[:] = 1
        net.hybridize(**flags)
        for _ in range(2):
            with mx.autograd.record():
                y = net(array(IMAGES[rows]))
                loss = y * array(HEADS[rows])
            loss.backward()
        gradients = [p.grad().asnumpy() for p in parameters(net).values() if p not in statistics]
        return [y.asnumpy()], gradients, [value.data().asnumpy() for value in statistics]

    compare(run, 2e-3, flags)


def module(net):
    def run(rows):
        x = mx.nd.array(IMAGES[rows])
        model = mx.mod.Module(net(mx.sym.var("data")), label_names=None)
        model.bind([("data", x.shape)])
        values = {name: value.data() for name, value in net.collect_params().items()}
        model.set_params(values, values, allow_extra=True)
        model.forward(mx.io.DataBatch([x]), is_train=True)
        model.backward([mx.nd.array(HEADS[rows])])
        gradients = [copies[0] for copies in model._exec_group.grad_arrays]
        groups = model.get_outputs(), gradients, model.get_params()[1].values()
        return [[value.asnumpy() for value in group] for group in groups]

    compare(run, 2e-3, "a Module")


def normalized(x):
    with mx.autograd.train_mode():
        weights = (mx.nd.ones(x.shape[1]) for _ in range(4))
        return mx.nd.BatchNorm(mx.nd.array(x), *weights).asnumpy()


def others():
    mx.random.seed(1)
    expected = mx.nd.random.uniform(shape=3).asnumpy()
    mx.random.seed(1)
    x = normal(4, 3)
    with batch_norm.local():
        plain = normalized(x)
    assert_near(normalized(x), plain)
    if kv.rank == 0:
        mx.nd.BatchNorm(mx.nd.array(x), *(mx.nd.ones(3) for _ in range(4))).wait_to_read()
    assert_near(mx.nd.random.uniform(shape=3).asnumpy(), expected, 0)
    if kv.rank == 0:
        if not (child := os.fork()):
            os._exit(int(not np.allclose(normalized(x), plain, atol=1e-5)))
        assert os.waitpid(child, 0)[1] == 0


def disagreement():
    (x := mx.nd.array(normal(4, 3))).attach_grad()
    with mx.autograd.record():
        y = mx.nd.BatchNorm(x, *(mx.nd.ones(3) for _ in range(4)))
    y.wait_to_read()
    if kv.rank == 1:
        y.backward()
    with pytest.raises(mx.MXNetError, match="ranks disagree"):
        mx.nd.waitall() if kv.rank == 1 else normalized(normal(4, 3))


IMAGES, HEADS = normal(len(OWNERS), 3, 40, 40), normal(len(OWNERS), 3, seed=1)
operators()
others()
disagreement()
mx.npx.set_np(MXNET_2, MXNET_2)
net = resnet()
for flags in ({"active": False}, {}, {"static_alloc": True, "static_shape": True}):
    block(net, **flags)
if not MXNET_2:
    module(net)
kv.barrier()
print("all equal", flush=True)
mx.npx.reset_np()
if kv.rank != 1:
    normalized(normal(4, 3))
