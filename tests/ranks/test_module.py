"""The Module API of MXNet 1.9."""

import logging
import os
import re

import mxnet as mx
import numpy as np
import pytest
from kit import Side, assert_near, both_modes, compare, only_mxnet_1

import kvstore_hvd
from kvstore_hvd.frontends.module import replica_of
from kvstore_hvd.mxcompat import modules

pytestmark = only_mxnet_1
SETTINGS = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


@pytest.fixture
def kv(small_buckets, sharded, monkeypatch):
    monkeypatch.setitem(os.environ, "MXNET_UPDATE_ON_KVSTORE", str(int(sharded)))
    return small_buckets


def regression(features):
    hidden = mx.sym.FullyConnected(features, num_hidden=7, name="hidden").tanh()
    return mx.sym.LinearRegressionOutput(
        mx.sym.FullyConnected(hidden, num_hidden=1, name="out"), mx.sym.var("label")
    )


def weights(module):
    return {name: value.asnumpy() for name, value in module.get_params()[0].items()}


def prepare(side, module, shape, native=None):
    size = 4 * len(side.ranks)
    module.bind([("data", (size, *shape))], [("label", (size, 1))])
    mx.random.seed(side.ranks[0])
    module.init_params(mx.init.Normal(0.5))
    module.init_optimizer((native or "local") if side.alone else side.kv, "sgd", SETTINGS)


def step(module, x, y, **options):
    shapes = {"provide_data": [("data", x.shape)], "provide_label": [("label", y.shape)]}
    batch = mx.io.DataBatch([x], [y], **shapes, **options)
    module.forward_backward(batch)
    module.update()


@both_modes
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("named", [False, True])
def test_fit_with_a_fixed_parameter(kv, named, devices):
    def scenario(side):
        contexts = [mx.cpu(device) for device in range(1 if side.alone else devices)]
        symbol = regression(mx.sym.var("data"))
        module = mx.mod.Module(
            symbol, ["data"], ["label"], context=contexts, fixed_param_names=["out_weight"]
        )
        x, y = (mx.nd.concat(*parts, dim=0) for parts in zip(*map(side.batch, range(3))))
        mx.random.seed(side.ranks[0])
        module.fit(
            mx.io.NDArrayIter({"data": x}, {"label": y}, 4 * len(side.ranks)),
            eval_metric="mse",
            kvstore="local" if side.alone else "horovod" if named else kv,
            optimizer_params=SETTINGS,
            initializer=mx.init.Xavier(),
            num_epoch=2,
        )
        return weights(module)

    compare(kv, scenario)


class Batches(mx.io.DataIter):
    """Rank r has `lengths[r]` batches. One process has those of each step, joined."""

    def __init__(self, side, lengths):
        self.side, self.lengths, size = side, lengths, 4 * len(side.ranks)
        self.provide_data, self.provide_label = [("data", (size, 5))], [("label", (size, 1))]

    def __iter__(self):
        for turn in range(max(self.lengths[rank] for rank in self.side.ranks)):
            own = [self.side.samples(turn, r) for r in self.side.ranks if turn < self.lengths[r]]
            x, y = (mx.nd.array(np.concatenate(part)) for part in zip(*own))
            shapes = {"provide_data": [("data", x.shape)], "provide_label": [("label", y.shape)]}
            yield mx.io.DataBatch([x], [y], **shapes, bucket_key=len(x))


@both_modes
@pytest.mark.ranks(3)
@pytest.mark.parametrize("bucketing", [False, True])
@pytest.mark.parametrize("lengths", [(3, 3, 3), (2, 4, 3)])
def test_fit_trains_on_all_batches_and_reports_all_ranks(kv, bucketing, lengths):
    def scenario(side):
        figures, log = [], logging.Logger("fit")
        log.addFilter(lambda line: figures.extend(line.args[2:]))
        described = regression(mx.sym.var("data")), ["data"], ["label"]
        if bucketing:
            module = mx.mod.BucketingModule(lambda _: described, 4 * len(side.ranks), log)
        else:
            module = mx.mod.Module(*described, log)
        mx.random.seed(side.ranks[0])
        module.fit(
            Batches(side, lengths),
            Batches(side, (1, 0, 2)),
            ["mse", "loss"],
            batch_end_callback=mx.callback.log_train_metric(2, auto_reset=True),
            kvstore=None if side.alone else kv,
            optimizer_params=SETTINGS,
            initializer=mx.init.Xavier(),
            num_epoch=2,
        )
        assert len(figures) == 8
        return {**weights(module), "figures": np.array(figures)}

    compare(kv, scenario)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sharded", [False])
