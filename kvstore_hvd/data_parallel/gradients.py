"""One model's gradients: which of them need a sum, and which reducer gets each.

A step sums only what is *new*, which is what a backward pass has written since the last sum.
Usually that is everything on all ranks, and the header shows it. Otherwise, as with a branch that
only some ranks have taken, the ranks `settle` it for each parameter, in one more message.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Container, Sequence
from typing import Any

from kvstore_hvd import messages
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import module_passes
from kvstore_hvd.data_parallel.dense_sum import DenseSum
from kvstore_hvd.data_parallel.module_passes import LastPass
from kvstore_hvd.native.packing import FreshFlags
from kvstore_hvd.options import Options
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.placement import WeightPager
from kvstore_hvd.params.provenance import Gradient, check_ages, history, zero
from kvstore_hvd.reduce.buckets import Bucket, Buckets
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.reduce.reducers.owned_rows import OwnedRows
from kvstore_hvd.reduce.reducers.sparse_rows import SparseRows

# What a rank claims of a parameter's gradient. The largest claim of any rank decides. A gradient
# from a dropped batch claims _NEW less its age, so that it gives way to any younger one.
# Each mark of short_batches.py that has come since counts for more than any age.
_STALE, _SUMMED, _NEW, _MARK = 0, 1, 2**40, 2**30


class GradientState(enum.Enum):
    """What all of a rank's gradients hold."""

    NEW = enum.auto()  # its own part, from its last batch
    SUMMED = enum.auto()  # the sum, as after allreduce_grads
    MIXED = enum.auto()


