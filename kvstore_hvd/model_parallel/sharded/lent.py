"""The arrays that a script gets of a sharded parameter.

A whole weight keeps its memory for as long as the script has it, or any view of it. MXNet cannot
tell us that, since its tape holds the same memory. So the script gets a subclass of its array,
which holds a Loan and passes that on to its views.
"""

from __future__ import annotations

import functools
import numbers
import weakref
from typing import Any, Callable, NoReturn

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.model_parallel.sharded.whole import Loan, Whole
from kvstore_hvd.mxcompat.arrays import VIEW_METHODS
from kvstore_hvd.params.provenance import history

_living: weakref.WeakValueDictionary[int, Lent] = weakref.WeakValueDictionary()
# The garbage collector may run between a call of MXNet's and the reading of its result, such as a
# list of names, which a second call would overwrite. So its callback only adds to this list.
_dropped: list[tuple[weakref.ref[Whole], NDArray]] = []


class Lent:
    """Mixed into one of MXNet's classes of arrays. It borrows the handle of `source`."""

    handle: Any
    source: NDArray | None = None  # None where MXNet has made a new array by `self.__class__`
    loan: Loan
    whole: Whole | None
    parameter: Parameter

    def __del__(self) -> None:
        if self.source is None:
            super().__del__()  # type: ignore[misc]

    @property
    def grad(self) -> NDArray | None:
        found = super().grad  # type: ignore[misc]
        if found is None or self.source is None or not self.whole:
            return found
        is_ours = mxcompat.shares_memory(found, self.whole.gradient.array)
        return ShardedGradient(self.parameter) if is_ours else found

    def to_dlpack_for_read(self) -> NoReturn:
        raise TypeError("A sharded weight's memory does not last. Take a copy() of it first.")

    to_dlpack_for_write = to_dlpack_for_read


def lend(kind: type, source: NDArray, loan: Loan, whole: Whole | None, parameter: Parameter) -> Any:
    """`whole` is None for a shard."""
    array = _lending(kind)(source.handle)
    array.source, array.loan, array.whole, array.parameter = source, loan, whole, parameter
    if whole:
        _note_dropped()
        _living[id(array)] = array
        weakref.finalize(array, _keep_if_recorded, whole, source).atexit = False
    return array


def note_all_on_tape() -> None:
    """Before a backward pass, which finds the weights by their names."""
    for array in list(_living.values()):
        if array.whole and array.source is not None:
            array.whole.note_on_tape(array.source)
    _note_dropped()


def _note_dropped() -> None:
    while _dropped:
        reference, source = _dropped.pop()
        if whole := reference():
            whole.note_on_tape(source)


def _keep_if_recorded(whole: Whole, source: NDArray) -> None:
    """Of MXNet it asks only a flag, which passes through no buffer."""
    has_name = source is whole.variable and whole.is_trained
    if not has_name and (history.has_open_pass or mx.autograd.is_recording()):
        _dropped.append((weakref.ref(whole), source))


@functools.cache
def _lending(kind: type) -> type:
    if issubclass(kind, Lent):
        return kind
    methods = {name: _passing_on(getattr(kind, name)) for name in VIEW_METHODS if name in dir(kind)}
    return type(kind.__name__, (Lent, kind), methods)


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def make_view(self: Any, *args: Any, **kwargs: Any) -> Any:
        view = method(self, *args, **kwargs)
        if self.source is None or not isinstance(view, NDArray):
            return view
        if getattr(view, "source", None) is not None or not mxcompat.shares_memory(view, self):
            return view
        return lend(type(view), view, self.loan, self.whole, self.parameter)

    return make_view


class ShardedGradient(NDArray):
    """Stands for a gradient that no rank has. It can be zeroed, scaled and clipped."""

    def __init__(self, parameter: Parameter) -> None:
        self.gradient_of = parameter

    def __del__(self) -> None:
        """It has no handle to free."""

    def __repr__(self) -> str:
        return f"<the sharded gradient of '{self.gradient_of.name}'>"

    @property
    def handle(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"'{self.gradient_of.name}' is sharded, so no rank has its whole gradient. It can be "
            "given to clip_global_norm, be set to a number, or be multiplied by one in place. "
            "Train it by a Trainer on the same store."
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (key is Ellipsis or (isinstance(key, slice) and key == slice(None))):
            self.handle  # noqa: B018 (it raises)
        self._shard(value)[:] = value

    def __imul__(self, factor: Any) -> NDArray:  # type: ignore[misc]
        shard = self._shard(factor)
        shard *= factor
        return self

    def __itruediv__(self, divisor: Any) -> NDArray:  # type: ignore[misc]
        return self.__imul__(1 / divisor)

    def _shard(self, operand: object) -> NDArray:
        if not isinstance(operand, numbers.Real):
            self.handle  # noqa: B018 (it raises)
        return mxcompat.legacy(mxcompat.grads_of(self.gradient_of)[0])
