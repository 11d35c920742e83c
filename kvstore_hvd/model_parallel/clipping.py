"""Clipping by the norm that one process would find.

Between `backward` and `step` a rank has only its own part of the gradient, so the Trainer's sum is
taken first, and its step then finds that done. Of a split model a rank has only some elements, so
the squares are added up over the ranks that hold the rest. Gluon's function gets both too.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.step import sum_before_step
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.model_parallel.block import Parameters, by_name
from kvstore_hvd.model_parallel.pipeline.staged_block import StagedBlock, StageParameters
from kvstore_hvd.params import placement
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.stalls import Ranks


def install() -> None:
    @wrap(mx.gluon.utils, "clip_global_norm")
    def clip_arrays(
        original: Method, arrays: Sequence[NDArray], max_norm: float, check_isfinite: bool = True
    ) -> Any:
        """Clips by the norm of all ranks' gradient."""
        with mxcompat.untracked():
            owners = placement.owners_of_gradients(arrays)
            split = list(dict.fromkeys(filter(None, owners)))
            whole = [array for array, owner in zip(arrays, owners) if not owner]
            sum_before_step([*whole, *_gradients(split)])
            if split:
                stages = _stages(split, split)
                norm = _clip(split, whole, stages, max_norm, check_isfinite)
                return norm if check_isfinite else mxcompat.in_gluon_class(mx.nd.array([norm]))
        return original(arrays, max_norm, check_isfinite)


@mxcompat.untracked()
def clip_global_norm(model: Parameters, max_norm: float) -> float:
    """Rescales the gradients of a Block, a Pipeline, or a dict or list of Parameters to a norm
    of at most `max_norm`, and returns the norm that they had. All ranks must call it."""
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm!r}.")
    given = list(dict.fromkeys(by_name(model, "clip_global_norm()").values()))
    parameters, stages = list(filter(mxcompat.grads_of, given)), _stages(model, given)
    sum_before_step(_gradients(parameters))
    return _clip(parameters, [], stages, max_norm, warns=True)


def _clip(
    parameters: list[Parameter],
    whole: list[NDArray],
    stages: Group | None,
    max_norm: float,
    warns: bool,
) -> float:
    """`whole` has further gradients, of which every rank holds all."""
    squares: dict[tuple[Ranks, ...], tuple[list[Group], list[NDArray]]] = {}
    for parameter in parameters:
        place = placement_of(parameter)
        if not (stages and place.copies and place.copies.rank):  # a tied one counts once
            kind = tuple(group.ranks for group in place.holders)
            own = squares.setdefault(kind, (place.holders, []))[1]
            own.append(mxcompat.grads_of(parameter)[0])
    total = 0.0
    for holders, own in squares.values():
        square = _sum_of_squares(own)
        for group in holders:
            square = group.sum_numbers([square], "gradient norm")[0]
        total += square
    if stages:
        total = stages.sum_numbers([total], "gradient norm")[0]
    norm = math.sqrt(total + _sum_of_squares(whole))
    if not math.isfinite(norm):
        if warns:
            warnings.warn("The gradient's norm is not finite, so it was not clipped.", stacklevel=4)
    elif norm > max_norm:
        for gradient in map(mxcompat.legacy, (*_gradients(parameters), *whole)):
            gradient *= max_norm / (norm + 1e-8)
    return norm


def _sum_of_squares(arrays: Iterable[NDArray]) -> float:
    norms = [mxcompat.legacy(array).astype("float32", copy=False).norm() for array in arrays]
    squares = [norm.as_in_context(mx.cpu()).square() for norm in norms]
    return float(mx.nd.add_n(*squares).asscalar()) if squares else 0.0


def _gradients(parameters: Iterable[Parameter]) -> list[NDArray]:
    return [array for parameter in parameters for array in mxcompat.grads_of(parameter)]


def _stages(model: Parameters, given: list[Parameter]) -> Group | None:
    """The ranks of the pipeline that hold the rest. One block of a stage is clipped by itself."""
    if isinstance(model, mx.gluon.Block):
        return None
    model = model.collect_params() if isinstance(model, StagedBlock) else model
    if isinstance(model, StageParameters):
        return model.pipeline
    if not given:
        raise ValueError(
            "clip_global_norm() got no parameters. If a stage of a Pipeline may have none of "
            "those to clip, pass what its collect_params(select) returns."
        )
    return next(filter(None, (placement_of(parameter).pipeline for parameter in given)), None)
