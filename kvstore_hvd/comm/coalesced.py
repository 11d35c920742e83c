"""Broadcasts many arrays in a few messages, through a small ring of buffers.

Weights never go to Horovod directly: after an inference pass they may be in an MKLDNN layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import byte_size, dtype_name
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.layout import end_to_end, fill_buckets

# Enough for packing, sending and unpacking to overlap.
_RING_DEPTH = 4


def ring(needs: Sequence[tuple[int, mx.Context, str]]) -> list[NDArray]:
    """A flat buffer for each (length, context, dtype). They share memory in turn, and MXNet
    orders their uses, so that a few buffers serve a model of any size."""
    turns = [(index % _RING_DEPTH, *need[1:]) for index, need in enumerate(needs)]
    lengths: dict[tuple[int, mx.Context, str], int] = {}
    for turn, need in zip(turns, needs):
        lengths[turn] = max(need[0], lengths.get(turn, 0))
    memory = {turn: mx.nd.zeros(length, *turn[1:]) for turn, length in lengths.items()}
    # A new handle each, even for a whole buffer: Horovod reshapes the handles of its outputs.
    return [memory[turn][: need[0]].reshape(-1) for turn, need in zip(turns, needs)]


class CoalescedBroadcast:
    """The buckets in which arrays like `models` travel, each from its own root."""

    def __init__(
        self, group: Group, name: str, models: Sequence[NDArray], roots: Sequence[int], limit: int
    ) -> None:
        self._group, self._name, self._roots = group, name, roots
        kinds = [(root, _wire_dtype(model)) for root, model in zip(roots, models)]
        self._contents = fill_buckets([byte_size(model) for model in models], kinds, limit)
        shapes = [[models[index].shape for index in indices] for indices in self._contents]
        sizes = [[math.prod(shape) for shape in bucket] for bucket in shapes]
        firsts = [models[indices[0]] for indices in self._contents]
        self._flats = ring([(sum(s), m.context, _wire_dtype(m)) for s, m in zip(sizes, firsts)])
        self._views = [
            [flat[slice(*span)].reshape(shape) for span, shape in zip(end_to_end(lengths), bucket)]
            for flat, lengths, bucket in zip(self._flats, sizes, shapes)
        ]

    def send(self, arrays: Sequence[NDArray | None]) -> None:
        """Overwrites each array with its root's, asynchronously. None leaves one out."""
        for number, (indices, views) in enumerate(zip(self._contents, self._views)):
            pairs = [(arrays[i], view) for i, view in zip(indices, views)]
            wanted = [(array, view) for array, view in pairs if array is not None]
            if not wanted:
                continue
            root = self._roots[indices[0]]
            if root == self._group.rank:
                for array, view in wanted:
                    array.copyto(view)
            self._group.broadcast(self._flats[number], root, f"{self._name}{number}")
            if root != self._group.rank:
                for array, view in wanted:
                    view.copyto(array)

    def wait(self) -> None:
        for flat in self._flats:
            self._group.wait(flat, self._name)


def broadcast_arrays(
    group: Group, name: str, arrays: Sequence[NDArray], roots: Sequence[int], limit: int = 4 << 20
) -> None:
    """Overwrites each array with its root's. Blocks."""
    if group.size > 1:
        kept = [index for index, array in enumerate(arrays) if array.size]
        filled = [arrays[index] for index in kept]
        broadcast = CoalescedBroadcast(group, name, filled, [roots[index] for index in kept], limit)
        broadcast.send(filled)
        broadcast.wait()


def _wire_dtype(array: NDArray) -> str:
    return "uint8" if dtype_name(array) == "bool" else dtype_name(array)