class Gradients:
    """The gradients of one Trainer or Module."""

    def __init__(
        self,
        group: Group,
        name: str,
        options: Options,
        sharded: bool,
        params: Sequence[Param],
        backward_order: Sequence[Param],
    ) -> None:
        self._group, self._name, self._average = group, name, options.average
        self._params, self._backward_order = params, backward_order
        self.buckets = Buckets(group, name, options.bucket_bytes, sharded)
        self.compression = Compression()  # that of the buckets
        self.dense = DenseSum(group, name, options, self.buckets)
        self._sparse_rows = SparseRows(group, options.average, name)
        self.tables = OwnedRows(group, options.average, name)
        self.due: list[Param] = []  # those of `trainable` that this step has a sum for
        self._scattered: list[list[Gradient]] = []  # in this step
        self.summed_at = short_batches.now()
        self.sources: list[Any] = []
        self._track([])

    def refresh(self) -> None:
        """Notices arrays that have been replaced, as by freezing or a cast."""
        sources = [param.state.sources for param in self._params]
        if len(sources) != len(self.sources) or not all(map(operator.is_, sources, self.sources)):
            self.sources = sources
            self._track(self._params)

    def _track(self, params: Sequence[Param]) -> None:
        """Works out once what a steady step would otherwise ask of each parameter."""
        self.is_laid_out = self.is_connected = False
        trainable = [param for param in params if param.trainable]
        self.trainable = [param for param in trainable if not param.sums_itself]
        self.self_summed = [param for param in trainable if param.sums_itself]
        self.on_several_devices = {param for param in params if len(param.arrays()) > 1}
        self.contexts = {array.context for param in self.trainable for array in param.arrays()}
        pagers = (param.placement.pager for param in trainable)
        self.pagers: list[WeightPager] = list(dict.fromkeys(filter(None, pagers)))
        self._everything = trainable if self.self_summed else self.trainable
        self._sparse = list(filter(self._sparse_rows.takes, self.trainable))
        self.tables.track(self.self_summed)
        self._keys = frozenset(param.key for param in self.trainable)
        self._all = [gradient for p in self.trainable for gradient in p.state.gradients]
        self._any_adds = any(gradient.adds for gradient in self._all)
        self._flags = FreshFlags([g.marked for g in self._all if g.marked is not None])

    def fresh_flags(self) -> FreshFlags:
        self.refresh()
        return self._flags

    def lay_out(self, compression: Compression, keys: Container[int] | None = None) -> list[Bucket]:
        """Returns the buckets that it has added, for these keys or else for all that are trained.
        Only the first ones choose the compression."""
        if not self.buckets.all:
            self.compression = compression
            if compression.type != "none" and not all(p.sparse_grad for p in self.self_summed):
                messages.warn("The gradients of sharded parameters travel uncompressed.")
        elif not self.buckets.fit:
            self.buckets.clear()
        wanted = self._keys if keys is None else keys
        params = [param for param in self._backward_order if param.key in wanted]
        added = self.buckets.place(params, self.compression)
        self.is_laid_out = keys is None
        return added

    def resume_layout(self, was_far: bool) -> None:
        self.buckets.resume(was_far)
        if not self.buckets.fit:
            self.is_laid_out = self.is_connected = False

    def connect(self) -> None:
        self.dense.connect()
        self.is_connected = True

    def begin_step(self) -> None:
        self.dense.begin_step()
        self._scattered = []

    def state(self) -> GradientState:
        if len(self._flags) == len(self._all):
            all_fresh = self._flags.count() == len(self._all)
        else:  # a Module's have no flags of MXNet's
            all_fresh = all(gradient.fresh for gradient in self._all)
        if not all_fresh:
            return GradientState.MIXED
        if pending := [gradient for gradient in self._all if gradient.pending]:
            here = [gradient for gradient in pending if gradient.summed_over == self._group.ranks]
            return GradientState.SUMMED if len(here) == len(self._all) else GradientState.MIXED
        is_aged = history.traced and any(gradient.age for gradient in self._all)
        has_marks = short_batches.marks_since(self._group.ranks, self.summed_at)
        is_marked = has_marks and any(map(self._marks_since, self._all))
        if is_aged or is_marked or self.last_pass() is not LastPass.CURRENT:
            return GradientState.MIXED
        return GradientState.NEW

    def follows_short_batch(self) -> bool:
        """Whether this sum is for a batch with fewer samples than ranks."""
        return short_batches.is_latest_short(self._group.ranks, self.summed_at)

    def last_pass(self) -> LastPass:
        if len(self._flags):  # A Trainer's gradients are stale once they are applied.
            return LastPass.CURRENT
        return module_passes.last_pass(self._all, self._group.ranks)

    def await_sum(self) -> bool:
        """False if the script has had them summed since its last backward pass."""
        self.refresh()
        unsummed = any(gradient.fresh and not gradient.pending for gradient in self._all)
        return unsummed or not any(gradient.pending for gradient in self._all)

    def all_are(self, state: GradientState) -> tuple[list[Param], list[Param]]:
        """Like `settle`, for when the header has shown that all ranks are in this state."""
        self.due = self.trainable
        return (self.due, []) if state is GradientState.NEW else ([], self.due)

    def settle(self, following: bool) -> tuple[list[Param], list[Param]]:
        """A collective call. Returns the parameters to sum, with each array holding what it should
        add, and those whose sum is there already."""
        own = [[self._claim(g, following) for g in p.state.gradients] for p in self.trainable]
        # Those that this rank has started are new, whatever their state says by now.
        started = {key for bucket in self.dense.started for key in bucket.keys}
        claims = [_NEW if p.key in started else max(c) for p, c in zip(self.trainable, own)]
        best = self._best_claims(claims) if claims else []
        new, summed, surplus = [], [], []
        for param, devices, claim in zip(self.trainable, own, best):
            if claim == _SUMMED:
                summed.append(param)
            elif claim > _SUMMED:
                new.append(param)
                if param.key in started:
                    continue
                for gradient, found in zip(param.state.gradients, devices):
                    if found > _SUMMED:
                        gradient.summed_over = None  # the script may have marked it by hand
                    if gradient.adds and not (following and gradient.summed_over):
                        history.localise([gradient])
                    elif gradient.adds or (found < claim and not self._is_kept(gradient, found)):
                        surplus.append(gradient.array)
                    gradient.fresh = True
        zero(surplus)
        self.due = sorted([*new, *summed], key=lambda param: param.key)
        return new, summed

    def start_early(self, scatter: bool) -> None:
        """Starts those sums that can do without the header."""
        self._start(self._keys, scatter, early=True)

    def sum_dense(self, params: Sequence[Param], scatter: bool, script_reads: bool) -> None:
        """Starts the sums that have not started early. `dense.finish` is still to be called."""
        keys = self._keys if params is self.trainable else frozenset(p.key for p in params)
        self._start(keys, scatter, early=False)
        if not script_reads:
            for gradient in itertools.chain.from_iterable(self._scattered):
                gradient.was_scattered = True
        elif self._scattered:
            self.dense.gather_scattered(self._scattered)
            self._note_sums(self._scattered)
        self.dense.leave_trace()

    def sum_rows(self, params: Sequence[Param]) -> None:
        """Sums the sparse ones of these gradients, and those of all sharded tables. Blocks."""
        sparse = self._sparse
        if params is not self.trainable:
            sparse = list(filter(self._sparse_rows.takes, params))
        if sparse:
            self._sparse_rows.start(sparse)
            self._note_sums([param.state.gradients for param in sparse])
        if self.self_summed:
            self.tables.start(list(filter(self.tables.takes, self.self_summed)))

    def bind(self, summed: Sequence[Param]) -> None:
        """A sharded update reads the buckets, so they get the sums as the script has left them."""
        if summed and self.buckets.sharded:
            keys = {param.key for param in summed}
            for bucket in self.buckets.all:
                if keys.intersection(bucket.keys):
                    bucket.bind(self._keys)

    def use_up(self, ignore_stale: bool) -> list[Param]:
        """Returns the parameters to update, by key, and marks their gradients as used, as MXNet's
        update does. While that is all of them, it is the same list."""
        fresh = [param for param in self.self_summed if param.state.gradients[0].fresh]
        params = self._everything
        if len(self.due) + len(fresh) != len(params):
            params = sorted([*self.due, *fresh], key=lambda param: param.key)
            if not ignore_stale:
                label = next(param.label for param in self._everything if param not in params)
                raise UserWarning(
                    f"Gradient of Parameter `{label}` has not been updated by backward "
                    "since last `step`, on any rank. If the model uses only some of its "
                    "parameters on purpose, call step with ignore_stale_grad=True."
                )
        for param in fresh:
            param.state.gradients[0].fresh = False
        if len(self._flags):
            self._flags.clear()
            for gradient in self._all:
                gradient.pending = False
        else:  # a Module's gradient stays fresh, since it can be applied again
            for gradient in self._all:
                gradient.is_applied = True
        history.has_sums |= self._any_adds
        return params

    def _start(self, keys: frozenset[int], scatter: bool, early: bool) -> None:
        members = self.dense.start(keys, scatter, early)
        if scatter:
            self._scattered += members
        else:
            self._note_sums(members)

    def _best_claims(self, claims: list[int]) -> list[float]:
        has_aged = any(claim > _SUMMED and claim % _MARK for claim in claims)
        found = self._group.sum_numbers([*claims, has_aged], f"{self._name}.fresh", op="Max")
        *best, any_has_aged = found.tolist()
        if any_has_aged:
            everyones = self._group.gather_objects((claims, history.passes_since_sum))
            for place, param in enumerate(self.trainable):
                ages = {
                    rank: (-theirs[place] % _MARK, passes)
                    for rank, (theirs, passes) in zip(self._group.ranks, everyones)
                    if theirs[place] > max(_SUMMED, best[place] - _MARK / 2)
                }
                check_ages(param.label, ages)
        return best

    def _claim(self, gradient: Gradient, following: bool) -> int:
        if not gradient.fresh:
            return _STALE
        if gradient.pending and gradient.summed_over == self._group.ranks:
            return _STALE if following else _SUMMED
        # What a rank wrote before it left join() is a dropped batch, and what it added is not.
        if following and not gradient.adds:
            return _STALE
        return _NEW - gradient.age - _MARK * self._marks_since(gradient)

    def _is_kept(self, gradient: Gradient, claim: int) -> bool:
        return claim > _SUMMED and bool(self._marks_since(gradient)) and gradient.is_rewritten

    def _marks_since(self, gradient: Gradient) -> int:
        ranks = self._group.ranks
        return 0 if gradient.adds else short_batches.marks_since(ranks, gradient.written_at)

    def _note_sums(self, members: Sequence[Sequence[Gradient]]) -> None:
        ranks, keeps = self._group.ranks, self._average or self._group.rank == 0
        for devices in members:
            for gradient in devices:
                gradient.note_sum(ranks, keeps and gradient is devices[0])
        history.has_sums |= self._any_adds
