"""A Pipeline's gradients between steps, its copies and its file."""

import copy
import pickle
import resource
import warnings

import mxnet as mx
import numpy as np
import pytest
from kit import array, assert_close, assert_near, mlp, weights
from models import assert_parts_close, language_model, sentences
from mxnet import gluon

from kvstore_hvd import Mesh, Pipeline, checkpoint, nn
from kvstore_hvd.model_parallel.pipeline import params_file

pytestmark = [pytest.mark.under_gloo, pytest.mark.splits]

X, Y = [[1, 2, 3, 4, 5], [0, 1, 0, 1, 0]], [[1], [2]]


def small(kv, **options):
    # MXNet 2.0 cannot pickle a block that has children, such as an activation.
    blocks = [gluon.nn.Dense(units, in_units=5) for units in (5, 5, 1)]
    pipeline = Pipeline(blocks, gluon.loss.L2Loss(), kvstore=kv, **options)
    pipeline.initialize()
    return pipeline


def test_accumulating_with_a_tied_weight(kv):
    pipeline, (plain, loss) = Pipeline(*language_model(), kvstore=kv), language_model()
    for model in (pipeline, plain):
        mx.random.seed(0)
        model.initialize(mx.init.Xavier())
    held = [parameter.grad() for parameter in pipeline.collect_params().values()]
    for rank in range(3):
        pipeline.forward_backward(*sentences(0, [rank]), accumulate=rank > 0)
    x, y = sentences(0, range(3))
    with mx.autograd.record():
        losses = loss(plain(x), y)
    losses.backward()
    assert_parts_close(pipeline, plain, "grad", 1e-4)
    assert all(p.grad() is old for p, old in zip(pipeline.collect_params().values(), held))


def deep(kv=None, ranks=None, seed=0, **options):
    """Three blocks for each rank, as a Pipeline or without `kv` as a Sequential, and a Trainer."""
    net = gluon.nn.Sequential()
    net.add(*(gluon.nn.Dense(5, "tanh", in_units=5) for _ in range(3 * (ranks or kv.num_workers))))
    mesh = kv and Mesh(pipeline=kv.num_workers)
    model = Pipeline(net, gluon.loss.L2Loss(), kvstore=mesh.pipeline, **options) if kv else net
    mx.random.seed(seed)
    model.initialize(mx.init.Xavier())
    settings = {"learning_rate": 0.3, "momentum": 0.9}
    return model, gluon.Trainer(model.collect_params(), "sgd", settings, kv and mesh.data)


def step(model, trainer):
    x = array(np.random.default_rng(0).normal(size=(9, 5)))
    if isinstance(model, Pipeline):
        losses = model.forward_backward(x, x)
    else:
        with mx.autograd.record():
            losses = gluon.loss.L2Loss()(model(x), x)
        losses.backward()
    trainer.step(len(x))
    return {"losses": losses.asnumpy(), "prediction": model(x).asnumpy()}


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize(
    ("chunks", "microbatches", "recompute"), [(2, 1, False), (2, 7, True), (3, 9, False)]
)
def test_interleaving(kv, chunks, microbatches, recompute):
    options = {"chunks": chunks, "microbatches": microbatches, "recompute": recompute}
    ours, plain = deep(kv, schedule="interleaved", **options), deep(ranks=kv.num_workers)
    stage_of = np.repeat(range(len(ours[0].balance)), ours[0].balance)
    held = {stage_of[int(name.split(".")[0])] for name in ours[0].collect_params()}
    assert kv.num_workers == 1 or held == {kv.rank + n * kv.num_workers for n in range(chunks)}
    for _ in range(2):
        assert_close(step(*ours), step(*plain))
    assert_parts_close(ours[0], plain[0], "data")


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("first", "second"), [("interleaved", "1f1b"), ("gpipe", "interleaved")])
def test_files_across_schedules(kv, folder, first, second):
    (model, trainer), plain = deep(kv, schedule=first), deep(ranks=kv.num_workers)
    assert_close(step(model, trainer), step(*plain))
    model.save_parameters(folder / "params")
    checkpoint.save(folder / "checkpoint", model, trainer)
    trainer.save_states(folder / f"states{kv.rank}")
    model, trainer = deep(kv, seed=1, schedule=second)
    model.load_parameters(folder / "params")
    assert_parts_close(model, plain[0], "data")
    model, trainer = deep(kv, seed=1, schedule=second)
    checkpoint.load(folder / "checkpoint", model, trainer)
    assert_close(step(model, trainer), step(*plain))
    with pytest.raises(ValueError, match=f"the 2 stages of rank {kv.rank}"):
        trainer.load_states(folder / f"states{kv.rank}")


def test_only_dropping_an_unused_gradient_warns(kv):
    mesh = Mesh(pipeline=kv.num_workers)
    pipeline = small(mesh.pipeline)
    trainer = gluon.Trainer(pipeline.collect_params(), "sgd", kvstore=mesh.data)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        pipeline.forward_backward(array(X), array(Y))
        trainer.step(2)
        pipeline.forward_backward(array(X), array(Y))
        for parameter in pipeline.collect_params().values():
            parameter.grad()[:] = 0
        pipeline.forward_backward(array(X), array(Y))
        assert not [one for one in told if "accumulate=True" in str(one.message)]
        for _ in range(2):
            pipeline.forward_backward(array(X), array(Y))
    assert sum("accumulate=True" in str(one.message) for one in told) == 1


def test_a_frozen_weight_in_several_microbatches_at_once(kv):
    pipeline = small(kv, schedule="gpipe")
    pipeline.forward_backward(array(X), array(Y))
    own = pipeline.collect_params()
    expected = {name: p.grad().asnumpy() for name, p in own.items() if name.endswith("weight")}
    for name in own.keys() - expected.keys():
        own[name].grad_req = "null"
    pipeline.forward_backward(array(X), array(Y))
    for name, gradient in expected.items():
        assert_near(own[name].grad().asnumpy(), gradient)


