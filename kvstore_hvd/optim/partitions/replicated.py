"""Where weights are updated. In this partition every rank updates every tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.optimizers import select_device
from kvstore_hvd.native.passes import Pass, Piece, Sum
from kvstore_hvd.optim import split_tensors
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.rules.rates import advance
from kvstore_hvd.optim.state import OptimizerState, State, StateReader
from kvstore_hvd.params.param import Param
from kvstore_hvd.reduce.buckets import Bucket


class Task(NamedTuple):
    """A compiled rule's pass over some tensors."""

    work: Pass
    sums: Sequence[Bucket] = ()  # the buckets whose sum it can finish on its way


class Replicated:
    """The plainest partition. The others derive from it: HostShard runs its `apply` on other
    tasks, and all leave to it what they do not divide, such as tables with sparse gradients."""

    finishes_sum = False  # whether `apply` takes a sum whose last stage is still to be done

    def __init__(self, state: OptimizerState) -> None:
        self.state = state
        self._buckets: list[Bucket] = []
        # A steady step finds the tasks of the step before, and does no work for each parameter.
        self._planned_for: list[object] = []
        self._tasks: list[Task] = []
        self._fused: set[int] = set()

    @property
    def needs_whole_sum(self) -> bool:
        return True

    def add(self, buckets: Sequence[Bucket]) -> None:
        """Takes on new buckets, with any whole state that there is for their parameters."""
        self._buckets += buckets
        self._planned_for = []

    def adopt(self, key: int, read: StateReader) -> None:
        """Takes this rank's part of a saved state."""
        self.state.put(key, read(None))

    def apply(self, params: Sequence[Param]) -> None:
        """Updates `params`, given in the order of their keys, on their first device. It is the
        same list for as long as their arrays are the same."""
        optimizer = self.state.updater.optimizer
        rule = FusedRule.of(self.state.updater)
        if not rule:
            self.by_optimizer(params)
            return
        keys = [param.key for param in params]
        situation = self._situation(rule, params, keys)
        if len(situation) != len(self._planned_for) or not all(
            map(operator.is_, situation, self._planned_for)
        ):
            if not rule.suits(params):
                self.by_optimizer(params)
                return
            self._tasks = [*self._plan(rule, params), *self._plan_own_parts(rule, params)]
            self._fused = {keys[piece.row] for task in self._tasks for piece in task.work.pieces}
            self._device = params[0].weight().context.device_id
            self._planned_for = self._situation(rule, params, keys)
        select_device(optimizer, self._device)
        sums = self._sums_before(self._tasks)
        rates = advance(optimizer, keys, self._fused, lambda rest: self.update_keys(params, rest))
        for task, last_stage in zip(self._tasks, sums):
            task.work.update(rule.kernel, rates, last_stage)

    def update_keys(self, params: Sequence[Param], keys: Sequence[int]) -> None:
        wanted = set(keys)
        self.by_optimizer([param for param in params if param.key in wanted])

    def by_optimizer(
        self, params: Sequence[Param], stand_ins: Mapping[int, tuple[NDArray, NDArray]] = {}
    ) -> None:
        """MXNet's own update, unless that would take a part of a tensor for the whole."""
        if split_tensors.is_needed(self.state.updater.optimizer, params):
            split_tensors.update(self.state, [p for p in params if not p.sparse_grad], stand_ins)
            params = [param for param in params if param.sparse_grad]
        if params:
            pairs = [stand_ins.get(p.key) or (p.grads()[0], p.weight()) for p in params]
            with self.state.in_updater() as updater:
                scale = updater.optimizer.rescale_grad
                updater([param.key for param in params], *map(list, zip(*pairs)))
                if isinstance(updater.optimizer.rescale_grad, NDArray):  # as 2.0's AdamW leaves it
                    updater.optimizer.rescale_grad = scale

    def _situation(self, rule: FusedRule, params: object, keys: Sequence[int]) -> list[State]:
        return [params, rule.kernel.name, rule.master_place, *map(self.state.whole.get, keys)]

    def _sums_before(self, tasks: Sequence[Task]) -> list[Sum | None]:
        return [None] * len(tasks)

    def _plan(self, rule: FusedRule, params: Sequence[Param]) -> list[Task]:
        """A task for each bucket, so that one is updated while the next still travels."""
        return [Task(Pass(pieces)) for _, pieces in self._pieces(rule, params)]

    def _plan_own_parts(self, rule: FusedRule, params: Sequence[Param]) -> list[Task]:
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
