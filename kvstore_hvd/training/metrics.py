"""A metric's figure over all ranks' samples.

The mean of the ranks' figures is not the figure of their samples, so the ranks exchange the state
behind it. Most of MXNet's metrics keep totals, which are added. Some keep a mean over batches:
there the ranks' n-th batches are joined into the one that a single process would have had, from
what metric_records.py has noted of each. custom_metrics.py merges the script's own metrics.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence, Sized
from typing import Any

from kvstore_hvd import mxcompat, nested
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import metrics
from kvstore_hvd.mxcompat.metrics import Metric
from kvstore_hvd.store import Horovod, internals
from kvstore_hvd.training import custom_metrics
from kvstore_hvd.training.metric_records import RECORD, micro_twin, paused, record_of


def reduce_metric(metric: Metric, kvstore: Horovod) -> tuple[Any, Any]:
    """What `metric.get()` would return in one process that had all ranks' samples.

    All ranks must call it. The metric itself is unchanged.
    """
    if not isinstance(metric, metrics.metric.EvalMetric):
        raise TypeError(f"reduce_metric takes an EvalMetric, not {type(metric).__name__}.")
    if not isinstance(kvstore, Horovod):
        raise TypeError(f"reduce_metric takes the Horovod store, not {type(kvstore).__name__}.")
    return merged(metric, internals(kvstore).group).get()


@mxcompat.untracked()
def merged(one: Metric, group: Group) -> Metric:
    """A copy with all ranks' state, or the metric itself if it has that. A collective call."""
    if group.size == 1:
        return one
    parts = {} if custom_metrics.has_merge(one) else custom_metrics.parts_of(one)
    sizes = {name: len(part) if isinstance(part, Sized) else 1 for name, part in parts.items()}
    facts = {"the metric": type(one).__name__, "its number of parts": sizes}
    handshake.meet(group, "reduce_metric()", **facts)
    is_custom, record = custom_metrics.is_custom(one), record_of(one)
    if isinstance(one, metrics.metric.CompositeEvalMetric) and not is_custom:
        whole = copy.copy(one)
        vars(whole).update(_merged_parts(parts, group))
        return whole
    with handshake.failing_together(group):
        if record.merged is not None and record.merged != custom_metrics.figures(one):
            raise ValueError(
                f"The metric '{one.name}' was given all ranks' state, and has had more batches "
                "since. Call its reset() before the next evaluation."
            )
        if record.padded and record.padded.is_evaluation:
            raise ValueError(
                f"The metric '{one.name}' has had samples twice, since a DistributedSampler has "
                "repeated them to even the ranks' shares. To evaluate, make it with pad=False."
            )
        share: Any = None
        if record.merged is None:
            share = custom_metrics.share(one) if is_custom else _share(one)
    # A rank that still holds the result of an earlier merge has had no batch since.
    shares = [share for share in group.gather_objects(share) if share is not None]
    if not shares:
        return one
    whole = custom_metrics.merge(one, shares) if is_custom else _merge(one, shares)
    vars(whole).update(_merged_parts(parts, group))
    figures = custom_metrics.figures(whole)
    if is_custom and len(set(group.gather_objects(figures))) > 1:
        raise custom_metrics.refusal(one, "It reads something that differs between them.")
    vars(whole).pop(RECORD, None)
    record_of(whole).start, record_of(whole).merged = record.start, figures
    return whole


def merge_in_place(one: Metric, group: Group) -> None:
    """Leaves all ranks' state in the metric, and in those that it consists of."""
    _take_state(one, merged(one, group))


def check_mergeable(one: Metric) -> None:
    """Raises on this rank alone what a merge would, so that no epoch is spent before it."""
    if custom_metrics.has_merge(one):
        return
    if custom_metrics.is_custom(one):
        custom_metrics.check(one)
    for inner in nested.leaves(custom_metrics.parts_of(one)):
        check_mergeable(inner)


def with_members(one: Metric) -> list[Metric]:
    members = nested.leaves(custom_metrics.parts_of(one))
    return [one, *(each for inner in members for each in with_members(inner))]


def _take_state(one: Metric, whole: Metric) -> None:
    """The script may hold the members too, so they keep their identity."""
    parts, state = custom_metrics.parts_of(one), dict(vars(whole))
    for name, part in parts.items():
        nested.map_leaves(_take_state, part, state.pop(name))
    vars(one).update(state)


def _merged_parts(parts: dict[str, Any], group: Group) -> dict[str, Any]:
    return nested.map_leaves(lambda inner: merged(inner, group), parts)


def _by_batch(one: Metric) -> bool:
    return isinstance(one, metrics.MEANS_OF_ERRORS) or metrics.is_macro(one)


def _share(one: Metric) -> Any:
    if not _by_batch(one):
        return metrics.totals(one)
    record = record_of(one)
    if len(record.batches) - record.first_local != one.num_inst:
        raise ValueError(
            f"The metric '{one.name}' is a mean over batches, some of which it has had before the "
            "job began, or not by update(). Reset it before the evaluation."
        )
    return record.batches[record.first_local :], record.batches


def _merge(one: Metric, shares: Sequence[Any]) -> Metric:
    whole = custom_metrics.empty_copy(one)
    if _by_batch(one):
        local, every = zip(*shares)
        whole.sum_metric, whole.num_inst = _sum_of_batches(one, local)
        whole.global_sum_metric, whole.global_num_inst = _sum_of_batches(one, every)
    else:
        with paused(whole):
            metrics.add_up(whole, shares)
    return whole


def _sum_of_batches(one: Metric, ranks: Sequence[Sequence[Any]]) -> tuple[float, int]:
    """The sum of the figures of the joined batches, and their number."""
    joined: dict[object, list[Any]] = collections.defaultdict(list)
    for batches in ranks:
        counts: collections.Counter[object] = collections.Counter()
        for name, totals in batches:
            counts[name] += 1
            joined[name, counts[name]].append(totals)
    figures = []
    for parts in joined.values():
        if metrics.is_macro(one):
            with paused(micro := micro_twin(one)):
                metrics.add_up(micro, parts)
            figures.append(micro.get()[1])
        else:
            figures.append(metrics.mean_error(one, *zip(*parts)))
    return sum(figures, 0.0), len(figures)
