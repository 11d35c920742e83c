"""Knows what each gradient array holds, so that every backward pass counts exactly once.

An array holds either this rank's own part of the gradient, or the sum over all ranks. In one
process there is no such difference, so scripts go on from a sum in every way:

- They add to it, with grad_req="add". All ranks but one then have to start from zero.
- They overwrite it, but perhaps on some ranks only, in a branch. The others then add nothing.
- They drop a batch, and a branch keeps that batch's gradient on the ranks that skip it next time.

The usual loop does none of this, and pays one check before each backward pass. Only if that finds
a gradient that no update has used, we ask MXNet's tape which gradients the pass will write.

For dropped batches, each gradient has an *age*. Say that two ranks drop batch 1, in which both
took the branch, and that in batch 2 only rank 0 takes it:

              trunk         branch
    rank 0    batch 2       batch 2, age 0
    rank 1    batch 2       batch 1, age 1

One process would have only batch 2 in the branch, so a step sums only the youngest gradients. A
gradient ages when a pass overwrites others of its `Series`, and not by the pass of a separate head
or model. Ages count back from each rank's last pass, so they name the same batch only on ranks
that have made as many passes. `check_ages` refuses the rest.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.autograd import has_fresh_grad, set_fresh_grad
from kvstore_hvd.native.packing import FreshFlags, count_writes
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.rows import no_rows
from kvstore_hvd.plans.stalls import Ranks


class Series:
    """Some backward passes, each of which overwrote a gradient of the ones before."""


class Gradient:
    """One device's gradient of a parameter."""

    def __init__(self, array: NDArray, adds: bool, marked: NDArray | None) -> None:
        """`marked` is the weight that bears autograd's fresh flag; a Module's has none."""
        self.array, self.adds, self.marked = array, adds, marked
        self.summed_over: Ranks | None = None  # None while it is this rank's own part
        self.keeps_sum = False  # whether this is the copy of the sum that further passes add to
        self.pending = False  # the sum awaits its update
        self.was_scattered = False  # the last sum has reached only the optimizer
        self.set_aside: NDArray | None = None  # see `setting_aside`
        self.is_vector = array.ndim == 1
        self._offered = False
        self.is_applied = False  # a Module's stays fresh after its update, so this tells
        self.traced_at = 0  # by the clock of short_batches.py
        self.writes_at_mark: tuple[int, int] | None = None  # its `written_at`, and their number
        self.series: Series | None = None  # that of the pass that wrote it
        self.later_passes = 0  # in its series
        self.summed_at = -1
        history.gradients[mxcompat.storage_id(array.handle)] = self

    @property
    def fresh(self) -> bool:
        """Written, and not yet used by an update."""
        return self._offered if self.marked is None else has_fresh_grad(self.marked)

    @fresh.setter
    def fresh(self, value: bool) -> None:
        if self.marked is None:
            self._offered = value
        else:
            set_fresh_grad(self.marked, value)

    @property
    def awaits_update(self) -> bool:
        return self.fresh and not self.is_applied

    @property
    def is_unused(self) -> bool:
        """Whether a pass would overwrite it, and no sum or update has taken what it holds."""
        return not (self.adds or self.pending or self.is_applied)

    @property
    def age(self) -> int:
        """How many later passes on this rank have taken the place of the one that wrote it."""
        if self.adds or not (history.traced and self.series):
            return 0
        return self.later_passes

    @property
    def written_at(self) -> int:
        """For a fresh one. If the last pass was not traced, nothing was fresh before it."""
        return self.traced_at if history.traced or self.marked is None else history.passed_at

    @property
    def is_rewritten(self) -> bool:
        """Whether the script has written it since a mark, as with a sum that it keeps by hand."""
        noted = self.writes_at_mark
        return bool(noted and noted[0] == self.written_at and noted[1] != count_writes(self.array))

    @functools.cached_property
    def variable(self) -> str | None:
        return None if self.marked is None else mxcompat.graph_variables(self.marked.handle)[0]

    def note_sum(self, ranks: Ranks, keeps: bool) -> None:
        self.summed_over, self.keeps_sum, self.pending = ranks, keeps, True
        self.summed_at, self.was_scattered = history.passes, False

    def succeed(self, old: Gradient) -> None:
        """A cast keeps the values."""
        self.summed_over, self.keeps_sum = old.summed_over, old.keeps_sum
        history.has_sums |= self.adds


