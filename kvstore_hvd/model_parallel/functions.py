"""Collectives that autograd can differentiate.

An array is either *shared* (the same on all ranks, as is its gradient) or a rank's *own*:

                   forward                  backward
    share          shared, unchanged        sums the ranks' own gradients
    add_parts      sums own arrays          unchanged
    allreduce      sums own arrays          sums own gradients
    allgather      joins own rows           sums own gradients, and keeps this rank's rows
    gather         joins own slices         keeps this rank's slice
    scatter        keeps this rank's slice  joins own slices
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Callable

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name, empty_like, empty_shapes
from kvstore_hvd.comm.blocking import gather_unchecked, reduce_unchecked
from kvstore_hvd.comm.collectives import agree_on_rows
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel import samples, slice_noise
from kvstore_hvd.mxcompat import custom_functions
from kvstore_hvd.mxcompat.autograd import needs_gradient
from kvstore_hvd.mxcompat.c_api import LIB
from kvstore_hvd.mxcompat.custom_functions import Backward
from kvstore_hvd.plans.layout import Span, end_to_end

Step = Callable[[NDArray, str], NDArray]
FORWARD_NAME = "a layer's forward pass"
_BACKWARD_NAMES = 256


def record(inputs: Sequence[NDArray], outputs: Sequence[NDArray], backward: Backward) -> None:
    mxcompat.BACKWARD.errcheck = _explain_second_derivative
    custom_functions.record(inputs, outputs, backward)


def backward_name(group: Group) -> str:
    """MXNet runs backward functions on threads of their own, in no fixed order. So a backward
    collective takes its name from the place of its forward call, which all ranks agree on."""
    return f"a layer's backward pass ({group.next_number('layer') % _BACKWARD_NAMES})"


def _pair(x: NDArray, forward: Step, backward: Step, name: str = "") -> NDArray:
    """A forward step and its backward step, as one operator on the tape."""
    if not mx.autograd.is_recording():
        return forward(x, FORWARD_NAME)
    with mx.autograd.pause():
        output = forward(x, FORWARD_NAME)
    if x.size:
        record([x], [output], lambda gradient: [backward(gradient, name)])
        return output

    # MXNet cannot write an empty gradient, so on the tape the input is the sum of x.
    total = mx.nd.zeros(1, x.context, x.dtype)
    if needs_gradient(x):
        with empty_shapes():
            total = mxcompat.legacy(x.as_np_ndarray().sum().reshape(1))

    def take_part(gradient: NDArray) -> list[NDArray]:
        result = backward(gradient, name)
        return [mx.nd.zeros(1, result.context, result.dtype)]

    record([total], [output], take_part)
    return output


def _explain_second_derivative(status: int, *_call: object) -> int:
    """MXNet names only the first backward operator in its way, which may be any in our layers."""
    reason = LIB.MXGetLastError().decode() if status else ""
    if found := re.search(r"Operator _backward_\w+ ?is non-differentiable.*", reason):
        raise mx.MXNetError(
            f"{found[0]}\nMXNet cannot take higher-order gradients through a layer or function of "
            "kvstore_hvd.nn that spans several ranks. If the part of the model that is "
            "differentiated twice has one, use Gluon's own layer there."
        )
    return status


def _apply(group: Group, x: NDArray, forward: Step, backward: Step) -> NDArray:
    return x if group.size == 1 else _pair(x, forward, backward, backward_name(group))


def on_tape(x: NDArray) -> NDArray:
    """The same values, in an array that backward passes reach even if no variable went into it."""
    if not (mx.autograd.is_recording() and dtype_name(x).startswith("float")):
        return x
    zero = mx.nd.zeros(1, x.context, x.dtype)
    zero.attach_grad()
    return mx.nd.broadcast_add(x, zero) if x.size else _zeros_after(zero, x.shape)


def padded(x: NDArray) -> NDArray:
    """Few operators take an empty array, so zeros stand in for one, with a length of 1 for 0."""
    return x if x.size else _zeros_after(x, tuple(max(length, 1) for length in x.shape))


def emptied(x: NDArray, axes: list[int]) -> NDArray:
    """Undoes `padded` for a result. The backward pass still runs, on a gradient of zeros."""
    return _zeros_after(x, tuple(0 if axis in axes else n for axis, n in enumerate(x.shape)))


def _zeros_after(x: NDArray, shape: tuple[int, ...]) -> NDArray:
    return _pair(x, _zeros(shape), _zeros(x.shape))


def _zeros(shape: tuple[int, ...]) -> Step:
    return lambda x, _name: (
        mx.nd.zeros(shape, x.context, x.dtype) if all(shape) else empty_like(x, shape)
    )


def _unchanged(x: NDArray, _name: str) -> NDArray:
    return x.detach()


def _summed(group: Group) -> Step:
    return lambda x, name: reduce_unchecked(group, x, name)


def _joined(group: Group, axis: int, spans: list[Span]) -> Step:
    return lambda x, name: join_slices(group, x, axis, spans, name)


def _cut(group: Group, axis: int, spans: list[Span]) -> Step:
    start, stop = spans[group.rank]

    def cut(x: NDArray, _name: str) -> NDArray:
        if x.size and start < stop:
            return mx.nd.slice_axis(x, axis, start, stop)
        return empty_like(x, _with_length(x, axis, stop - start))

    return cut


def _with_length(x: NDArray, axis: int, length: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[axis] = length
    return tuple(shape)


def join_slices(group: Group, x: NDArray, axis: int, spans: list[Span], name: str) -> NDArray:
    lengths = [stop - start for start, stop in spans]
    axis %= x.ndim
    whole = _with_length(x, axis, sum(lengths))
    if not all(whole):
        return empty_like(x, whole)
    if not axis:
        return gather_unchecked(group, x, lengths, name)
    with empty_shapes():  # this rank's slice may be empty
        own = x.swapaxes(0, axis)
    return gather_unchecked(group, own, lengths, name).swapaxes(0, axis)


def share(group: Group, x: NDArray) -> NDArray:
    check_shared(group, x)
    return _apply(group, x, _unchanged, _summed(group))


def add_parts(group: Group, x: NDArray) -> NDArray:
    slice_noise.note_whole(group)
    return _apply(group, x, _summed(group), _unchanged)


def allreduce(group: Group, x: NDArray) -> NDArray:
    return _apply(group, x, _summed(group), _summed(group))


def allgather(group: Group, value: NDArray) -> NDArray:
    spans = end_to_end(agree_on_rows(group, value, "nn.allgather()"))
    x = mxcompat.legacy(value)
    # If any rank's rows need a gradient, all must send theirs, even one whose rows are constants.
    needed = needs_gradient(x)
    if any(group.gather_counts(needed)) and not needed:
        x = on_tape(x)
    summed, cut = _summed(group), _cut(group, 0, spans)
    return _apply(group, x, _joined(group, 0, spans), lambda y, name: cut(summed(y, name), name))


def gather(group: Group, x: NDArray, axis: int, spans: list[Span] | None = None) -> NDArray:
    slice_noise.note_whole(group)
    spans = spans or end_to_end(group.gather_counts(x.shape[axis]))
    return _apply(group, x, _joined(group, axis, spans), _cut(group, axis, spans))


def scatter(group: Group, x: NDArray, axis: int, spans: list[Span]) -> NDArray:
    check_shared(group, x)
    return _apply(group, x, _cut(group, axis, spans), _joined(group, axis, spans))


@mxcompat.untracked()
def check_shared(group: Group, x: NDArray) -> None:
    """Ranks with different batches or dropout masks would silently train nonsense. This compares
    a sample of the input in the first calls, and now and then afterwards."""
    number = group.next_number("shared input")
    if group.size == 1 or not samples.is_due(number):
        return
    first, *others = group.gather_objects(samples.sample(x))
    for rank, other in zip(group.ranks[1:], others):
        if samples.differ(first, other):
            raise ValueError(
                f"Ranks {group.ranks[0]} and {rank} gave a sliced layer different inputs. Ranks "
                "that share a layer need the same batch, the same weights in the layers before it "
                "(make the Trainer first) and, for dropout, the same seed: shard and seed by "
                f"mesh.data.rank. {slice_noise.ADVICE}"
            )
