"""Runs a forward pass a second time, so that its activations need not be kept meanwhile.

The second pass must compute what the first did, and must change nothing. But a pass draws random
numbers, and may update running statistics or a block's attributes. So all of those are noted
before the first pass, put back for the second, and afterwards set to what they had become.

    recomputation = Recomputation(blocks)
    with autograd.record():
        outputs = run(inputs)      # drop this graph, if recomputation.is_possible()
    ...
    with recomputation.again(), autograd.record():
        outputs = run(inputs)
    autograd.backward(outputs, gradients)

The first pass is recorded too, since a block or an operator may act otherwise when it is not. The
backward pass comes after `again`, since on a CPU it is there that BatchNorm updates its statistics.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat, randomness
from kvstore_hvd.mxcompat import dropout
from kvstore_hvd.mxcompat.blocks import attributes, descendants
from kvstore_hvd.randomness import held

Undo = Callable[[], object]


class Recomputation:
    """Made just before the first pass through `blocks`."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = [inner for block in blocks for inner in descendants(block).values()]
        parameters = {p: None for block in self._blocks for p in mxcompat.own_parameters(block)}
        self._deferred = list(filter(mxcompat.deferred_init, parameters))
        self._statistics = [p for p in parameters if not mxcompat.is_differentiable(p)]
        arrays = [array for p in parameters for array in mxcompat.data_of(p)]
        if any(devices.is_gpu(mxcompat.legacy(array).context) for array in arrays):
            dropout.avoid_cudnn()
            dropout.refuse_recurrent(self._blocks, "Recomputation")
        self._before = self._note_state()
        self._noise = randomness.Snapshot()

    def is_possible(self) -> bool:
        """Ask after the first pass. One that has initialized a parameter cannot be repeated."""
        return all(map(mxcompat.deferred_init, self._deferred))

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """A pass inside equals the first, and leaves no trace."""
        now = self._note_state()
        _put_back(self._before)
        try:
            with self._noise.again():
                yield
        finally:
            _put_back(now)

    @mxcompat.untracked()
    def _note_state(self) -> list[Undo]:
        notes = [_note(array) for p in self._statistics for array in mxcompat.data_of(p)]
        for block in self._blocks:
            found = attributes(block)
            notes.append(functools.partial(_set_attributes, block, found))
            notes += map(_note, found.values())
        return [undo for undo in notes if undo]


@mxcompat.untracked()
def _put_back(notes: Sequence[Undo]) -> None:
    for undo in notes:
        undo()


def _set_attributes(block: Block, values: dict[str, Any]) -> None:
    for name in attributes(block).keys() - values.keys():
        del vars(block)[name]
    vars(block).update(values)


def _note(value: object) -> Undo | None:
    """How to undo the changes that are made to `value` in place from now on."""
    if isinstance(value, NDArray) and value.stype == "default" and value.size:
        array = mxcompat.legacy(value).detach()
        return functools.partial(array.copy().copyto, array)
    if isinstance(value, list):
        return functools.partial(value.__setitem__, slice(None), value.copy())
    if isinstance(value, dict):
        return functools.partial(_refill, value, value.copy())
    if held.is_generator(value):
        return functools.partial(held.set_state, value, held.state_of(value))
    return None


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(items)