def test_a_rank_that_has_run_out_begins_a_speedometers_next_window_empty(kv):
    counts = []
    module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
    callbacks = [lambda at: counts.append(at.eval_metric.num_inst), mx.callback.Speedometer(4, 2)]
    options = {"eval_metric": "loss", "batch_end_callback": callbacks, "num_epoch": 1}
    module.fit(Batches(Side(kv), (3, 4, 4)), kvstore=kv, **options)
    assert counts[-1] == 2 * 4


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sharded", [False])
def test_a_speedometer_on_one_rank_shows_all_ranks(kv, caplog):
    def figures(side):
        caplog.clear()
        module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
        mx.random.seed(side.ranks[0])
        module.fit(
            Batches(side, (7, 7, 7)),
            eval_metric=["mse", "loss"],
            batch_end_callback=mx.callback.Speedometer(4, 2) if kv.rank == 0 else None,
            kvstore=None if side.alone else kv,
            initializer=mx.init.Xavier(),
            num_epoch=2,
        )
        return [float(n) for n in re.findall(r"(?:mse|loss)=(\S+)", caplog.text)]

    caplog.set_level(logging.INFO)
    found = figures(Side(kv))
    if kv.rank == 0:
        assert len(found) == 16
        assert_near(found, figures(Side(kv, alone=True)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sharded", [False])
def test_fit_with_validation_on_one_rank_and_with_no_batch_on_one(kv):
    side, module = Side(kv), mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
    seen, held_out = [], Batches(side, (2, 2, 2)) if kv.rank == 0 else None
    options = {"eval_metric": "mse", "kvstore": kv, "num_epoch": 2}
    module.fit(Batches(side, (1, 2, 1)), held_out, eval_end_callback=seen.append, **options)
    assert len(seen) == (2 if kv.rank == 0 else 0)
    with pytest.raises(ValueError, match="at least one batch on each rank"):
        module.fit(Batches(side, (1, 0, 1)), **options)


@both_modes
def test_ranks_agree_once_the_optimizer_is_set_up(kv):
    def scenario(side):
        module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
        prepare(side, module, (5,))
        return weights(module)

    compare(kv, scenario)


@both_modes
def test_set_params_and_states_files(kv, folder):
    def scenario(side):
        module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
        prepare(side, module, (5,))
        step(module, *side.batch(0))
        path = str(folder / f"{side.alone}{kv.rank}")
        module.save_optimizer_states(path)
        older = {name: mx.nd.array(value) for name, value in weights(module).items()}
        step(module, *side.batch(1))
        module.set_params(older, {})
        module.load_optimizer_states(path)
        step(module, *side.batch(2))
        return weights(module)

    compare(kv, scenario)


@both_modes
def test_ranks_in_different_buckets(kv):
    """Zeros pad the one process's batch to the longest, and add nothing to the sum over time."""

    def symbol_for(_length):
        return regression(mx.sym.var("data").sum(axis=1)), ["data"], ["label"]

    def scenario(side):
        module = mx.mod.BucketingModule(symbol_for, 3)
        prepare(side, module, (3, 5))
        for turn in range(4):
            x, y = side.batch(turn)
            lengths = [1 + (turn + rank) % 3 for rank in side.ranks]
            x *= mx.nd.array(np.arange(3) < np.repeat(lengths, 4)[:, None]).expand_dims(2)
            step(module, x[:, : max(lengths)], y, bucket_key=max(lengths))
        return weights(module)

    compare(kv, scenario, shape=(3, 5))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("bucketing", [False, True])
def test_gradients_stay_in_shared_memory_for_any_shape(bucketing):
    kv = kvstore_hvd.create(shared_memory=True, bucket_bytes=256)

    def symbol_for(_length):
        return regression(mx.sym.var("data").sum(axis=1)), ["data"], ["label"]

    def scenario(side):
        if bucketing:
            module = mx.mod.BucketingModule(symbol_for, 3)
        else:
            module = mx.mod.Module(*symbol_for(3))
        prepare(side, module, (3, 5))
        first = modules.current(module)
        held = [grads[0] for grads in first._exec_group.grad_arrays]
        for turn, length in enumerate((3, 1, 2, 3, 1)):
            x, y = side.batch(turn)
            step(module, x[:, :length], y, bucket_key=length)
        if not side.alone:
            assert replica_of(first).gradients.dense.way.endswith("buckets in shared memory")
        return {**weights(module), **{str(n): grad.asnumpy() for n, grad in enumerate(held)}}

    compare(kv, scenario, shape=(3, 5))


@both_modes
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_a_sparse_embedding(kv, stype):
    def scenario(side):
        table = mx.sym.var("table", stype=stype, init=mx.init.Normal(0.5))
        embedded = mx.sym.Embedding(mx.sym.var("data"), table, 30, 2, sparse_grad=True)
        module = mx.mod.Module(regression(embedded), ["data"], ["label"])
        with pytest.MonkeyPatch.context() as patch:
            if side.alone:  # the native store serves rows only if it does the update
                patch.setitem(os.environ, "MXNET_UPDATE_ON_KVSTORE", "1")
            prepare(side, module, (5,), mx.kv.create("local"))
        for turn in range(3):
            x, y = side.batch(turn)
            batch = mx.io.DataBatch([(x.abs() * 5).floor()], [y])
            wanted = {"table": batch.data[0]} if stype == "row_sparse" else {}
            module.prepare(batch, lambda _batch, wanted=wanted: wanted)
            module.forward_backward(batch)
            module.update()
        return weights(module)

    compare(kv, scenario)


@both_modes
def test_adding_to_a_sum_and_updating_twice(kv):
    def scenario(side):
        module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
        size = 4 * len(side.ranks)
        module.bind([("data", (size, 5))], [("label", (size, 1))], grad_req="add")
        prepare(side, module, (5,))
        for number in range(3):
            step(module, *side.batch(number))
            module.update()
        return weights(module)

    compare(kv, scenario)


@both_modes
def test_binding_again_in_mid_run(kv):
    def scenario(side):
        module = mx.mod.Module(regression(mx.sym.var("data")), ["data"], ["label"])
        prepare(side, module, (5,))
        for number in range(3):
            step(module, *side.batch(number))
            module.get_params()
            module.bind(module.data_shapes, module.label_shapes, force_rebind=True)
        return weights(module)

    compare(kv, scenario)


@both_modes
def test_a_sparse_weight_whose_rows_nobody_pulls(kv):
    def scenario(side):
        table = mx.sym.var("weight", shape=(5, 1), stype="row_sparse")
        guess = mx.sym.sparse.dot(mx.sym.var("data", stype="csr"), table)
        symbol = mx.sym.LinearRegressionOutput(guess, mx.sym.var("label"))
        module = mx.mod.Module(symbol, ["data"], ["label"])
        prepare(side, module, (5,))
        for x, y in map(side.batch, range(3)):
            step(module, x.tostype("csr"), y)
        return weights(module)

    compare(kv, scenario)


@both_modes
@pytest.mark.parametrize("named", [False, True])
def test_svrg(kv, named):
    from mxnet.contrib.svrg_optimization.svrg_module import SVRGModule

    def scenario(side):
        module = SVRGModule(regression(mx.sym.var("data")), ["data"], ["label"], update_freq=1)
        x, y = (mx.nd.concat(*parts, dim=0) for parts in zip(*map(side.batch, range(3))))
        mx.random.seed(side.ranks[0])
        module.fit(
            mx.io.NDArrayIter({"data": x}, {"label": y}, 4 * len(side.ranks)),
            eval_metric="mse",
            kvstore="local" if side.alone else "horovod" if named else kv,
            optimizer_params={"learning_rate": 0.05},
            initializer=mx.init.Normal(0.5),
            num_epoch=2,
        )
        return weights(module)

    compare(kv, scenario)
