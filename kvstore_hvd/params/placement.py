"""Where a tensor lies among the ranks. A rank's share of it is decided by a Placement's `box_of`;
model_parallel/ has the subclasses that cut a tensor, such as `Sliced`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.row_shards import Region

# On the Parameter itself, so that its copies and pickles stay what they are.
_ATTRIBUTE = "_horovod_placement"
_placed: weakref.WeakSet[Parameter] = weakref.WeakSet()


class WeightPager(Protocol):
    """Has the whole weights that shards have been gathered into."""

    def write_back(self) -> None: ...

    def changing(self) -> contextlib.AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Placement:
    """Which box of a whole tensor this rank holds, and which ranks hold the rest, or copies.

    This class stands for a tensor that is not split. A way to split one is a subclass that
    overrides `box_of`, and is chosen by `place(parameter, Subclass(parts=group))`.
    """

    whole_shape: Shape = ()
    parts: Group | None = None  # each of these ranks holds another box of the tensor
    pipeline: Group | None = None  # each of these holds other layers of the model
    copies: Group | None = None  # those of `pipeline` that hold this same box: a tied weight
    chunks: int = 1  # the number of stages that each rank of `pipeline` holds
    shards: Group | None = None  # each of these keeps a shard of that box, by `shard_parameters`
    pager: WeightPager | None = None  # goes with `shards`

    # True for a tensor that is divided among the very ranks that a Trainer sums over. Its own layer
    # brings each rank the summed gradient of its part, so the Trainer only updates that part.
    sums_itself: ClassVar[bool] = False

    def __post_init__(self) -> None:
        """A script may size a layer by NumPy's integers, which a checkpoint's JSON cannot hold."""
        object.__setattr__(self, "whole_shape", tuple(map(int, self.whole_shape)))

    def box_of(self, part: int) -> Region:
        """What the rank with that number in `parts` holds."""
        return Box.whole(self.whole_shape)

    @property
    def part(self) -> int:
        return self.parts.rank if self.parts else 0

    @property
    def box(self) -> Region:
        """What this rank's arrays hold."""
        box = self.box_of(self.part)
        if self.shards and isinstance(box, Box):
            return box.shard(self.shards.size, self.shards.rank)
        return box

    @property
    def holders(self) -> list[Group]:
        """A sum over the whole tensor is the ranks' own sums, added up over each of these."""
        sharded = self.shards and self.box != self.box_of(self.part)
        return [g for g in (self.shards if sharded else None, self.parts) if g and g.size > 1]

    @property
    def sharded_over(self) -> Group | None:
        """The data-parallel ranks, if the gradient arrives summed over them."""
        return self.parts if self.sums_itself else self.shards

    @property
    def is_split(self) -> bool:
        return self.parts is not None and self.parts.size > 1

    def check_summed_over(self, group: Group) -> None:
        """Only ranks that hold the same box of the same tensor may sum its gradient."""
        if self.sharded_over and self.sharded_over.ranks != group.ranks:
            raise ValueError(
                f"A parameter is sharded over ranks {list(self.sharded_over.ranks)}, and the "
                f"Trainer's store has ranks {list(group.ranks)}. Give both the same store."
            )
        for others in (None if self.sums_itself else self.parts, self.pipeline):
            if others and len(set(others.ranks) & set(group.ranks)) > 1:
                raise ValueError(
                    f"Ranks {list(others.ranks)} hold different parts of the model, so they must "
                    "not sum their gradients. Give the Trainer kvstore=mesh.data."
                )


def placement_of(parameter: Parameter) -> Placement:
    placement: Placement = vars(parameter).get(_ATTRIBUTE, Placement())
    if placement.parts:
        return placement
    return replace(placement, whole_shape=tuple(parameter.shape or ()))


def place(parameter: Parameter, placement: Placement) -> None:
    setattr(parameter, _ATTRIBUTE, placement)
    _placed.add(parameter)


def owners_of_gradients(arrays: Iterable[NDArray]) -> list[Parameter | None]:
    """For each gradient of a split model, its parameter. What `grad()` gives in place of a
    gradient that this rank lacks has that as its attribute `gradient_of`."""
    by_storage = {
        mxcompat.storage_id(array.handle): parameter
        for parameter in list(_placed)
        for array in mxcompat.grads_of(parameter)
    }
    return [
        getattr(array, "gradient_of", None) or by_storage.get(mxcompat.storage_id(array.handle))
        for array in arrays
    ]


def set_whole_shape(parameter: Parameter, shape: Shape) -> None:
    """Completes a deferred shape. 0 stands for a length that is still not known."""
    placement = placement_of(parameter)
    if placement.parts:
        shape, known = tuple(max(length, 0) for length in shape), placement.whole_shape
        if len(shape) != len(known) or any(old not in (0, new) for old, new in zip(known, shape)):
            raise ValueError(f"'{parameter.name}' has the whole shape {known}, not {shape}.")
        placement = replace(placement, whole_shape=shape)
        place(parameter, placement)
        shape = placement.box_of(placement.part).shape
    parameter.shape = shape


def split_over(placements: Iterable[Placement]) -> Group | None:
    """The ranks that share a batch, and among which some of these tensors are sliced."""
    return next((one.parts for one in placements if one.is_split and not one.sums_itself), None)


def name_share(placements: list[Placement]) -> str:
    """Which part of a model this rank holds, as states files record it. Empty for the whole."""
    pipeline = next((p.pipeline for p in placements if p.pipeline and p.pipeline.size > 1), None)
    shards = next((g for p in placements if (g := p.sharded_over) and g.size > 1), None)
    chunks = max((p.chunks for p in placements), default=1)
    stage = "stage" if chunks == 1 else f"the {chunks} stages of rank"
    groups = {stage: pipeline, "slice": split_over(placements), "shard": shards}
    return ", ".join(f"{kind} {g.rank} of {g.size}" for kind, g in groups.items() if g)
