"""Validation figures, and the decisions that rest on them, are those of one process."""

import collections
import logging
import math
import pickle
import re
import threading
import warnings
import weakref

import mxnet as mx
import numpy as np
import pytest
from kit import (
    MXNET_2,
    Side,
    array,
    assert_close,
    assert_near,
    both_modes,
    mlp,
    only_mxnet_1,
    weights,
)
from mxnet import gluon
from mxnet.gluon.contrib import estimator

from kvstore_hvd import DistributedSampler, join, reduce_metric
from kvstore_hvd.training.metrics import merged

pytestmark = pytest.mark.ranks(3)
metric = gluon.metric if MXNET_2 else mx.metric


@pytest.mark.parametrize("length", [1, 2, 9, 10, 11])
def test_without_padding_every_sample_comes_once(kv, length):
    sampler = DistributedSampler(length, kv, pad=False)
    for epoch in range(2):
        assert sampler.epoch == epoch
        announced, own = len(sampler), list(sampler)
        assert announced == len(own) in (length // 3, -(-length // 3))
        assert sorted(index for part in kv.allgather_object(own) for index in part) == [
            *range(length)
        ]


class Custom(metric.EvalMetric):
    def __init__(self):
        super().__init__("custom")


class Worst(Custom):
    def update(self, labels, preds):
        self.sum_metric = max(self.sum_metric, abs(labels[0] - preds[0]).asnumpy().max())
        self.num_inst = 1


class MergedWorst(Worst):
    def merge(self, other):
        self.sum_metric = max(self.sum_metric, other.sum_metric)


class Confusion(Custom):
    """Its counts start from one, and it adds in every way that is taken for a sum."""

    def reset(self):
        self.table, self.__seen, self.by_class = np.ones((4, 4)), 1, {}
        self.guesses, self.mass = collections.Counter(), mx.nd.ones(1)
        self.margins = collections.defaultdict(lambda: [])

    def update(self, labels, preds):
        truth, guess = labels[0].asnumpy().astype(int), preds[0].asnumpy().argmax(1)
        np.add.at(self.table, (truth, guess), 1)
        self.guesses.update(guess.tolist())
        self.mass += float(preds[0].asnumpy()[:, 0].sum())
        for one, scores in zip(truth, preds[0].asnumpy()):
            self.count(one, scores)

    def count(self, one, scores):
        self.__seen = 1 + self.__seen
        self.by_class[one] = self.by_class.get(one, 0) + 1
        self.margins[one].append(scores[one])

    def get(self):
        counts = self.table.trace(), self.__seen, self.guesses[0], self.by_class.get(3, 0)
        return self.name, [*counts, self.mass.asscalar(), sum(self.margins[3])]


class Wrapper(Custom):
    def reset(self):
        self.inner, self.by_name = metric.F1(), {"accuracy": metric.Accuracy()}

    def update(self, labels, preds):
        for one in (self.inner, *self.by_name.values()):
            one.update(labels, preds)

    def get(self):
        return self.name, [self.inner.get()[1], self.by_name["accuracy"].get()[1]]


class Flipped(metric.F1):
    def update(self, labels, preds):
        super().update(labels, [1 - preds[0]])


class Median(Custom):
    def reset(self):
        self.errors = []

    def update(self, labels, preds):
        self.errors += abs(labels[0] - preds[0]).asnumpy().tolist()

    def get(self):
        return self.name, np.median(self.errors)


class Overlap(Custom):
    def reset(self):
        self.counts = {"both": 0, "either": np.zeros(1)}

    def update(self, labels, preds):
        one, other = labels[0].asnumpy() > 0, preds[0].asnumpy() > 0
        self.counts["both"] += (one & other).sum()
        self.counts["either"] += (one | other).sum()

    def get(self):
        return self.name, self.counts["both"] / self.counts["either"][0]


def summed_error(label, prediction):
    return abs(label - prediction).sum(), len(label)


MICRO = {} if MXNET_2 else {"average": "micro"}
METRICS = {
    "accuracy": (4, metric.Accuracy),
    "top 2": (4, lambda: metric.TopKAccuracy(2)),
    "cross entropy": (4, metric.CrossEntropy),
    "perplexity": (4, lambda: metric.Perplexity(ignore_label=None)),
    "PCC": (4, metric.PCC),
    "F1": (2, metric.F1),
    "micro F1": (2, lambda: metric.F1(**MICRO)),
    "MCC": (2, metric.MCC),
    "micro MCC": (2, lambda: metric.MCC(**MICRO)),
    "composite": (2, lambda: metric.create(["acc", "f1"])),
    "Pearson": (0, metric.PearsonCorrelation),
    "micro Pearson": (0, lambda: metric.PearsonCorrelation(**MICRO)),
    "MAE": (0, metric.MAE),
    "MSE": (0, metric.MSE),
    "RMSE": (0, metric.RMSE),
    "loss": (0, metric.Loss),
    "a function with a count": (0, lambda: metric.CustomMetric(summed_error)),
    "a method merge": (0, MergedWorst),
    "many kinds of sums": (4, Confusion),
    "metrics inside": (2, Wrapper),
    "other arguments for F1": (2, Flipped),
    "median": (0, Median),
    "overlap": (0, Overlap),
}


def evaluate(make, classes, order, batch_size, length):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=length) if classes else random.normal(size=length)
    noise = random.dirichlet(np.ones(classes), length) if classes else random.normal(size=length)
    preds = (noise + 0.2 * np.eye(classes)[labels]) / 1.2 if classes else labels + noise
    made = make()
    made.update([array(labels[:3])], [array(preds[:3])])
    made.reset()
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        made.update([array(labels[rows])], [array(preds[rows])])
    return made