@pytest.mark.first_cpu
def test_copies(kv):
    pipeline = small(kv)
    pipeline.forward_backward(array(X), array(Y))
    for twin in (copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert_near(twin.predict(array(X)).asnumpy(), pipeline.predict(array(X)).asnumpy(), 0)
        twin.forward_backward(array(X), array(Y), accumulate=True)
        for name, parameter in pipeline.collect_params().items():
            assert_near(
                twin.collect_params()[name].grad().asnumpy(), 2 * parameter.grad().asnumpy()
            )
    if kv.num_workers > 1:
        with pytest.raises(pickle.UnpicklingError, match="holds only a stage"):
            pickle.loads(kv.allgather_object(pickle.dumps(pipeline))[kv.rank - 1])


@pytest.mark.parametrize("deduplicate", [False, True])
def test_the_file_is_a_sequentials(kv, folder, monkeypatch, deduplicate):
    monkeypatch.setattr(params_file, "_PIECE_LENGTH", 16)
    pipeline, (plain, _) = Pipeline(*language_model(), kvstore=kv), language_model()
    plain_file, file = str(folder / f"plain{kv.rank}"), str(folder / "staged")
    mx.random.seed(0)
    plain.initialize()
    plain.cast("float16")
    plain.save_parameters(plain_file, deduplicate)
    pipeline.load_parameters(plain_file, cast_dtype=True, dtype_source="saved")
    pipeline.save_parameters(file, deduplicate)
    load = mx.npx.load if mx.util.is_np_array() else mx.nd.load
    found, expected = ({k: v.asnumpy() for k, v in load(f).items()} for f in (file, plain_file))
    assert_close(found, expected, 0)
    assert {value.dtype.name for value in found.values()} == {"float16"}
    assert ("0.weight" in found) != deduplicate


def test_loading_a_part(kv):
    pipeline = small(kv)
    before, given = weights(pipeline), {"2.bias": np.ones(1), "3.bias": np.ones(1)}
    with pytest.raises(ValueError, match=r"'0\.weight' is missing.*allow_missing"):
        pipeline.load_dict(given, ignore_extra=True)
    with pytest.raises(ValueError, match=r"'3\.bias' is in.*ignore_extra"):
        pipeline.load_dict(given, allow_missing=True)
    pipeline.load_dict(given, allow_missing=True, ignore_extra=True)
    assert_close(weights(pipeline), {name: given.get(name, old) for name, old in before.items()}, 0)


def test_a_blocks_methods(kv):
    pipeline, plain, x = (
        Pipeline(mlp(), gluon.loss.L2Loss(), kvstore=kv),
        mlp(),
        array(X, "float64"),
    )
    for model in (pipeline, plain):
        model.initialize(mx.init.Zero())
        model.cast("float64")
        mx.random.seed(0)
        model.initialize(mx.init.Xavier(), force_reinit=True)
    assert_near(pipeline(x).asnumpy(), plain(x).asnumpy(), 1e-12)
    with mx.autograd.record(), pytest.raises(RuntimeError, match="forward_backward"):
        pipeline(x)
    pipeline.setattr("lr_mult", 2)
    pipeline.collect_params(".*bias").setattr("lr_mult", 3)
    pipeline.reset_ctx(mx.cpu(1))
    pipeline.forward_backward(x, array(Y, "float64"))
    assert all(p.grad(mx.cpu(1)).asnumpy().any() for p in pipeline.collect_params().values())
    pipeline.zero_grad()
    for name, parameter in pipeline.collect_params().items():
        assert parameter.lr_mult == (3 if name.endswith("bias") else 2)
        assert not parameter.grad().asnumpy().any()


def test_clipping_some_parameters(kv):
    pipeline, (plain, loss) = Pipeline(*language_model(), kvstore=kv), language_model()
    for model in (pipeline, plain):
        mx.random.seed(0)
        model.initialize(mx.init.Xavier())
    x, y = sentences(0, [0])
    pipeline.forward_backward(x, y)
    with mx.autograd.record():
        losses = loss(plain(x), y)
    losses.backward()
    own, whole = pipeline.collect_params(), plain.collect_params()
    for limit, ours, theirs in [
        (4, own, whole),
        (3, list(own.values()), dict(whole.items())),
        (0.5, pipeline.collect_params("3.weight"), [plain[3].weight]),
    ]:
        gradients = {p: p.grad() for p in (theirs if limit < 1 else whole.values())}
        norm = np.sqrt(sum(np.square(one.asnumpy()).sum() for one in gradients.values()))
        assert norm > limit
        assert_near([nn.clip_global_norm(given, limit) for given in (ours, theirs)], norm, 1e-4)
        assert_parts_close(pipeline, plain, "grad", 1e-4)
    with pytest.raises(TypeError, match="list or dict"):
        nn.clip_global_norm([p.grad() for p in own.values()], 1)


def test_a_failed_save_changes_nothing_and_raises_everywhere(kv, folder):
    pipeline, file = small(kv), folder / "model"
    pipeline.save_parameters(file)
    before = file.read_bytes()
    (folder / "taken").mkdir(exist_ok=True)
    for name in ("taken", "missing/model"):
        with pytest.raises(OSError, match=name):
            pipeline.save_parameters(folder / name)
    with pytest.raises(RuntimeError, match="no values to save"):
        Pipeline(mlp(), kvstore=kv).save_parameters(file)
    other, limits = small(kv), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="model"):
            other.save_parameters(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in folder.iterdir()) == ["model", "taken"]
    assert file.read_bytes() == before
