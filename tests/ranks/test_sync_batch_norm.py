"""SyncBatchNorm inside a graph, and the calls in which the ranks cannot all run that graph."""

import concurrent.futures
import json

import mxnet as mx
import numpy as np
import pytest
from kit import MXNET_2, Side, array, assert_near, compare, parameters, sequence, weights
from mxnet import gluon

from kvstore_hvd import nn

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.by_horovod, pytest.mark.under_gloo]


class Branches(gluon.HybridBlock):
    """Its graph runs the two layers in another order than its code does."""

    def __init__(self, side):
        super().__init__()
        self.first, self.second = norm(side), norm(side)
        self.runs = []

    def compute(self, x):
        self.runs.append(None)
        first = self.first(x)
        return self.second(x * x + 1) * first

    if MXNET_2:
        forward = compute
    else:

        def hybrid_forward(self, _operators, x):
            return self.compute(x)


def norm(side, **options):
    if side.alone:
        return gluon.nn.BatchNorm(**options)
    return nn.SyncBatchNorm(kvstore=side.kv, **options)


def uneven(kv):
    return [3, 1, 2][: kv.num_workers]


@pytest.mark.parametrize("static", [False, True])
def test_the_model_stays_one_graph_and_exports_plain_layers(kv, folder, static):
    def scenario(side):
        branches = Branches(side)
        convolution = gluon.nn.Conv2D(16, 3, use_bias=False)
        net = side.start(sequence(convolution, branches, gluon.nn.Dense(1)))
        net.hybridize(static_alloc=static)
        found = side.train(net, side.trainer(net, "sgd", {"learning_rate": 0.01}), 3)
        assert len(branches.runs) == 1
        net.export(str(path := folder / f"{kv.rank}{side.alone}"))
        graph = path.with_name(f"{path.name}-symbol.json").read_text()
        assert [node["op"] for node in json.loads(graph)["nodes"]].count("BatchNorm") == 2
        assert "kvstore_hvd" not in graph
        return found

    compare(kv, scenario, 1e-4, sizes=uneven(kv), shape=(16, 4, 4))


@pytest.mark.first_cpu
def test_a_model_that_is_saved_with_its_graphs_holds_nothing_of_the_job(kv, folder, monkeypatch):
    (own := folder / str(kv.rank)).mkdir()
    monkeypatch.chdir(own)  # where MXNet 2.0 puts the weights, whatever the prefix

    def scenario(side):
        def model():
            with mx.name.NameManager():  # MXNet 1.9 cannot trace a model that `load` has renamed
                net = sequence(norm(side, in_channels=5), gluon.nn.Dense(1, in_units=5))
            side.start(net).hybridize()
            return net

        first, second = model(), model()
        side.train(first, side.trainer(first), 1)
        first.save("net")
        assert "kvstore_hvd" not in (own / "net-model.json").read_text()
        second.load("net")
        return side.train(second, side.trainer(second), 2)

    compare(kv, scenario, 1e-4, sizes=uneven(kv))


@pytest.mark.parametrize("odd_rank", ["is empty", "is not hybridized", "is on a thread"])
def test_all_leave_the_graph_if_one_rank_must(kv, numpy_mode, odd_rank):
    sizes = [3, 0 if odd_rank == "is empty" else 1, 2][: kv.num_workers]

    def scenario(side):
        net = side.start(sequence(Branches(side)))
        is_odd = kv.rank == 1 and not side.alone
        net.hybridize(not (is_odd and odd_rank == "is not hybridized"))
        x = side.batch(0)[0]
        x.attach_grad()
        if not side.alone:
            kv.barrier()

        def run():
            with mx.np_shape(True), mx.util.np_array(True):
                with mx.autograd.record():
                    y = net(x)
                y.backward()
            return y

        with concurrent.futures.ThreadPoolExecutor() as pool:
            y = pool.submit(run).result() if is_odd and odd_rank == "is on a thread" else run()
        found = {"output": y.asnumpy(), "gradient": x.grad.asnumpy()}
        if not side.alone:
            found = {key: np.concatenate(kv.allgather_object(found[key])) for key in found}
        return {**found, **weights(net)}

    compare(kv, scenario, 1e-4, sizes=sizes)


def test_one_rank_alone_may_take_gradients_in_predict_mode(kv):
    net = (side := Side(kv)).start(sequence(norm(side)))
    net.hybridize()
    side.backward(net, 0)
    if kv.rank == 0:
        with mx.autograd.record(train_mode=False):
            y = net(side.batch(0)[0])
        y.backward()
        assert_near(parameters(net)["0.beta"].grad().asnumpy(), np.full(5, 4))


def test_a_rank_that_is_ahead_still_serves_the_sums_before(kv):
    """A sum that rank 0 waits for comes at the end of a long chain in the others' engines."""
    net = (side := Side(kv)).start(sequence(norm(side)))
    net.hybridize()
    side.backward(net, 0)
    x, value = side.batch(1)[0], mx.nd.ones((300, 300))
    mx.nd.waitall()
    for _ in range(30):
        value = mx.nd.dot(value, value) / 300
    kv.pushpull("ahead", value, out=value)
    if kv.rank == 0:
        assert value.asnumpy()[0, 0] == kv.num_workers
    with mx.autograd.train_mode():
        net(x).wait_to_read()
    value.wait_to_read()


@pytest.mark.parametrize("difference", ["channels", "layer"])
def test_ranks_in_different_passes_all_fail(kv, difference):
    side = Side(kv)
    layers = [side.start(norm(side)) for _ in range(3)]
    with mx.autograd.record():
        outputs = [layers[step](side.batch(step)[0]) for step in range(2)]
    mx.nd.waitall()
    is_odd = kv.rank == 1
    if difference == "layer":
        outputs[is_odd].backward()
    else:
        with mx.autograd.train_mode():
            layers[2](array(np.ones((2, 4 if is_odd else 5))))
    with pytest.raises(mx.MXNetError, match="ranks disagree: this one is in the"):
        mx.nd.waitall()
    kv.barrier()
    side.backward(layers[0], 0)
    mx.nd.waitall()
