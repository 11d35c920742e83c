"""Sums one model's gradients across ranks: dense buckets first, sparse rows last."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.dense_sum import DenseSum
from kvstore_hvd.native.packing import FreshFlags
from kvstore_hvd.options import Options
from kvstore_hvd.params.outbox import Outbox, outboxes
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.placement import ShardKeeper
from kvstore_hvd.params.provenance import Gradient, history, zero
from kvstore_hvd.params.rows import add_up
from kvstore_hvd.reduce.buckets import Buckets
from kvstore_hvd.reduce.reducers import owned_rows, sparse_rows

# A rank's claim on a parameter. The ranks take the largest. Below _NEW by a gradient's depth, it
# stands for a pass that later ones have replaced.
_STALE, _PENDING, _NEW = 0, 1, 2**40


class Stock(NamedTuple):
    """Whether all of a rank's gradients are in one of the two usual states."""

    all_new: bool = False
    all_pending: bool = False


class Gradients:
    """The gradients of one Trainer or Module."""

    def __init__(self, group: Group, name: str, options: Options, sharded: bool) -> None:
        self.buckets = Buckets(group, name, options.bucket_bytes, sharded)
        self.trainable: list[Param] = []  # those that we sum
        self.self_summed: list[Param] = []
        self.pagers: list[ShardKeeper] = []
        self._everything: list[Param] = []
        self._tables: dict[Param, Outbox] = {}
        self.flags = FreshFlags([])
        self._all: list[Gradient] = []
        self._scattered: list[list[Gradient]] = []  # in this step
        self._any_adds = False
        self._group, self._name, self._average = group, name, options.average
        self._keys: frozenset[int] = frozenset()  # of `trainable`
        self.dense = DenseSum(group, name, options, self.buckets)

    def track(self, params: Sequence[Param]) -> None:
        """To be called whenever their arrays have been replaced."""
        trainable = [param for param in params if param.trainable]
        self.trainable = [param for param in trainable if not param.sums_itself]
        self.self_summed = [param for param in trainable if param.sums_itself]
        self._everything = trainable if self.self_summed else self.trainable
        self.pagers = list(dict.fromkeys(filter(None, (p.placement.pager for p in trainable))))
        found = {
            p: outboxes.get(mxcompat.storage_id(p.grads()[0].handle)) for p in self.self_summed
        }
        self._tables = {param: outbox for param, outbox in found.items() if outbox}
        self._keys = frozenset(param.key for param in self.trainable)
        self._all = [gradient for p in self.trainable for gradient in p.state.gradients]
        self._any_adds = any(gradient.adds for gradient in self._all)
        self.flags = FreshFlags([g.marked for g in self._all if g.marked is not None])

    def take_stock(self) -> Stock:
        self.dense.begin_step()
        self._scattered = []
        flagged = len(self.flags) == len(self._all)
        if not (
            self.flags.count() == len(self._all) if flagged else all(g.fresh for g in self._all)
        ):
            return Stock()
        pending = [g for g in self._all if g.pending]
        if pending:
            here = [g for g in pending if g.summed_over == self._group.ranks]
            return Stock(all_pending=len(here) == len(self._all))
        return Stock(all_new=not (history.traced and any(g.depth for g in self._all)))

    def start_dense(self, params: Sequence[Param], scatter: bool, early: bool = False) -> None:
        keys = self._keys if params is self.trainable else frozenset(p.key for p in params)
        members = self.dense.start(keys, scatter, early)
        if scatter:
            self._scattered += members
        else:
            self._note_sums(members)

    def end_scatter(self, script_looks: bool) -> None:
        if not script_looks:
            for gradient in itertools.chain.from_iterable(self._scattered):
                gradient.was_scattered = True
        elif self._scattered:
            self.dense.gather_scattered(self._scattered)
            self._note_sums(self._scattered)

    def await_sum(self) -> bool:
        """False if the script has had them summed since its last backward pass."""
        unsummed = any(gradient.fresh and not gradient.pending for gradient in self._all)
        return unsummed or not any(gradient.pending for gradient in self._all)

    def settle(self, following: bool) -> tuple[list[Param], list[Param]]:
        """For any but the usual states. Returns the parameters to sum, with each array holding
        what it should add, and those whose sum is there already."""
        own = [[self._claim(g, following) for g in p.state.gradients] for p in self.trainable]
        # Those that this rank has started are new, whatever their state says by now.
        started = {key for bucket in self.dense.started for key in bucket.keys}
        claims = [_NEW if p.key in started else max(c) for p, c in zip(self.trainable, own)]
        best = self._group.sum_numbers(claims, f"{self._name}.fresh", op="Max") if own else ()
        new, pending, surplus = [], [], []
        for param, devices, claim in zip(self.trainable, own, best):
            if claim == _PENDING:
                pending.append(param)
            elif claim > _PENDING:
                new.append(param)
                for gradient, found in zip(param.state.gradients, devices):
                    if param.key in started:
                        continue
                    if found > _PENDING:
                        gradient.summed_over = None  # the script may have marked it by hand
                    if gradient.adds and not (following and gradient.summed_over):
                        history.localise([gradient])
                    elif gradient.adds or found < claim:
                        surplus.append(gradient.array)
                    gradient.fresh = True
        zero(surplus)
        return new, pending

    def restore_set_aside(self, params: Sequence[Param], leader: int) -> None:
        """Inside join(), the first rank that still has data adds the sums that were set aside."""
        for param in params:
            first = param.state.gradients[0]
            if first.set_aside is not None and self._group.rank == leader:
                first.array += first.set_aside * (self._group.size if self._average else 1)
            for gradient in param.state.gradients:
                gradient.set_aside = None

    def take_sums_of(self, leader: int) -> None:
        """After join(), only the last rank with data knows what the script did to the sums that
        it goes on adding to."""
        adding = [param for param in self.trainable if param.state.gradients[0].adds]
        own = [param.state.gradients[0].summed_over is not None for param in adding]
        summed = list(itertools.compress(adding, self._group.broadcast_object(own, leader)))
        self.copy_from(leader, summed)
        for gradient in (g for p in adding if p not in summed for g in p.state.gradients):
            gradient.keeps_sum = False  # the leader has added it already
            history.localise([gradient])

    def bind(self, pending: Sequence[Param]) -> None:
        """A sharded update reads the buckets, so they get the sums as the script has left them."""
        keys = {param.key for param in pending}
        for bucket in self.buckets.all if keys and self.buckets.sharded else ():
            if keys.intersection(bucket.keys):
                bucket.bind(self._keys)

    def sum_sparse(self, params: Sequence[Param]) -> None:
        chosen = {f"{param.key}.{param.label}": param for param in params if param.sparse_grad}
        if not chosen:
            return
        sums = {label: add_up(param.grads()) for label, param in chosen.items()}
        sparse_rows.sum_rows(self._group, f"{self._name}.sparse", sums, self._average)
        for label, param in chosen.items():
            for grad in param.grads():
                if grad is not sums[label]:
                    sums[label].copyto(grad)
        self._note_sums([param.state.gradients for param in chosen.values()])

    def check_joinable(self, updates: bool) -> None:
        """A rank that has left join() still owns rows or shards, but no longer runs the script."""
        for param in self.self_summed if self._group.size > 1 else ():
            if param.state.gradients[0].adds or not updates:
                raise ValueError(
                    f"Inside join(), a rank without data could not zero or edit its part of the "
                    f"gradient of '{param.label}'. Train a ShardedEmbedding or sharded weights "
                    "there "
                    'by step() alone, with grad_req="write", or even out the batches by '
                    "DistributedSampler."
                )

    def sum_tables(self, following: bool) -> None:
        for param, outbox in self._tables.items():
            name = f"{self._name}.table{param.key}"
            owned_rows.sum_on_owners(self._group, name, outbox, self._average, following)

    def due(self, summed: list[Param], ignore_stale: bool) -> list[Param]:
        """The parameters to update, by key. While that is all of them, it is the same list."""
        fresh = [param for param in self.self_summed if param.state.gradients[0].fresh]
        if len(summed) + len(fresh) == len(self._everything):
            return self._everything
        due = sorted([*summed, *fresh], key=lambda param: param.key)
        if not ignore_stale:
            label = next(param.label for param in self._everything if param not in due)
            raise UserWarning(
                f"Gradient of Parameter `{label}` has not been updated by backward "
                "since last `step`, on any rank. If the model uses only some of its "
                "parameters on purpose, call step with ignore_stale_grad=True."
            )
        return due

    def mark_used(self) -> None:
        """As MXNet's update does. A Module's gradient can be applied again."""
        for param in self.self_summed:
            param.state.gradients[0].fresh = False
        if len(self.flags):
            self.flags.clear()
            for gradient in self._all:
                gradient.pending = False
        else:
            for gradient in self._all:
                gradient.is_applied = True
        history.has_sums |= self._any_adds

    def copy_from(self, root: int, params: Sequence[Param]) -> None:
        """Gives followers the sums as the user has left them, clipped perhaps."""
        dense = [param.grads()[0] for param in params if not param.sparse_grad]
        broadcast_arrays(self._group, f"{self._name}.edited_gradients", dense, [root] * len(dense))
        for grad in (param.grads()[0] for param in params if param.sparse_grad):
            self._group.broadcast_object(grad, root).copyto(grad)
        for param in params:
            first, *others = param.grads()
            for other in others:
                first.copyto(other)

    def _claim(self, gradient: Gradient, following: bool) -> int:
        if not gradient.fresh:
            return _STALE
        if gradient.pending and gradient.summed_over == self._group.ranks:
            return _STALE if following else _PENDING
        # What a rank wrote before it left join() is a dropped batch, and what it added is not.
        return _STALE if following and not gradient.adds else _NEW - gradient.depth

    def _note_sums(self, members: Sequence[Sequence[Gradient]]) -> None:
        ranks, keeps = self._group.ranks, self._average or self._group.rank == 0
        for devices in members:
            for gradient in devices:
                gradient.note_sum(ranks, keeps and gradient is devices[0])
        history.has_sums |= self._any_adds
