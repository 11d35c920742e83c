"""The tensors that one rank offers to a save."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Callable

import numpy as np
from mxnet.gluon import Parameter

from kvstore_hvd.checkpoint.folder import CHUNK, TensorPart
from kvstore_hvd.checkpoint.trees import Array
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.plans.row_shards import Region, RowShard


class TensorParts:
    """Collects them by name. Their values are read later, one at a time."""

    def __init__(self) -> None:
        self.by_name: dict[str, TensorPart] = {}

    def add_whole(self, name: str, array: Array) -> str:
        return self._add(name, array.shape, Box.whole(array.shape).cut((0, array.size)), array)

    def add_slice(self, name: str, parameter: Parameter, array: Array, span: Span | None) -> str:
        """For an array with an element for each of the parameter's own, or for a span of those."""
        placement = placement_of(parameter)
        boxes = placement.box.cut(span or (0, placement.box.size))
        return self._add(name, placement.whole_shape, boxes, array)

    def numbered(self, prefix: str) -> Callable[[Array], str]:
        numbers = itertools.count()
        return lambda array: self.add_whole(f"{prefix}/{next(numbers)}", array)

    def _add(self, name: str, shape: Shape, boxes: Sequence[Region], array: Array) -> str:
        def values() -> Iterator[np.ndarray]:
            if isinstance(array, np.ndarray):
                yield array.copy()  # a save in the background outlasts its caller
            elif isinstance(boxes[0], RowShard):
                step = CHUNK * len(array) // array.size + 1
                yield from (array[n : n + step].asnumpy() for n in range(0, len(array), step))
            else:
                yield array.asnumpy()

        self.by_name[name] = TensorPart(tuple(shape), np.dtype(array.dtype).name, boxes, values)
        return name