def both_figures(kv, name, length):
    classes, make = METRICS[name]
    own = list(DistributedSampler(length, kv, shuffle=False, pad=False))
    part = evaluate(make, classes, own, 4, length)
    before = own and repr(part.get())
    found = reduce_metric(part, kv)
    assert (own and repr(part.get())) == before
    return found, evaluate(make, classes, list(range(length)), 12, length).get()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the correlation of one rank's one sample
@pytest.mark.parametrize("length", [41, 2], ids=["uneven batches", "a rank has none"])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_equals_one_process(kv, name, length):
    if (name, length) == ("PCC", 2):
        length = 5  # it is NaN for fewer classes than two
    found, expected = both_figures(kv, name, length)
    assert found[0] == expected[0]
    assert_near(np.array(found[1], float), np.array(expected[1], float))


@only_mxnet_1
@pytest.mark.parametrize("name", ["accuracy", "PCC", "F1", "micro MCC", "RMSE", "composite"])
def test_the_global_figure_outlasts_a_local_reset(kv, name):
    def figures(order, batch_size):
        classes, make = METRICS[name]
        made = evaluate(make, classes, order[: 2 * batch_size], batch_size, 48)
        made.reset_local()
        return made

    found = merged(figures(range(kv.rank, 48, 3), 4), kv._group).get_global()
    assert_near(found[1], figures(range(48), 12).get_global()[1])


class Mean(Custom):
    def update(self, labels, preds):
        self.num_inst += 1
        self.sum_metric += (preds[0].asnumpy().mean() - self.sum_metric) / self.num_inst


class Latest(Custom):
    def update(self, labels, preds):
        self.value = preds[0].asnumpy().mean()

    def get(self):
        return self.name, self.value


class Aliased(Custom):
    def reset(self):
        self.seen = set()

    def update(self, labels, preds):
        seen = self.seen
        seen.add(len(labels[0]))


class Spreads(Median):
    def update(self, labels, preds):
        self.errors.append(preds[0].asnumpy().std())


