"""How the states of MXNet's own metrics add up."""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvstore_hvd.mxcompat.version import MXNET_2

metric: Any = importlib.import_module("mxnet.gluon.metric" if MXNET_2 else "mxnet.metric")


class Metric(Protocol):
    """An EvalMetric. Its other attributes depend on its class."""

    name: str

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


State = dict[str, Any]  # a metric's attributes

_COUNTS = "true_positives", "false_positives", "true_negatives", "false_negatives"
# In MXNet 1.9 a metric has each total twice: since `reset_local`, and since `reset`.
_PREFIXES = ("",) if MXNET_2 else ("", "global_")
_CONFUSIONS = ("lcm",) if MXNET_2 else ("lcm", "gcm")
_MOMENTS = "_label_nums", "_mean_l", "_mean_p", "_sse_l", "_sse_p", "_conv"
# In MXNet 1.9, these report a mean over the batches.
MEANS_OF_ERRORS = () if MXNET_2 else (metric.MAE, metric.MSE, metric.RMSE)
MEANS_OF_SCORES = () if MXNET_2 else (metric.F1, metric.MCC, metric.PearsonCorrelation)


class Moments(NamedTuple):
    """Pearson's running figures, in the order of `_MOMENTS`."""

    samples: int
    label_mean: Any
    prediction_mean: Any
    label_squares: Any
    prediction_squares: Any
    products: Any


def is_macro(one: Metric) -> bool:
    """Whether a score is computed for each batch, as MXNet 1.9 does by default."""
    average = getattr(one, "average", None) or getattr(one, "_average", None)
    return isinstance(one, MEANS_OF_SCORES) and average == "macro"


def totals(one: Metric) -> State:
    """What `add_up` needs of a metric."""
    if isinstance(one, (metric.F1, metric.MCC)):
        return dict(vars(_tallies(one)))
    if isinstance(one, metric.PearsonCorrelation):
        moments = Moments(*(getattr(one, name) for name in _MOMENTS))
        return {"moments": moments, **_both(one, "num_inst")}
    if isinstance(one, metric.PCC):
        return {**{name: getattr(one, name) for name in _CONFUSIONS}, **_both(one, "num_inst")}
    return {**_both(one, "sum_metric"), **_both(one, "num_inst")}


def add_up(empty: Metric, parts: Sequence[State]) -> None:
    """Gives a metric that has been reset the state of all the parts' samples."""
    if isinstance(empty, (metric.F1, metric.MCC)):
        if parts := [part for part in parts if part[_COUNTS[0]] is not None]:
            names = [prefix + name for prefix in _PREFIXES for name in _COUNTS]
            counts = {name: _sum(part[name] for part in parts) for name in names}
            vars(_tallies(empty)).update(parts[0], **counts)
            stock = metric.F1 if isinstance(empty, metric.F1) else metric.MCC
            stock.update(empty, [], [])  # computes the score from the counts
        return
    for name in parts[0].keys() - {"moments", *_CONFUSIONS}:
        setattr(empty, name, _sum(part[name] for part in parts))
    if isinstance(empty, metric.PearsonCorrelation):
        moments = functools.reduce(_join, (part["moments"] for part in parts))
        vars(empty).update(zip(_MOMENTS, moments), _pred_nums=moments.samples)
    elif isinstance(empty, metric.PCC):
        if (lacking := max(len(part["lcm"]) for part in parts) - empty.k) > 0:
            empty._grow(lacking)
        for name, part in itertools.product(_CONFUSIONS, parts):
            classes = len(part[name])
            getattr(empty, name)[:classes, :classes] += part[name]


def mean_error(kind: Metric, means: Sequence[float], sizes: Sequence[int]) -> float:
    """The error of a batch, from those of its parts."""
    power = 2 if isinstance(kind, metric.RMSE) else 1
    return float(np.average(np.power(means, power), weights=sizes) ** (1 / power))


def _both(one: Metric, name: str) -> State:
    """A subclass's `reset` may have left out the second."""
    names = [prefix + name for prefix in _PREFIXES]
    return {name: getattr(one, name) for name in names if hasattr(one, name)}


def _tallies(one: Metric) -> object:
    return one.metrics if isinstance(one, metric.F1) else one._metrics


def _sum(values: Any) -> Any:
    return functools.reduce(operator.add, values)


def _join(a: Moments, b: Moments) -> Moments:
    """By the pairwise formulas of Chan, Golub and LeVeque."""
    if not (a.samples and b.samples):
        return a if a.samples else b
    samples = a.samples + b.samples
    label_gap, gap = b.label_mean - a.label_mean, b.prediction_mean - a.prediction_mean
    weight = a.samples * b.samples / samples
    return Moments(
        samples,
        a.label_mean + label_gap * (b.samples / samples),
        a.prediction_mean + gap * (b.samples / samples),
        a.label_squares + b.label_squares + label_gap * label_gap * weight,
        a.prediction_squares + b.prediction_squares + gap * gap * weight,
        a.products + b.products + label_gap * gap * weight,
    )
