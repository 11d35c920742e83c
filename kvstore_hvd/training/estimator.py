"""Makes Gluon's Estimator, and its stock handlers, act as they would in one process.

Those handlers log, stop early and pick the best model by the metrics. On each rank's own figures
they would decide differently, and the job would hang. So a handler of ours runs just after the
metrics' own, and puts all ranks' state into the metrics whenever another is about to read them.
Where the ranks' CheckpointHandlers name the same files, only one rank writes those.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from mxnet.gluon.contrib import estimator as stock
from mxnet.gluon.contrib.estimator import event_handler

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import join
from kvstore_hvd.frontends.horovod_trainer import replica_of
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import loaders, methods
from kvstore_hvd.mxcompat.metrics import Metric
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.store import internals
from kvstore_hvd.training.custom_metrics import figures
from kvstore_hvd.training.loader import DistributedLoader, empty
from kvstore_hvd.training.metrics import check_mergeable, merge_in_place, with_members
from kvstore_hvd.training.sampler import DistributedSampler, unpadded

Estimator = Any
# The stock handlers that compute metrics have the priority -1000.
_BEFORE_VALIDATION, _AFTER_VALIDATION = -1001, -999
_WRITERS = "horovod_writers"


def install() -> None:
    @wrap(stock.Estimator, methods.FIT_HANDLERS)
    def for_fit(original: Method, self: Estimator, *args: Any) -> list[object]:
        """Adds the handlers that make the ranks act as one."""
        handlers = original(self, *args)
        group = _group(self)
        if not group:
            return handlers
        if join.is_open(group):
            handlers = _with(handlers, _Join(group))
        return _with(handlers, _Fit(self, group, handlers))

    @wrap(stock.Estimator, "evaluate")
    def evaluate(
        original: Method,
        self: Estimator,
        val_data: object,
        batch_axis: int = 0,
        event_handlers: Any = None,
    ) -> None:
        """Reports all ranks' figures."""
        # With any other sampler, one rank may be evaluating alone.
        inner = getattr(loaders.batch_sampler(val_data), "__dict__", {}).values()
        samplers = [one for one in inner if isinstance(one, DistributedSampler)]
        is_divided = samplers or isinstance(val_data, DistributedLoader)
        if is_divided and (group := _group(self)) and not join.is_open(group):
            single = isinstance(event_handlers, event_handler.EventHandler)
            given = [event_handlers] if single else event_handlers or []
            event_handlers = [*given, _Evaluation(group)]
        with contextlib.ExitStack() as stack:
            for sampler in samplers:
                stack.enter_context(unpadded(sampler))
            original(self, val_data, batch_axis, event_handlers)

    @wrap(stock.BatchProcessor, "fit_batch", "evaluate_batch")
    def process(
        original: Method, self: object, estimator: Estimator, *args: Any, **kwargs: Any
    ) -> object:
        """Makes no pass on a rank that has no sample of a batch."""
        if args and empty.is_empty(args[0]):
            return [], [], [], []
        return original(self, estimator, *args, **kwargs)

    @wrap(stock.GradientUpdateHandler, "batch_end")
    def step(
        original: Method, self: object, estimator: Estimator, *args: Any, **kwargs: Any
    ) -> None:
        """Steps with the size of all ranks' batch."""
        replica = replica_of(estimator.trainer)
        if not replica or internals(replica.store).options.average:
            return original(self, estimator, *args, **kwargs)
        losses = kwargs["loss"] if isinstance(kwargs["loss"], list) else [kwargs["loss"]]
        estimator.trainer.step(sum(loss.shape[0] for loss in losses) * replica.group.size)

    _hook_checkpoints()


def share_folders() -> None:
    @wrap(stock.CheckpointHandler, "__init__")
    def construct(
        original: Method, self: object, model_dir: str, *args: Any, **kwargs: Any
    ) -> None:
        """Makes the folder, since another rank may do so between its look and its attempt."""
        os.makedirs(model_dir, exist_ok=True)
        original(self, model_dir, *args, **kwargs)


