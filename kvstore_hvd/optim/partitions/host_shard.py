"""The ranks of a host divide the update, and keep one copy of its state in their shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.native.arena import Form
from kvstore_hvd.native.passes import Pass, Piece
from kvstore_hvd.optim.partitions.replicated import Replicated, Task
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.state import OptimizerState, State, arrays_of, map_state
from kvstore_hvd.params.param import Param
from kvstore_hvd.process import log
from kvstore_hvd.reduce.buckets import Bucket, in_forward_order
from kvstore_hvd.reduce.host_gradients import HostGradients


class HostShard(Replicated):
    """For compiled rules. Where the gradients are shared too, a rank sums and updates its part in
    one pass. Any one rank can still read the whole state, so to a script this is replicated.
    `plan` and `apply` are `Replicated`'s."""

    def __init__(self, state: OptimizerState, gradients: HostGradients, one_host: bool) -> None:
        super().__init__(state)
        self._gradients, self._one_host = gradients, one_host
        self._has_room = True

    def by_optimizer(
        self, params: Sequence[Param], stand_ins: Mapping[int, tuple[NDArray, NDArray]] = {}
    ) -> None:
        if any(param.key in self.state.shared for param in params):
            self.state.unshare()  # or each rank would update the one copy
        super().by_optimizer(params, stand_ins)

    def _situation(self, rule: FusedRule, params: object, keys: Sequence[int]) -> list[State]:
        return [self._gradients.terms, *super()._situation(rule, params, keys)]

    def _make_tasks(self, rule: FusedRule, params: Sequence[Param]) -> list[Task]:
        self._share_states(rule, params)
        if not self._has_room:
            return super()._make_tasks(rule, params)
        team, wanted = self._gradients.host.team, {param.key for param in params}
        tasks, together = [], []
        found = dict(self._pieces(rule, params))
        for bucket in found if self._one_host else in_forward_order(found):
            pieces = found[bucket]
            whole = len(pieces) == len(wanted.intersection(bucket.keys))
            if not (whole and bucket in self._gradients.buckets):
                tasks.append(Task(Pass(pieces, team)))
            elif self._one_host:
                together.append((bucket, pieces))
            else:  # one bucket is updated while the next still travels
                tasks.append(self._summing([(bucket, pieces)], params))
        return [self._summing(together, params), *tasks] if together else tasks

    def _summing(
        self, parts: Sequence[tuple[Bucket, list[Piece]]], params: Sequence[Param]
    ) -> Task:
        pieces = [piece for _, some in parts for piece in some]
        terms = [self._gradients.terms[params[piece.row].key] for piece in pieces]
        return Task(Pass(pieces, self._gradients.host.team, terms), [bucket for bucket, _ in parts])

    def _share_states(self, rule: FusedRule, params: Sequence[Param]) -> None:
        """A collective call, if any state has to move. That is so on all ranks or on none."""
        placed = {key for bucket in self._buckets for key in bucket.keys}
        found = {p: self._fitting_state(rule, p) for p in params if p.key in placed}
        if any(not state and param.key in self.state.shared for param, state in found.items()):
            self.state.unshare()
            found = {param: self._fitting_state(rule, param) for param in found}
        new = {
            p: state[0] for p, state in found.items() if state and p.key not in self.state.shared
        }
        forms = [
            Form.of(param.weight())._replace(dtype=np.dtype("float32"))
            for param, state in new.items()
            for _ in arrays_of(state)
        ]
        if not (new and self._has_room):
            return
        try:
            arrays = iter(self._gradients.host.joint(forms) if forms else ())
        except OSError as error:
            log.warning(
                f"Each rank keeps the whole optimizer state, which cannot be shared: {error}"
            )
            self._has_room = False
            self.state.unshare()
            return
        for param, state in new.items():
            shared = map_state(lambda _: next(arrays), state)
            if self._gradients.host.team.rank == 0:
                self._fill(rule, param, shared)
            self.state.share(param.key, shared)

    def _fitting_state(self, rule: FusedRule, param: Param) -> tuple[State] | None:
        """The state, or a model of it if there is none yet. None if the rule cannot use it."""
        weight, key = param.weight(), param.key
        if not rule.takes(weight):
            return None
        if key in self.state.shared or key in self.state.whole:
            state = self.state.of(key, weight)
        else:  # a whole one on every rank would be the peak of the job's memory
            weight = mx.nd.zeros(1, weight.context, weight.dtype)
            state = self.state.updater.optimizer.create_state_multi_precision(key, weight)
        return (state,) if rule.operands(state, weight) else None

    def _fill(self, rule: FusedRule, param: Param, shared: State) -> None:
        """The compiled rules' states start as zeros, but for a master copy of the weight."""
        if param.key in self.state.whole:
            map_state(NDArray.copyto, self.state.whole[param.key], shared)
        elif (operands := rule.operands(shared, param.weight())) and operands.master is not None:
            param.weight().copyto(operands.master)
