"""Takes this rank's samples out of a whole array, and joins the ranks' parts into one.

Outside a split call, every rank has the true gradient of each array. Inside, a rank works on its
own samples with their gradient times the number of ranks. So the true gradient of anything that a
split call has used is the *mean* over the ranks, and that stays true if the script has used it
outside too, as with a penalty on a weight, or if the mean is taken twice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm.blocking import gather_unchecked, reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import custom_functions
from kvstore_hvd.mxcompat.operators import uncast
from kvstore_hvd.plans.layout import Span, end_to_end
from kvstore_hvd.split.layout import Layout

# Backward steps run in any order, so their messages need names that are not yet in use again.
_BACKWARD_NAMES = 1 << 14


class Division:
    """How the samples of one call are dealt to the ranks."""

    def __init__(self, group: Group, spans: Sequence[Span]) -> None:
        self._group, self._spans = group, spans
        self.samples, self.span = spans[-1][1], spans[group.rank]
        self.own = self.span[1] - self.span[0]

    def take(self, value: NDArray, axis: int | None, needs_gradient: bool) -> NDArray:
        """This rank's part of an input. With no axis, that is all of it."""
        if axis is None and not needs_gradient:
            return value
        whole = mxcompat.legacy(value)
        with mxcompat.untracked():
            part = whole.detach() if axis is None else self.cut(whole, Layout(axis))
        if needs_gradient:
            name = f"a split call's gradient ({self._group.next_number('split') % _BACKWARD_NAMES})"

            def backward(gradient: NDArray) -> list[NDArray]:
                if axis is None:
                    return [reduce_unchecked(self._group, gradient, name, "mean")]
                return [self._gather(gradient, Layout(axis), name) / self._group.size]

            custom_functions.record([whole], [part], backward)
        return mxcompat.like(part, value)

    def join(self, value: NDArray, layout: Layout) -> NDArray:
        part = mxcompat.legacy(value)
        with mxcompat.untracked():
            whole = self._gather(part, layout, "a split call's output")
        if mx.autograd.is_recording() and dtype_name(part).startswith("float"):
            size = self._group.size
            custom_functions.record(
                [part], [whole], lambda gradient: [self.cut(gradient, layout) * size]
            )
        return mxcompat.like(whole, value)

    def cut(self, whole: NDArray, layout: Layout) -> NDArray:
        if dtype_name(whole) == "bool":  # which few operators take
            return self.cut(whole.astype("uint8"), layout).astype("bool")
        if layout.rows == "one":
            return uncast("slice_axis")(whole, layout.axis, *self.span)
        by_sample = whole.reshape(layout.folded(whole.shape, self.samples))
        part = uncast("slice_axis")(by_sample, 1, *self.span)
        return part.reshape(layout.resized(whole.shape, self.samples, self.own))

    def _gather(self, part: NDArray, layout: Layout, name: str) -> NDArray:
        if dtype_name(part) == "bool":
            return self._gather(part.astype("uint8"), layout, name).astype("bool")
        shape = layout.resized(part.shape, self.own, self.samples) or ()
        before, _, after = layout.folded(part.shape, self.own)
        sizes = [before * (stop - start) * after for start, stop in self._spans]
        # An operator and no view, since the part may be in a layout of oneDNN's.
        flat = uncast("Reshape")(part, shape=(math.prod(part.shape),))
        gathered = gather_unchecked(self._group, flat, sizes, name)
        if before > 1:
            parts = [gathered[slice(*span)].reshape((before, -1)) for span in end_to_end(sizes)]
            gathered = uncast("Concat")(*parts, dim=1)
        return gathered.reshape(shape)