@pytest.mark.parametrize(
    ("kind", "attribute"),
    [
        *((Worst, "num_inst"), (Mean, "num_inst"), (Latest, "value")),
        *((Aliased, "seen"), (Spreads, "errors")),
    ],
)
def test_a_state_that_is_no_sum_is_refused(kv, kind, attribute):
    with pytest.raises(ValueError, match=f"attribute '{attribute}' is .* method merge"):
        reduce_metric(evaluate(kind, 0, range(kv.rank, 24, 3), 4, 24), kv)


def test_a_batch_is_seen_once_and_not_kept(kv):
    calls = []

    class Counted(Custom):
        def update(self, values):
            calls.append(weakref.ref(values))
            self.sum_metric += values.sum()
            self.num_inst += len(values)

    counted = Counted()
    counted.update(np.full(100_000, kv.rank))
    assert len(pickle.dumps(vars(counted.horovod_record))) < 1000
    assert reduce_metric(counted, kv)[1] == 1
    assert [call() for call in calls] == [None]


class Hits(Custom):
    """It has no reset of its own, a lock, and a keyword that a hook might have too."""

    def __init__(self):
        super().__init__()
        self.hits, self.seen, self.lock = 0, 0, threading.Lock()

    def update(self, original):
        self.hits, self.seen = self.hits + original.sum(), self.seen + len(original)

    def get(self):
        return self.name, self.hits / self.seen


def test_a_metric_whose_reset_leaves_its_state(kv):
    hits = Hits()
    hits.update(original=np.arange(kv.rank + 1))
    assert reduce_metric(hits, kv)[1] == 4 / 6
    hits.reset()
    hits.update(original=np.ones(1))
    assert reduce_metric(hits, kv)[1] == 7 / 9


def test_a_maximum_that_most_batches_leave_at_zero_is_refused(kv):
    class Largest(Custom):
        def update(self, value):
            self.sum_metric = max(self.sum_metric, value)
            self.num_inst += 1

    largest = Largest()
    for value in [0] * 9 + [1]:
        largest.update(value)
    with pytest.raises(ValueError, match="'sum_metric' is not plainly a sum"):
        reduce_metric(largest, kv)


def test_ranks_with_different_metrics_are_told(kv):
    with pytest.raises(ValueError, match="the metric is MAE on rank 0 and MSE on rank 1"):
        reduce_metric(metric.MSE() if kv.rank else metric.MAE(), kv)


def test_allreduce_of_numbers_and_numpy_arrays(kv):
    own = [0, 0.5, 2][kv.rank]
    found = [kv.allreduce(own, op) for op in ("sum", "mean", "min", "max")]
    assert found == [2.5, 2.5 / 3, 0, 2]
    assert kv.allreduce(2**70 + kv.rank) == 3 * 2**70 + 3
    assert kv.allreduce(kv.rank > 0) == 2
    assert math.isnan(kv.allreduce([1, math.nan, 2][kv.rank], "max"))
    for dtype in ("float16", "float64", "int8", "uint16", "int64", "bool"):
        for shape in ((2, 3), (), (0, 2)):
            parts = np.array([np.full(shape, 100 * rank % 120) for rank in range(3)]).astype(dtype)
            for op in ("sum", "mean", "max"):
                total, expected = kv.allreduce(parts[kv.rank, ...], op), getattr(parts, op)(0)
                assert (total.dtype, total.shape) == (expected.dtype, shape)
                assert_near(total.astype(float), expected.astype(float), 1e-3)
    with pytest.raises(ValueError, match="shape is"):
        kv.allreduce(np.ones((2, 3) if kv.rank else (3, 2)))
    with pytest.raises(TypeError, match="Give it numbers"):
        kv.allreduce(np.array(["a"]))


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.figures = []

    def emit(self, record):
        found = re.findall(r"(?:mse|loss): (-?[\d.]+)", record.getMessage())
        self.figures += map(float, found)


