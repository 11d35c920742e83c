"""One Trainer's update: chooses its partition, and keeps the state when that changes.

The quick partitions hold only while the script leaves the optimizer alone. It may at any time look
at the states or replace a method, even on one rank. That rank then `has_news`, its next header
says so, and all ranks `agree` on a partition that is still right.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

from mxnet.optimizer import Updater

from kvstore_hvd import messages
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.native import clock
from kvstore_hvd.native.passes import Sum
from kvstore_hvd.optim import optimizers, replaced
from kvstore_hvd.optim.optimizers import Division
from kvstore_hvd.optim.partitions.base import Partition
from kvstore_hvd.optim.partitions.flat_shard import FlatShard
from kvstore_hvd.optim.partitions.host_shard import HostShard
from kvstore_hvd.optim.partitions.replicated import Replicated
from kvstore_hvd.optim.partitions.tensor_shard import TensorShard
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.shared_states import is_known
from kvstore_hvd.optim.split_models import SplitCheck, mixes_tensors
from kvstore_hvd.optim.state import OptimizerState, Shard, State, cut
from kvstore_hvd.options import Options
from kvstore_hvd.params.param import Param
from kvstore_hvd.plans.layout import even_spans
from kvstore_hvd.reduce.buckets import Bucket
from kvstore_hvd.reduce.host_gradients import HostGradients


class Update:
    """Turns summed gradients into new weights, the same on every rank."""

    partition: Partition

    def __init__(
        self,
        updater: Updater,
        group: Group,
        sharded: bool,
        options: Options,
        shared_memory: HostGradients | None,
    ) -> None:
        self._group, self._options = group, options
        self._sharded = sharded and group.size > 1
        # A sharded state is to shrink with the number of all ranks, and not of one host's.
        by_flat_shards = self._sharded and (options.reduce_scatter or not group.one_host)
        self._shared_memory = None if by_flat_shards else shared_memory
        self.updater, self._was_exposed = updater, False
        self._buckets: list[Bucket] = []
        self._is_fused = self._has_applied = False
        self._split_check = SplitCheck()
        # The methods that the script had replaced when the ranks last compared them, and when
        # the partition was chosen.
        self._replaced_by_all: list[str] = []
        self._replaced_at_choice: list[str] = []
        self.restart(updater)

    @property
    def has_news(self) -> bool:
        """Whether this rank needs all to call `agree`."""
        if replaced.of_updater(self.updater) != self._replaced_by_all:
            return True
        changed = self._was_exposed or self.state.is_exposed or self.state.sharing.has_changed
        return changed and self._shared_memory is not None

    def add(self, buckets: Sequence[Bucket]) -> None:
        if not buckets:
            return
        if not self._buckets:
            self.partition = self._choose(buckets)
        self._buckets += buckets
        self.partition.add(buckets)

    def restart(self, updater: Updater, keep_buckets: bool = True) -> None:
        """Forgets all state but the updater's, which is whole, and divides that."""
        if updater is not self.updater:
            replaced.of_updater(updater)  # refuses what is no Updater
            if isinstance(self.partition, (FlatShard, TensorShard)):
                # The new one may use the old one, or its dict of states.
                handshake.meet(self._group, "a step with a new updater")
                self._make_states_whole()
            self._was_exposed |= is_known(updater)  # the script has taken another Trainer's
        buckets, self._buckets = self._buckets, []
        self.updater = updater
        hidden = self._shared_memory is not None and not self._was_exposed
        self.state = OptimizerState(updater, hidden)
        self.partition = Replicated(self.state)
        if keep_buckets:
            self.add(buckets)

    def release_buckets(self) -> None:
        """Makes the state whole, so that the parameters can be laid out anew."""
        self._make_states_whole()
        self.restart(self.updater, keep_buckets=False)

    def _make_states_whole(self) -> None:
        self._was_exposed |= self.state.is_exposed
        self.state.unshare()
        updater, whole, states = self.state.updater, self.whole_states(), self.state.whole
        states.clear()  # the script may hold this dict
        states.update(whole)
        updater.states = states
        updater.states_synced.update(dict.fromkeys(whole, False))

    def expose(self) -> None:
        """For a step in which the script's own code runs between the sum and the update."""
        self._was_exposed = True

    def agree(self) -> None:
        """A collective call. States stay shared only while they are so on all ranks."""
        self._follow_replaced_methods()
        if self._shared_memory is None:
            return
        own = None if self._was_exposed or self.state.is_exposed else sorted(self.state.shared)
        everyones = self._group.gather_objects(own)
        if None in everyones:
            self._shared_memory = None
            if isinstance(self.partition, HostShard):
                self.restart(self.state.updater)
        elif any(keys != own for keys in everyones):
            self.state.unshare()
        self.state.sharing.has_changed = False

    def whole_states(self) -> dict[int, State]:
        """All ranks must call it if the optimizer is sharded."""
        if not self._sharded:
            return self.state.common()
        shapes = {slot.param.key: slot.shape for b in self._buckets for slot in b.slots}
        return self.state.gather(self._group, shapes)

    def shards_to_save(self) -> list[Shard]:
        """All ranks' together hold the whole state. In sharded mode none holds much more than its
        share, even where it could read the rest."""
        common, shards = self.state.common(), self.state.shards()
        if self._sharded and isinstance(self.partition, HostShard):
            for slot in (s for b in self._buckets for s in b.slots if s.param.key in common):
                span = even_spans(math.prod(slot.shape), self._group.size)[self._group.rank]
                state = common.pop(slot.param.key)
                if span[0] < span[1]:
                    shards.append(Shard(slot.param.key, span, cut(state, span)))
        return [*(Shard(key, None, state) for key, state in common.items()), *shards]

    def plan(self, params: Sequence[Param]) -> Sequence[Bucket]:
        """Comes before each `apply`. Returns the buckets whose sum that can finish on its way."""
        self.state.sharing.thread = threading.get_ident()
        self._split_check.before(self.updater, params)
        if params and not self._has_applied:
            self._has_applied = True
            for param in params:
                param.note_multipliers()
        return self.partition.plan(params) if params else ()

    def apply(self, params: Sequence[Param], last_stage: Sum | None) -> None:
        if params and self._is_fused:  # a pass counts its own time
            self.partition.apply(params, last_stage)
        elif params:
            grads = params[0].grads()  # the first layer's are the last to be summed
            span = clock.Span("passes", "update", grads[0] if grads else None, clock.UPDATES)
            self.partition.apply(params, last_stage)
            span.end(params[-1].weight())
        self._split_check.after(self.updater.optimizer)

    def _follow_replaced_methods(self) -> None:
        own = replaced.of_updater(self.updater)
        everyones = self._group.gather_objects(own)
        for rank, names in zip(self._group.ranks, everyones):
            if names != everyones[0]:
                raise ValueError(
                    f"The script has replaced other methods of the optimizer on rank {rank} "
                    f"({names}) than on rank {self._group.ranks[0]} ({everyones[0]}). Replace "
                    "them on all ranks, before the same step."
                )
        self._replaced_by_all = own
        if self._buckets and own != self._replaced_at_choice:
            self._make_states_whole()
            self.restart(self.updater)

    def _choose(self, buckets: Sequence[Bucket]) -> Partition:
        optimizer = self.state.updater.optimizer
        slots = [slot for bucket in buckets for slot in bucket.slots]
        self._replaced_at_choice = replaced.of_updater(self.updater)
        rule = FusedRule.of(self.updater)
        rule = rule if rule and rule.suits(slot.param for slot in slots) else None
        fused = [rule and rule.takes(slot.param.weight()) for slot in slots]
        self._is_fused = all(fused)
        if self._shared_memory and (all(fused) if self._sharded else any(fused)):
            return HostShard(self.state, self._shared_memory, self._group.one_host)
        if not self._sharded:
            return Replicated(self.state)
        if self._replaced_at_choice:  # such code cannot be tried out on a copy, as a subclass's can
            messages.warn(
                f"The script has replaced {self._replaced_at_choice[0]} of the optimizer, so that "
                "cannot be sharded. Every rank runs all of it."
            )
            return Replicated(self.state)
        smallest = min(slots, key=lambda slot: math.prod(slot.shape)).param
        division = optimizers.division(optimizer, smallest)
        was_tried_out = division in (Division.TENSORS, Division.TENSORS_UNCOUNTED)
        if was_tried_out and mixes_tensors(optimizer, [slot.param for slot in slots]):
            division = Division.NONE
        if division is Division.SLICES:
            return FlatShard(self.state, self._group)
        if division is not Division.NONE:
            return TensorShard(self.state, self._group, division, self._options.bucket_bytes)
        if not optimizers.is_random(optimizer):
            messages.warn(
                f"{type(optimizer).__name__} keeps state outside its per-parameter states, "
                "or updates tensors together, so it cannot be sharded. Every rank runs all of it."
            )
        return Replicated(self.state)
