"""Keeps what a metric forgets, and what its figure over all ranks needs.

In MXNet 1.9 some metrics are means over batches, so each batch's totals are kept. Of a custom
metric only the values that its sums began from are kept.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, job
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import metrics
from kvstore_hvd.mxcompat.metrics import Metric, State, metric
from kvstore_hvd.process import launcher
from kvstore_hvd.training import passes
from kvstore_hvd.training.metric_code import uses

RECORD = "horovod_record"


class Record:
    """What is known of one metric's batches."""

    def __init__(self) -> None:
        self.batches: list[tuple[object, Any]] = []  # their names and totals, since `reset`
        self.first_local = 0  # the first of those since `reset_local`
        self.start: State | None = None  # a custom metric's sums, before it had any batch
        self.updates = 0
        self.merged: str | None = None  # its figures, when it was given all ranks' state
        self.paused = False
        self.padded: passes.Pass | None = None  # a pass whose repeated samples it has had

    def __reduce__(self) -> tuple[object, ...]:
        """A metric that a script has pickled opens without the plugin."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, object]) -> Record:
        duplicate = Record()
        vars(duplicate).update(vars(self), batches=list(self.batches))
        return duplicate


def record_of(one: Metric) -> Record:
    if not isinstance(vars(one).get(RECORD), Record):
        vars(one)[RECORD] = Record()
    return vars(one)[RECORD]


@contextlib.contextmanager
def paused(one: Metric) -> Iterator[None]:
    record = record_of(one)
    before, record.paused = record.paused, True
    try:
        yield
    finally:
        record.paused = before


@hooks.feature("for a rank's first metric, or the first store")
def install() -> None:
    for kind in metrics.MEANS_OF_ERRORS:
        _hook(kind, _keep_errors)
    for kind in metrics.MEANS_OF_SCORES:
        _hook(kind, _keep_scores)
    for kind in {metric.EvalMetric, *_subclasses(metric.EvalMetric)}:
        _adopt(kind)
    reason = "Hooks the script's own metrics."
    hooks.assign(metric.EvalMetric, "__init_subclass__", classmethod(_adopt), reason)


def _adopt(kind: Any) -> None:
    if kind.update.__module__ != metric.__name__:

        @wrap(kind, "update")
        def update(original: Method, self: Metric, /, *args: Any, **kwargs: Any) -> object:
            """Notes what a custom metric's sums began from."""
            if type(self) is kind and _has_peers():  # and not as a subclass's super().update
                _note_update(self)
            return original(self, *args, **kwargs)

    if "update" in vars(kind):

        @wrap(kind, "update")
        def note_repeats(original: Method, self: Metric, /, *args: Any, **kwargs: Any) -> object:
            """Notes a batch in which a sampler has repeated a sample."""
            if (latest := passes.latest()) and latest.has_repeats:
                record_of(self).padded = latest
            return original(self, *args, **kwargs)

    for name in vars(kind).keys() & {"reset", "reset_local"}:
        wrap(kind, name)(functools.wraps(_reset)(functools.partial(_reset, name == "reset_local")))


def _reset(is_local: bool, original: Method, one: Metric, /, *args: Any, **kwargs: Any) -> object:
    """Forgets the batches along with the metric."""
    record = vars(one).get(RECORD)
    if isinstance(record, Record) and not record.paused:
        if not is_local:
            record.batches, record.updates, record.padded = [], 0, None
        record.first_local, record.merged = len(record.batches), None
    return original(one, *args, **kwargs)


def _note_update(one: Metric) -> None:
    record = record_of(one)
    record.updates += 1
    if record.start is None:
        found = uses(type(one).__mro__, "update")
        counters = {name for name in found.updated if isinstance(vars(one).get(name), Counter)}
        record.start = {}
        for name in (found.added | counters) & vars(one).keys():
            with contextlib.suppress(TypeError):  # a merge will refuse what cannot be copied
                record.start[name] = copy.deepcopy(vars(one)[name])


def _has_peers() -> bool:
    return (job.running.visible.size if job.running else launcher.announced_size()[1]) > 1


def _hook(kind: type, keep: Method) -> None:
    @wrap(kind, "update")
    def update(original: Method, self: Metric, /, *args: Any, **kwargs: Any) -> object:
        """Keeps each batch's totals, for a mean over the batches of all ranks."""
        if not _has_peers() or record_of(self).paused:
            return original(self, *args, **kwargs)
        with paused(self):
            return keep(functools.partial(original, self), self, *args, **kwargs)


def _keep_errors(update: Method, one: Metric, labels: Any, preds: Any) -> None:
    for label, prediction in zip(*metric.check_label_shapes(labels, preds, True)):
        before = one.sum_metric
        update([label], [prediction])
        _keep(one, (one.sum_metric - before, max(label.size, prediction.size)))


def _keep_scores(update: Method, one: Metric, labels: Any, preds: Any) -> None:
    update(labels, preds)
    if metrics.is_macro(one):
        pairs = [(labels, preds)]
        if isinstance(one, metric.PearsonCorrelation) and not isinstance(labels, NDArray):
            pairs = list(zip(labels, preds))
        for pair in pairs:
            with paused(micro := micro_twin(one)):
                micro.update(*pair)
            _keep(one, metrics.totals(micro))


def _keep(one: Metric, totals: object) -> None:
    """A DistributedLoader's batches have names, since a small one leaves some ranks out."""
    record_of(one).batches.append((passes.latest_batch(), totals))


def micro_twin(one: Metric) -> Metric:
    return next(kind for kind in metrics.MEANS_OF_SCORES if isinstance(one, kind))(average="micro")


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