def fit(side, folder, epochs, resume=False):
    """The validation loss falls on some ranks' samples, and rises on the others'."""
    x = np.random.default_rng(0).normal(size=(24, 5)).astype("float32")
    labels = np.full((24, 1), 5, "float32")
    other = np.where(np.arange(24)[:, None] % 3, labels, -labels)

    def loader(*arrays):
        data = gluon.data.ArrayDataset(*arrays)
        if side.alone:
            return gluon.data.DataLoader(data, 12)
        sampler = DistributedSampler(data, side.kv, shuffle=False, pad=False)
        return gluon.data.DataLoader(data, 4, sampler=sampler)

    net = side.start(mlp())
    trainer = side.trainer(net, "sgd", {"momentum": 0.5, "learning_rate": 0.01})
    model = estimator.Estimator(net, gluon.loss.L2Loss(), metric.MSE(), trainer=trainer)
    model.logger.handlers = [lines := Lines()]
    monitor = model.val_metrics[0]
    stopper = estimator.EarlyStoppingHandler(monitor, patience=2, mode="min")
    saver = estimator.CheckpointHandler(
        str(folder), "m", monitor, 0, True, "min", max_checkpoints=2, resume_from_checkpoint=resume
    )
    log = estimator.LoggingHandler(1, model.train_metrics)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(loader(x, labels), loader(x[:20], other[:20]), epochs, [stopper, saver, log])
    (best := mlp()).load_parameters(str(folder / "m-best.params"))
    return {
        **weights(net),
        **{f"best {name}": value for name, value in weights(best).items()},
        "epochs": stopper.current_epoch,
        "logged": lines.figures,
        "files": len(list(folder.iterdir())),
    }


@both_modes
@pytest.mark.first_cpu
def test_the_estimator_with_all_its_handlers(kv, folder, sharded):
    def scenario(side, path):
        fit(side, path, 2)
        return fit(side, path, 30, resume=True)

    found = scenario(Side(kv, sharded=sharded), folder / "ranks")
    assert 2 < found["epochs"] < 20
    if kv.rank == 0:
        assert_close(found, scenario(Side(kv, alone=True), folder / "alone"), 2e-4)


@pytest.mark.first_cpu
def test_the_estimator_refuses_a_metric_in_its_first_batch(kv):
    side = Side(kv)
    net = side.start(mlp())
    trainer = side.trainer(net)

    model = estimator.Estimator(net, gluon.loss.L2Loss(), Worst(), trainer=trainer)
    with pytest.raises(ValueError, match="'training custom' cannot be merged"):
        model.fit(gluon.data.DataLoader(gluon.data.ArrayDataset(*side.batch(0)), 1), epochs=1)
    assert trainer.optimizer.num_update == 1


@pytest.mark.first_cpu
def test_inside_join_each_epoch_ends_with_all_ranks_figures(kv):
    class Figures(estimator.EpochEnd):
        def epoch_end(self, model, *args, **kwargs):
            metrics = *model.train_metrics, *model.val_metrics
            seen.append([figure for one in metrics for figure in (one.get()[1], one.num_inst)])

    seen, side = [], Side(kv, sizes=[2, 6, 4])
    net = side.start(mlp())
    trainer = side.trainer(net)
    model = estimator.Estimator(net, gluon.loss.L2Loss(), metric.Loss(), trainer=trainer)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(*side.batch(0)), 2)
    with join(trainer):
        model.fit(loader, loader, epochs=2, event_handlers=[Figures()])
    assert kv.allgather_object(seen) == [seen] * 3
    assert {count for figures in seen for count in figures[1::2]} == {12}
    assert trainer.optimizer.num_update == 6


@pytest.mark.first_cpu
def test_a_handler_that_one_rank_has_alone(kv, folder):
    side = Side(kv)
    net = side.start(mlp())
    model = estimator.Estimator(net, gluon.loss.L2Loss(), metric.MSE(), trainer=side.trainer(net))
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(*side.batch(0)), 2)
    own = [estimator.CheckpointHandler(str(folder), batch_period=1)] if kv.rank == 1 else None
    model.fit(loader, epochs=2, event_handlers=own)
    if kv.rank == 1:
        model.evaluate(loader)
        assert list(folder.glob("*.states"))