def _hook_checkpoints() -> None:
    @wrap(stock.CheckpointHandler, methods.SAVE_SYMBOL)
    def save_symbol(original: Method, self: object, estimator: Estimator) -> None:
        """Lets one rank write the graph."""
        if not (group := vars(self).get(_WRITERS)) or group.rank == 0:
            original(self, estimator)

    @wrap(stock.CheckpointHandler, methods.SAVE_FILES)
    def save(original: Method, self: Any, estimator: Estimator, prefix: str) -> None:
        """Lets one rank write the files, with the others' parts."""
        group, replica = vars(self).get(_WRITERS), replica_of(estimator.trainer)
        if not (group and replica):
            return original(self, estimator, prefix)
        placements = map(placement_of, mxcompat.named_parameters(estimator.net).values())
        is_split = any(placement.is_split for placement in placements)
        path = os.path.join(self.model_dir, prefix)
        with handshake.failing_together(group):
            if group.rank == 0:
                original(self, estimator, prefix)
                return
            if is_split:
                estimator.net.save_parameters(f"{path}.params")
            if is_split or replica.sharded:
                estimator.trainer.save_states(f"{path}.states")


class _Evaluation(stock.EpochEnd):
    """Leaves all ranks' state in the validation metrics."""

    priority = _AFTER_VALIDATION

    def __init__(self, group: Group) -> None:
        self._group = group

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        _merge_in_place(estimator.val_metrics, self._group)


class _Join(stock.EpochEnd):
    """Inside join(), makes the ranks end each epoch together."""

    priority = _BEFORE_VALIDATION

    def __init__(self, group: Group) -> None:
        self._group = group

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        join.wait_for_others(self._group)


class _Fit(stock.BatchBegin, stock.BatchEnd, stock.EpochEnd):
    """Has all ranks' state in the metrics whenever a stock handler of any rank reads them."""

    priority = _AFTER_VALIDATION

    def __init__(self, estimator: Estimator, group: Group, handlers: Sequence[Any]) -> None:
        self._group = group
        self._batch = self._batch_in_epoch = 0
        self._own_states: list[tuple[Metric, dict[str, Any]]] = []
        logs = [h.log_interval for h in handlers if isinstance(h, stock.LoggingHandler)]
        savers = [h for h in handlers if isinstance(h, stock.CheckpointHandler)]
        own = logs, [saver.batch_period for saver in savers], list(map(_files_of, savers))
        replica = replica_of(estimator.trainer)
        model_group = internals(replica.store).model_group if replica else group
        handshake.meet(model_group, "Estimator.fit()")
        intervals, periods, files = zip(*model_group.gather_objects(own))
        self._intervals = {n for theirs in intervals for n in theirs if isinstance(n, int)}
        self._periods = {n for theirs in periods for n in theirs if n}
        if join.is_open(group):  # within an epoch, some ranks may have no batch to end
            self._intervals = set()
            if self._periods:
                raise ValueError(
                    "Inside join(), a rank that has run out of data cannot take part in a "
                    "CheckpointHandler's batch_period. Use epoch_period."
                )
        for saver in savers:
            is_common = all(_files_of(saver) in theirs for theirs in files)
            vars(saver)[_WRITERS] = model_group if is_common else None

    def batch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._take_own_states()

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._batch += 1
        if self._batch == 1:
            for one in estimator.train_metrics:
                check_mergeable(one)
        logged = any(self._batch_in_epoch % interval == 0 for interval in self._intervals)
        if logged or any(self._batch % period == 0 for period in self._periods):
            members = [each for one in estimator.train_metrics for each in with_members(one)]
            self._own_states = [(one, dict(vars(one))) for one in members]
            self._merge(estimator)
        self._batch_in_epoch += 1

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._take_own_states()
        self._batch_in_epoch = 0
        self._merge(estimator)

    def _merge(self, estimator: Estimator) -> None:
        _merge_in_place(estimator.train_metrics, self._group)
        # Equal figures have been merged already, or come from the whole set on every rank.
        own = repr([figures(one) for one in estimator.val_metrics])
        handshake.meet(self._group, "the Estimator's metrics")
        if len(set(self._group.gather_objects(own))) > 1:
            _merge_in_place(estimator.val_metrics, self._group)

    def _take_own_states(self) -> None:
        while self._own_states:
            one, state = self._own_states.pop()
            vars(one).clear()
            vars(one).update(state)


def _group(estimator: Estimator) -> Group | None:
    replica = replica_of(estimator.trainer)
    return replica.group if replica and replica.group.size > 1 else None


def _with(handlers: list[object], ours: object) -> list[object]:
    return sorted([*handlers, ours], key=lambda handler: getattr(handler, "priority", 0))


def _merge_in_place(all_metrics: Sequence[Metric], group: Group) -> None:
    for one in all_metrics:
        merge_in_place(one, group)


def _files_of(saver: Any) -> tuple[object, ...]:
    place = os.path.abspath(saver.model_dir), saver.model_prefix
    return *place, saver.epoch_period, saver.batch_period, saver.save_best