class History:
    """The backward passes of this process, as far as they concern parameters that we train."""

    def __init__(self) -> None:
        self.gradients: weakref.WeakValueDictionary[Any, Gradient] = weakref.WeakValueDictionary()
        # For each Trainer, what gives the fresh flags of its weights as they are now.
        self.watched: weakref.WeakKeyDictionary[Any, Callable[[Any], FreshFlags]]
        self.watched = weakref.WeakKeyDictionary()
        self.passes = self.passed_at = 0
        self.passes_since_sum = 0  # by any Trainer; only those that write a gradient of ours
        self.traced = False  # whether the last pass's gradients were looked up
        self.has_sums = False  # whether a sum may be waiting for its update, or for more terms
        self.has_frozen_input = False  # among the inputs of the next pass
        self.has_open_pass = False  # a recorded pass has read weights, and awaits its backward pass
        self.has_shown_gradients = False  # to the script, which may look at them at any time
        # For these groups `localise` sets the sum aside; data_parallel/join.py says why.
        self.setting_aside: set[Ranks] = set()

    @mxcompat.untracked()
    def _trace(self, heads: Sequence[Any]) -> None:
        try:
            names = {name for head in heads for name in mxcompat.graph_variables(head)}
        except mx.MXNetError:  # the backward pass is about to say why
            return
        gradients = list(self.gradients.values())
        written = [gradient for gradient in gradients if gradient.variable in names]
        self._count_pass(gradients, written)
        self.before_writing(written)
        self.has_sums = any(g.summed_over and (g.adds or g.pending) for g in gradients)

    def _count_pass(self, gradients: Sequence[Gradient], written: Sequence[Gradient]) -> None:
        for g in gradients:
            if not g.fresh:  # an update has used it, and later passes may belong to another series
                g.series = None
        if not self.traced:  # nothing was waiting then, so all that is new is the last pass's
            last = Series()
            for g in gradients:
                if g.summed_at == self.passes or (g.fresh and not g.pending):
                    g.series, g.later_passes, g.traced_at = last, 0, self.passed_at
        if not any(g.fresh for g in gradients):
            self.passes_since_sum = 0
        if written:
            self.passes_since_sum += 1
        # The series that this pass continues are one from here on.
        continued, merged = {g.series for g in written if not g.adds}, Series()
        for g in gradients:
            if g.series and g.series in continued:
                g.series, g.later_passes = merged, g.later_passes + 1
        for g in written:
            g.series, g.later_passes = merged, 0

    def before_backward(self, heads: Iterable[int]) -> None:
        fresh = [flags(owner).count() for owner, flags in list(self.watched.items())]
        tracing = self.has_sums or self.has_frozen_input or any(fresh)
        if tracing and self.gradients:
            self._trace([ctypes.c_void_p(head) for head in heads])
        self.traced, self.has_frozen_input, self.has_open_pass = tracing, False, False
        self.passes, self.passed_at = self.passes + 1, short_batches.now()
        if not tracing:  # no gradient was waiting, so no earlier pass matters
            self.passes_since_sum = 1

    def after_mark(self) -> None:
        """For each one of short_batches.py."""
        for gradient in list(self.gradients.values()):
            is_waiting = (gradient.marked is None or gradient.fresh) and gradient.is_unused
            noted, time = gradient.writes_at_mark, gradient.written_at
            if is_waiting and not (noted and noted[0] == time):
                gradient.writes_at_mark = time, count_writes(gradient.array)

    def before_writing(self, gradients: Sequence[Gradient]) -> None:
        # Beside a frozen weight, oneDNN marks a bias's gradient as fresh but leaves it as it is.
        unwritten = self.has_frozen_input
        self.localise([g for g in gradients if g.adds or (unwritten and g.is_vector)])
        now = short_batches.now()
        for gradient in gradients:
            gradient.summed_over, gradient.pending, gradient.is_applied = None, False, False
            gradient.traced_at = now

    def localise(self, gradients: Iterable[Gradient]) -> None:
        """Turns sums into own parts that add up to the same."""
        surplus = []
        for gradient in gradients:
            if gradient.summed_over is not None:
                aside = gradient.adds and gradient.summed_over in self.setting_aside
                if aside:
                    gradient.set_aside = gradient.array.copy()
                if aside or not gradient.keeps_sum:
                    surplus.append(gradient.array)
                gradient.summed_over = None
        zero(surplus)

    def note_scripts_sum(self, ranks: Ranks, keeps: bool, gradients: Sequence[Gradient]) -> None:
        """The script has summed these by itself, so a step must not sum them again."""
        for gradient in gradients:
            gradient.note_sum(ranks, keeps)
            self.has_sums = True

    def find(self, arrays: Iterable[NDArray | None]) -> list[Gradient]:
        return self.find_handles(array.handle.value for array in arrays if array is not None)

    def find_handles(self, handles: Iterable[int | None]) -> list[Gradient]:
        if not self.gradients:
            return []
        keys = (mxcompat.storage_id(ctypes.c_void_p(handle)) for handle in handles)
        return [found for key in keys if (found := self.gradients.get(key))]


def check_ages(label: str, found: Mapping[int, Sequence[float]]) -> None:
    """`found` has, for each rank with a new gradient of one parameter, that gradient's age and the
    rank's `passes_since_sum`."""
    counts = {rank: int(count) for rank, (_, count) in found.items()}
    if len(set(counts.values())) > 1 and any(age for age, _ in found.values()):
        history.passes_since_sum = 0  # the script may go on with another batch
        made = ", ".join(f"{count} on rank {rank}" for rank, count in counts.items())
        raise RuntimeError(
            f"Some rank's gradient of '{label}' is from a batch that it has dropped, and the ranks "
            f"have made different numbers of backward passes since the last step ({made}). So it "
            "is unclear which of their gradients belong together. Make the same number of passes "
            "on all ranks, and use autograd.grad for a pass that is not for training."
        )


def zero(arrays: Iterable[NDArray]) -> None:
    alike: dict[Any, list[NDArray]] = {}
    for array in arrays:
        if array.stype != "default":
            no_rows(array).copyto(array)
        elif array.size:
            alike.setdefault((array.context, array.dtype), []).append(array)
    for members in alike.values():
        mx.nd.reset_arrays(*members, num_arrays=len(members))


history = History()
