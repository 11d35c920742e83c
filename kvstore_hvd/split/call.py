"""One call of a block or a graph: its inputs, and the arrays that it gives or leaves behind."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.mxcompat.autograd import needs_gradient
from kvstore_hvd.reach import Reach, is_mxnets, setting_of
from kvstore_hvd.split import lockstep, values
from kvstore_hvd.split.operators import Trace


class Call:
    """`function(*arguments)`, which may be run on other arrays, and undone."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        owner: object,
        weights: Sequence[NDArray] | None = None,
    ) -> None:
        """`owner` is the block or the executor. Without `weights`, they are found in its reach."""
        self.name, self.owner = name, owner
        self._function, self._arguments = function, arguments
        leaves = values.leaves(arguments)
        arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, NDArray)}
        self.inputs: list[NDArray] = list(arrays.values())
        self.shapes = [array.shape for array in self.inputs]
        self.reach = Reach([*([owner] if weights is None else weights), arguments])
        self.held = [array for array in self.reach.arrays if id(array) not in arrays]
        self._other_arguments = [leaf for leaf in leaves if not isinstance(leaf, NDArray)]

    @functools.cached_property
    def needs_gradients(self) -> list[bool]:
        return [needs_gradient(mxcompat.legacy(array)) for array in self.inputs]

    @functools.cached_property
    def weights(self) -> list[NDArray]:
        """With them, all other arrays that the call may read besides its inputs."""
        own = [array for one in self.reach.parameters for array in mxcompat.data_of(one)]
        return [*own, *self.held]

    @property
    def context(self) -> mx.Context:
        return mxcompat.legacy(self.inputs[0]).context

    @property
    def structure(self) -> Hashable:
        """Calls that agree in this are likely to have their samples on the same axes."""
        return tuple((array.ndim, dtype_name(array)) for array in self.inputs)

    @property
    def signature(self) -> Hashable:
        """Calls that differ in this need a trial each. An axis of length 1 can be broadcast or
        squeezed, and so may behave unlike any other."""
        return (
            self.structure,
            tuple(tuple(min(length, 2) for length in shape) for shape in self.shapes),
            (mx.autograd.is_training(), mx.autograd.is_recording(), *self.needs_gradients),
            tuple(map(setting_of, self._other_arguments)),
            tuple(self.reach.settings),
        )

    def has_list_of(self, samples: int) -> bool:
        """Whether an argument may have an item for each sample, which a part would misread."""
        lists = [one for one in self._arguments if isinstance(one, list) and len(one) == samples]
        return any(not isinstance(one[0], NDArray) for one in lists) or any(
            samples in one.shape for one in self._other_arguments if isinstance(one, np.ndarray)
        )

    def suspects(self) -> list[str]:
        """The classes of the blocks inside that are not MXNet's own."""
        inner: list[Block] = self.reach.blocks[1:]
        return list(dict.fromkeys(type(block).__name__ for block in inner if not is_mxnets(block)))

    def run(self, inputs: Sequence[NDArray], trace: Trace) -> Results:
        by_id = dict(zip(map(id, self.inputs), inputs))
        arguments = values.replaced(self._arguments, lambda leaf: by_id.get(id(leaf), leaf))
        given = values.leaves(arguments)
        with lockstep.alone(), trace.following():
            returned = self._function(*arguments)
        if list(map(id, values.leaves(arguments))) != list(map(id, given)):
            raise trace.refuse("changes a list or an object among its arguments")
        return Results(returned, self.reach)


class Results:
    """What a run has returned, and what it has put in any place within its reach."""

    def __init__(self, returned: Any, reach: Reach) -> None:
        self._returned, self._known = returned, reach.seen
        self._changes = [(place, found) for place in reach.places if (found := place.changes())]
        leaves = values.leaves(returned, self._known)
        self.plain = [leaf for leaf in leaves if not isinstance(leaf, NDArray)]
        leaves += values.leaves([found for _, found in self._changes], self._known)
        new = (leaf for leaf in leaves if isinstance(leaf, NDArray) and id(leaf) not in self._known)
        self.arrays: list[NDArray] = list({id(array): array for array in new}.values())

    def deliver(self, wholes: Mapping[int, NDArray]) -> Any:
        """Replaces arrays, given by their ids, wherever they are. Returns the call's value."""

        def whole(leaf: Any) -> Any:
            return wholes.get(id(leaf), leaf)

        for place, found in self._changes:
            for key, value in found.items():
                place.write(key, values.replaced(value, whole, self._known))
        return values.replaced(self._returned, whole, self._known)
