"""Knows what each gradient array holds, so that every backward pass counts exactly once.

An array holds either this rank's own part of the gradient, or the sum over all ranks. In one
process there is no such difference, so scripts go on from a sum in every way:

- They add to it, with grad_req="add". All ranks but one then have to start from zero.
- They overwrite it, but perhaps on some ranks only, in a branch. The others then add nothing.
- They drop a batch, and a branch keeps that batch's gradient on the ranks that skip it next time.

The usual loop does none of this, and pays one check before each backward pass.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.autograd import has_fresh_grad, set_fresh_grad
from kvstore_hvd.native.packing import FreshFlags
from kvstore_hvd.params.rows import no_rows
from kvstore_hvd.plans.stalls import Ranks


class Lineage:
    """A series of backward passes, each of which overwrote gradients of the one before."""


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
        self.lineage: Lineage | None = None
        self.later_passes = 0  # of its lineage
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
    def depth(self) -> int:
        """How many later passes on this rank have taken the place of the one that wrote it."""
        return 0 if self.adds or not history.traced or not self.lineage else self.later_passes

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
        self.passes = 0
        self.traced = False  # whether the last pass's gradients were looked up
        self.has_sums = False  # whether a sum may be waiting for its update, or for more terms
        self.has_frozen_input = False  # among the inputs of the next pass
        self.has_open_pass = False  # a recorded pass has read weights, and awaits its backward pass
        self.has_shown_gradients = False  # to the script, which may look at them at any time
        # Inside join() any rank may leave, so each keeps a copy of the sum that it would add to.
        self.setting_aside: set[Ranks] = set()

    @mxcompat.untracked()
    def _trace(self, heads: Sequence[Any]) -> None:
        try:
            names = {name for head in heads for name in mxcompat.graph_variables(head)}
        except mx.MXNetError:  # the backward pass is about to say why
            return
        gradients = list(self.gradients.values())
        for g in gradients:
            if not g.fresh:  # an update has used it, and later passes may belong to another series
                g.lineage = None
        if not self.traced:
            untraced = Lineage()
            for g in gradients:
                if g.summed_at == self.passes or (g.fresh and not g.pending):
                    g.lineage, g.later_passes = untraced, 0
        written = [gradient for gradient in gradients if gradient.variable in names]
        # The series that this pass continues are one from here on.
        continued, series = {g.lineage for g in written if not g.adds}, Lineage()
        for g in gradients:
            if g.lineage and g.lineage in continued:
                g.lineage, g.later_passes = series, g.later_passes + 1
        for g in written:
            g.lineage, g.later_passes = series, 0
        self.before_writing(written)
        self.has_sums = any(g.summed_over and (g.adds or g.pending) for g in gradients)

    def before_backward(self, heads: Iterable[int]) -> None:
        fresh = [flags(owner).count() for owner, flags in list(self.watched.items())]
        tracing = self.has_sums or self.has_frozen_input or any(fresh)
        if tracing and self.gradients:
            self._trace([ctypes.c_void_p(head) for head in heads])
        self.traced, self.has_frozen_input, self.has_open_pass = tracing, False, False
        self.passes += 1

    def before_writing(self, gradients: Sequence[Gradient]) -> None:
        # Beside a frozen weight, oneDNN marks a bias's gradient as fresh but leaves it as it is.
        unwritten = self.has_frozen_input
        self.localise([g for g in gradients if g.adds or (unwritten and g.is_vector)])
        for gradient in gradients:
            gradient.summed_over, gradient.pending, gradient.is_applied = None, False, False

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
        keys = (mxcompat.storage_id(ctypes.c_void_p(handle)) for handle in handles)
        return (
            [found for key in keys if (found := self.gradients.get(key))] if self.gradients else []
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
