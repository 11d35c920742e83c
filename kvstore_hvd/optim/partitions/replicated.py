"""Every rank updates every tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvstore_hvd.mxcompat.optimizers import select_device
from kvstore_hvd.native.passes import Pass, Piece, Sum
from kvstore_hvd.optim.partitions.base import Partition
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.rules.rates import advance
from kvstore_hvd.optim.state import OptimizerState, State
from kvstore_hvd.params.param import Param
from kvstore_hvd.reduce.buckets import Bucket


class Task(NamedTuple):
    """A compiled rule's pass over some tensors."""

    work: Pass
    sums: Sequence[Bucket] = ()  # the buckets whose sum it can finish on its way


class Replicated(Partition):
    """The plainest partition. HostShard derives from it, and only plans other tasks."""

    def __init__(self, state: OptimizerState) -> None:
        super().__init__(state)
        self._buckets: list[Bucket] = []
        self._rule: FusedRule | None = None  # for this step, unless MXNet's optimizer has to run
        # A steady step finds the tasks of the step before, and does no work for each parameter.
        self._planned_for: list[object] = []
        self._keys: list[int] = []
        self._tasks: list[Task] = []
        self._fused: set[int] = set()
        self._sums: list[Bucket] = []

    def add(self, buckets: Sequence[Bucket]) -> None:
        self._buckets += buckets
        self._planned_for = []

    def plan(self, params: Sequence[Param]) -> Sequence[Bucket]:
        self._rule, rule = None, FusedRule.of(self.state.updater)
        if not rule:
            return ()
        self._keys = keys = [param.key for param in params]
        now, before = self._situation(rule, params, keys), self._planned_for
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            if not rule.suits(params):
                return ()
            self._tasks = [*self._make_tasks(rule, params), *self._tasks_of_own_parts(rule, params)]
            self._fused = {keys[piece.row] for task in self._tasks for piece in task.work.pieces}
            self._sums = [bucket for task in self._tasks for bucket in task.sums]
            self._device = params[0].weight().context.device_id
            self._planned_for = self._situation(rule, params, keys)
        self._rule = rule
        return self._sums

    def apply(self, params: Sequence[Param], last_stage: Sum | None) -> None:
        if not self._rule:
            self.by_optimizer(params)
            return
        optimizer = self.state.updater.optimizer
        select_device(optimizer, self._device)
        rates = advance(optimizer, self._keys, self._fused, lambda k: self.update_keys(params, k))
        for task in self._tasks:
            task.work.update(self._rule.kernel, rates, last_stage if task.sums else None)

    def _situation(self, rule: FusedRule, params: object, keys: Sequence[int]) -> list[State]:
        return [params, rule.kernel.name, rule.master_place, *map(self.state.whole.get, keys)]

    def _make_tasks(self, rule: FusedRule, params: Sequence[Param]) -> list[Task]:
        """A task for each bucket, so that one is updated while the next still travels."""
        return [Task(Pass(pieces)) for _, pieces in self._pieces(rule, params)]

    def _tasks_of_own_parts(self, rule: FusedRule, params: Sequence[Param]) -> list[Task]:
        """For parameters that have no bucket, since they sum themselves."""
        rows = [row for row, p in enumerate(params) if p.sums_itself and not p.sparse_grad]
        pieces = self._fitting(rule, params, rows)
        return [Task(Pass(pieces))] if pieces else []

    def _pieces(
        self, rule: FusedRule, params: Sequence[Param]
    ) -> Iterator[tuple[Bucket, list[Piece]]]:
        rows = {param.key: row for row, param in enumerate(params)}
        for bucket in self._buckets:
            if pieces := self._fitting(rule, params, [rows[k] for k in bucket.keys if k in rows]):
                yield bucket, pieces

    def _fitting(self, rule: FusedRule, params: Sequence[Param], rows: list[int]) -> list[Piece]:
        pieces = []
        for row in rows:
            param, weight = params[row], params[row].weight()
            if rule.takes(weight) and (
                found := rule.operands(self.state.of(param.key, weight), weight)
            ):
                pieces.append(Piece(param.grads()[0], math.prod(weight.shape), weight, row, *found))
        return pieces
