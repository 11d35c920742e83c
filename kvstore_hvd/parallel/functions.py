"""Collectives that autograd can differentiate.

An array is either *shared* (the same on all ranks, as is its gradient) or a rank's *own*:

                   forward                  backward
    share          shared, unchanged        sums the ranks' own gradients
    add_parts      sums own arrays          unchanged
    allreduce      sums own arrays          sums own gradients
    gather         joins own slices         keeps this rank's slice
    scatter        keeps this rank's slice  joins own slices
"""

from __future__ import annotations

from typing import Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import compat
from kvstore_hvd.comm.collectives import gather_unchecked, reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.layout import Span, end_to_end

Step = Callable[[NDArray, str], NDArray]
_BACKWARD_NAMES = 256


class _Pair(mx.autograd.Function):
    """MXNet runs backward functions on threads of their own, in no fixed order. So a backward
    collective takes its name from the place of its forward call, which all ranks agree on."""

    def __init__(self, group: Group, forward: Step, backward: Step) -> None:
        super().__init__()
        self._forward, self._backward = forward, backward
        self._number = group.next_number("layer") % _BACKWARD_NAMES

    def forward(self, x: NDArray) -> NDArray:
        return self._forward(x, "a layer's forward pass")

    def backward(self, gradient: NDArray) -> NDArray:
        name = f"a layer's backward pass ({self._number})"
        return compat.like(self._backward(compat.legacy(gradient), name), gradient)


def _apply(group: Group, x: NDArray, forward: Step, backward: Step) -> NDArray:
    if group.size == 1:
        return x
    # A Function drops its gradient if its input is itself a variable with grad_req="add".
    return _Pair(group, forward, backward)(x.reshape(x.shape))


def _unchanged(x: NDArray, _name: str) -> NDArray:
    return x.detach()


def _summed(group: Group) -> Step:
    return lambda x, name: reduce_unchecked(group, x, name)


def _joined(group: Group, axis: int, spans: list[Span]) -> Step:
    return lambda x, name: join_slices(group, x, axis, spans, name)


def _cut(group: Group, axis: int, spans: list[Span]) -> Step:
    return lambda x, _name: mx.nd.slice_axis(x, axis, *spans[group.rank])


def join_slices(group: Group, x: NDArray, axis: int, spans: list[Span], name: str) -> NDArray:
    lengths = [stop - start for start, stop in spans]
    axis %= x.ndim
    rows = gather_unchecked(group, x.swapaxes(0, axis) if axis else x, lengths, name)
    return rows.swapaxes(0, axis) if axis else rows


def share(group: Group, x: NDArray) -> NDArray:
    check_shared(group, x)
    return _apply(group, x, _unchanged, _summed(group))


def add_parts(group: Group, x: NDArray) -> NDArray:
    return _apply(group, x, _summed(group), _unchanged)


def allreduce(group: Group, x: NDArray) -> NDArray:
    return _apply(group, x, _summed(group), _summed(group))


def gather(group: Group, x: NDArray, axis: int, spans: list[Span] | None = None) -> NDArray:
    spans = spans or end_to_end(group.gather_counts(x.shape[axis]))
    return _apply(group, x, _joined(group, axis, spans), _cut(group, axis, spans))


def scatter(group: Group, x: NDArray, axis: int, spans: list[Span]) -> NDArray:
    check_shared(group, x)
    return _apply(group, x, _cut(group, axis, spans), _joined(group, axis, spans))


@compat.untracked()
def check_shared(group: Group, x: NDArray) -> None:
    """Ranks with different batches or dropout masks would silently train nonsense. This compares
    a sample of the input in the first calls, and now and then afterwards."""
    number = group.next_number("shared input")
    if group.size == 1 or (number >= 32 and number % 97):
        return
    sample = mx.nd.slice_axis(x.reshape(-1), 0, 0, min(x.size, 1024)).asnumpy().astype("float64")
    (shape, first), *others = group.gather_objects((x.shape, np.nan_to_num(sample)))
    for rank, (other_shape, other) in zip(group.ranks[1:], others):
        if other_shape != shape or np.abs(other - first).max() > 1e-3 * np.abs(first).max():
            raise ValueError(
                f"Ranks {group.ranks[0]} and {rank} gave a sliced layer different inputs. Ranks "
                "that share a layer need the same batch, the same weights in the layers before it "
                "(make the Trainer first) and, for dropout, the same seed: shard and seed by "
                "mesh.data.rank."
            )
