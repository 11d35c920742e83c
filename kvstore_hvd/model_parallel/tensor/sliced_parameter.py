"""A Parameter that holds one rank's slice, but initialises, loads and saves as the whole tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.job import pickling
from kvstore_hvd.model_parallel import drawing
from kvstore_hvd.model_parallel.functions import join_slices
from kvstore_hvd.mxcompat.parameters import Init, PartialParameter
from kvstore_hvd.params.placement import Placement, place, placement_of, set_whole_shape
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.layout import Span, even_spans


def slices(what: str, length: int, ranks: int, unit: int = 1) -> list[Span]:
    """Each rank's part of `length`, in multiples of `unit`."""
    if length // unit < ranks:
        raise ValueError(
            f"{what} has {length // unit} parts to slice, too few for {ranks} ranks. "
            "Use fewer ranks, or leave it unsliced."
        )
    return [(start * unit, stop * unit) for start, stop in even_spans(length // unit, ranks)]


@dataclass(frozen=True)
class Sliced(Placement):
    """The placement of a tensor that is cut along one axis, in multiples of `unit`."""

    name: str = ""
    axis: int = 0
    unit: int = 1

    @property
    def spans(self) -> list[Span]:
        ranks = self.parts.size if self.parts else 1
        return slices(f"'{self.name}'", self.whole_shape[self.axis], ranks, self.unit)

    def box_of(self, part: int) -> Box:
        start, shape = [0] * len(self.whole_shape), list(self.whole_shape)
        if shape[self.axis]:  # else it is still deferred
            start[self.axis], stop = self.spans[part]
            shape[self.axis] = stop - start[self.axis]
        return Box(tuple(start), tuple(shape))


class SlicedParameter(PartialParameter):
    """One rank's slice of a weight. `shape` is given whole, and afterwards is the slice's."""

    def __init__(
        self, name: str, group: Group, axis: int, shape: Shape, unit: int = 1, **options: Any
    ) -> None:
        super().__init__(name, shape=(0,) * len(shape), allow_deferred_init=True, **options)
        randomness.share_batches(group.ranks)
        self._group, self._axis = group, axis
        place(self, Sliced((0,) * len(shape), parts=group, name=name, axis=axis, unit=unit))
        set_whole_shape(self, shape)
        self._part = pickling.RankGuard(group, f"a slice of '{name}'")

    @property
    def spans(self) -> list[Span]:
        """Each rank's range along the sliced axis."""
        return cast(Sliced, placement_of(self)).spans

    def _set_whole_shape(self, shape: Shape) -> None:
        set_whole_shape(self, shape)

    def _draw_whole(self, init: Init, default_init: Init) -> NDArray:
        """Or only the slice, where the whole is large and the initializer allows it."""
        arguments = self._group, self, init, default_init
        is_worth_it = self._group.size > 1 and drawing.is_large(self)
        part = drawing.draw_part(*arguments) if is_worth_it else None
        return drawing.draw_whole(*arguments) if part is None else part

    def _gather_whole(self, own: NDArray) -> NDArray:
        group = self._group
        handshake.meet(group, "saving a sliced parameter (all ranks that hold a slice must save)")
        whole = join_slices(group, mxcompat.legacy(own), self._axis, self.spans, "save")
        return mxcompat.like(whole, own)

    @mxcompat.untracked()
    def _own_part(self, data: NDArray) -> NDArray:
        if tuple(data.shape) == tuple(self.shape):
            return data
        set_whole_shape(self, data.shape)
        span = self.spans[self._group.rank]
        return mxcompat.like(mx.nd.slice_axis(mxcompat.legacy(data), self._axis, *span), data)
