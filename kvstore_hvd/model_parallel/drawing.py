"""Initialises a rank's part of a weight, with the values that rank 0 would draw for the whole.

Every rank draws all of them, so that later layers draw what they would in one process. A large
weight is drawn in pieces, of which a rank keeps only what it owns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.initializer import Initializer
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.layout import even_spans
from kvstore_hvd.plans.row_shards import copy_shared

LEAST_PIECE = 1 << 22  # elements
_PIECES_IN_A_PART = 16
# mx.nd.random cuts an array into so many runs, and fills each from a generator of its own.
_GENERATORS = 1024


class _Runs(NamedTuple):
    """Runs of the flat weight, which lie end to end in one array. The last may be shorter."""

    starts: Sequence[int]
    run: int
    size: int


def is_large(parameter: Parameter) -> bool:
    return math.prod(placement_of(parameter).whole_shape) > LEAST_PIECE


def draw_whole(group: Group, parameter: Parameter, init: Init, default_init: Init) -> NDArray:
    whole = mx.nd.zeros(placement_of(parameter).whole_shape, mx.cpu(), parameter.dtype)
    _initialize(parameter, whole, init, default_init)
    broadcast_arrays(group, "sliced_weights", [whole], [0])
    return mxcompat.in_gluon_class(whole)


def draw_part(group: Group, parameter: Parameter, init: Init, default_init: Init) -> NDArray | None:
    """None on all ranks, if the initializer needs the whole weight."""
    placement = placement_of(parameter)
    shape, region = placement.whole_shape, placement.box
    source = _by_element(mx.init.create(init), mx.init.create(default_init), shape)
    kinds = group.gather_objects(None if source is None else isinstance(source, Initializer))
    if source is None or len(set(kinds)) > 1:
        return None
    whole, own = Box.whole(shape), HostArray.empty(region.shape, parameter.dtype)
    most = max(LEAST_PIECE, whole.size // (_PIECES_IN_A_PART * group.size))
    interleaved = isinstance(source, Initializer) and not mx.util.is_np_array()
    pieces = list(_pieces(whole.size, most, _GENERATORS if interleaved else 1))
    # One for all, since the allocator may keep what is freed.
    buffer = HostArray.empty((max(piece.size for piece in pieces),), parameter.dtype)
    for piece in pieces:
        drawn = HostArray(buffer.array[: piece.size], buffer.memory[: piece.size])
        if isinstance(source, Initializer):
            _initialize(parameter, drawn.array, source, source)
        else:
            for box, values in _boxes(whole, piece, drawn.memory):
                values[...] = source[box.within(whole)]
        group.broadcast(drawn.array, 0, "a piece of a weight")
        group.wait(drawn.array, "a piece of a weight")
        for box, values in _boxes(whole, piece, drawn.memory):
            copy_shared(box, values, region, own.memory)
    return mxcompat.in_gluon_class(own.array)


def _initialize(parameter: Parameter, array: NDArray, init: Init, default_init: Init) -> None:
    description = mx.init.InitDesc(parameter.name, {"__init__": init})
    with randomness.initializing():
        mx.init.create(default_init)(description, mxcompat.in_gluon_class(array))


def _by_element(
    init: Initializer, default_init: Initializer, shape: Shape
) -> Initializer | np.ndarray | None:
    """The same distribution in a form that ignores the shape, or else the values themselves."""
    kind, settings = type(init), vars(init)
    if type(default_init).__call__ is not Initializer.__call__:  # it has the last word
        return None
    if kind in (mx.init.Uniform, mx.init.Normal):
        return init
    if kind in (mx.init.Xavier, mx.init.MSRAPrelu) and len(shape) == 2:
        fan = {"avg": sum(shape) / 2, "in": shape[1], "out": shape[0]}.get(settings["factor_type"])
        like = {"uniform": mx.init.Uniform, "gaussian": mx.init.Normal}.get(settings["rnd_type"])
        return like(np.sqrt(settings["magnitude"] / fan)) if like and fan else None
    value = {mx.init.Zero: 0, mx.init.One: 1, mx.init.Constant: settings.get("value")}.get(kind)
    if value is None:
        return None
    return np.broadcast_to(value.asnumpy() if isinstance(value, NDArray) else value, shape)


def _pieces(size: int, most: int, generators: int) -> Iterator[_Runs]:
    """Each piece takes the next numbers of every generator, so all end where one draw would."""
    run = -(-size // generators)
    pairs = even_spans(run // 2, -(-size // most))  # normal numbers may come in pairs
    starts = [2 * start for start, _ in pairs]
    for start, stop in zip(starts, [*starts[1:], run]):
        lacking = run * generators - size if stop == run else 0
        length = stop - start
        yield _Runs(range(start, size, run), length, length * generators - lacking)


def _boxes(whole: Box, piece: _Runs, flat: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    offset = 0
    for start in piece.starts:
        for box in whole.cut((start, min(start + piece.run, whole.size))):
            yield box, flat[offset : offset + box.size].reshape(box.shape)
            offset += box.size
