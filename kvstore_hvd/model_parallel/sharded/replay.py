"""What it takes for a block's second forward pass to be the same as its first."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import random
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat import generators as seeds
from kvstore_hvd.mxcompat.autograd import needs_gradient
from kvstore_hvd.mxcompat.blocks import has_hooks, own_attributes
from kvstore_hvd.optim.state import arrays_of

Result = TypeVar("Result")


def can_repeat(blocks: Sequence[Block]) -> bool:
    """Not if they give or take arrays by other ways than arguments and results, or may do so."""
    if any(has_hooks(b) or isinstance(b, mx.gluon.rnn.RecurrentCell) for b in blocks):
        return False
    held = arrays_of([own_attributes(block) for block in blocks])
    return not any(map(needs_gradient, held))


class Attributes:
    """Finds what a forward pass leaves in its blocks, such as a count or an extra loss."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._fields = [(block, own_attributes(block)) for block in blocks]
        values = (value for _, fields in self._fields for value in fields.values())
        self._contents = [(v, copy.copy(v)) for v in values if isinstance(v, (list, dict))]

    def have_changed(self) -> bool:
        pairs = [(own_attributes(block), fields) for block, fields in self._fields]
        return not all(_same(now, before) for now, before in (*pairs, *self._contents))

    def restore(self) -> None:
        for block, fields in self._fields:
            for name in own_attributes(block).keys() - fields.keys():
                del vars(block)[name]
            vars(block).update(fields)
        for container, before in self._contents:
            container.clear()
            container.extend(before) if isinstance(container, list) else container.update(before)


class Replay:
    """Made just before a unit's first pass. `fixed` are its parameters that have no gradient."""

    def __init__(self, fixed: Sequence[Parameter], is_random: bool) -> None:
        # The pass itself may change these, as BatchNorm does.
        running = [p for p in fixed if not mxcompat.is_differentiable(p)]
        self._arrays = [mxcompat.legacy(array) for p in running for array in mxcompat.data_of(p)]
        self._before = self._copies(), (np.random.get_state(), random.getstate())
        # MXNet cannot save its generator's state, so a pass that draws from it gets a seed.
        with mxcompat.untracked():
            self._seed = int(mx.nd.random.randint(1, 2**31 - 1).asscalar()) if is_random else 0

    def first(self, run: Callable[[], Result]) -> tuple[Result, bool]:
        """Runs on the units' thread. Also says whether it has drawn without a seed of its own."""
        untouched = _first_draws(mx.current_context())
        seeds.seed(self._seed)
        return run(), not self._seed and _draws() != untouched

    def undo(self) -> None:
        self._set(*self._before)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Runs on the units' thread, and leaves no trace."""
        now = self._copies(), (np.random.get_state(), random.getstate())
        self.undo()
        if self._seed:
            seeds.seed(self._seed)
        try:
            yield
        finally:
            self._set(*now)

    @mxcompat.untracked()
    def _copies(self) -> list[mx.nd.NDArray]:
        return [array.copy() for array in self._arrays]

    @mxcompat.untracked()
    def _set(self, values: list[mx.nd.NDArray], generators: tuple[Any, Any]) -> None:
        for value, array in zip(values, self._arrays):
            value.copyto(array)
        np.random.set_state(generators[0])
        random.setstate(generators[1])


def _draws() -> list[list[float]]:
    """MXNet has two kinds of generator."""
    found = mx.nd.random.uniform(shape=4), mx.nd.random.shuffle(mx.nd.arange(16))
    return [array.asnumpy().tolist() for array in found]


@functools.cache
def _first_draws(_context: mx.Context) -> list[list[float]]:
    seeds.seed(0)
    return _draws()


def _same(now: list[object] | dict[str, object], before: list[object] | dict[str, object]) -> bool:
    found = [list(one.values()) if isinstance(one, dict) else one for one in (now, before)]
    return len(now) == len(before) and all(map(operator.is_, *found))
