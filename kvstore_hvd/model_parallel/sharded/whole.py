"""A sharded parameter's whole weight and gradient, and the names that they have on MXNet's tape."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.comm.group import OutputBuffer
from kvstore_hvd.native.paging import Entry, Lane, PagedArray, Room

if TYPE_CHECKING:
    from kvstore_hvd.model_parallel.sharded.parameter import ShardedParameter

_REMEMBERED_NAMES = 64  # of one weight, from one step to the next


class OnTape(NamedTuple):
    """A variable or a constant of the tape that has a whole weight's memory."""

    parameter: weakref.ref[ShardedParameter]
    has_gradient: bool


on_tape: dict[str, OnTape] = {}
# The names of weights that are gone, for which a backward pass would find no memory.
lost_names: collections.deque[str] = collections.deque(maxlen=4096)


class Loan:
    """Lives for as long as the script has an array on some memory."""


class Whole:
    """Lasts while the parameter's shard is the same memory."""

    def __init__(self, parameter: ShardedParameter, room: Room, lane: Lane, shard: NDArray) -> None:
        self._parameter, shape = weakref.ref(parameter), tuple(parameter.shape)
        self.number, self.label, self.shard = parameter.number, parameter.label, shard
        self.on_host = devices.is_host(shard.context)
        self.changes = mx.nd.zeros(1, mx.cpu(), "int64")
        self.weight = PagedArray(room, shape, shard, self.changes, lane)
        self.gradient = PagedArray(room, shape, shard, self.changes, lane)
        self.entry, self.is_vector = Entry(self.weight, shard), len(shape) == 1
        self.variable = self.weight.array  # the handle that the tape knows it by
        self.is_trained: bool | None = None
        self.is_watched = False  # for writes of the script's
        self.last_use = 0  # in the order of the forward pass
        self.next_read: int | None = None  # the number of the weight that the script last read next
        self.shard_loans = 0  # how often the script has asked for the shard
        self.contributors: set[int] = set()  # the ranks whose passes are in the shard's gradient
        self.summed_at = 0  # by the clock of params/short_batches.py
        self.outputs: dict[str, OutputBuffer] = {}  # of Horovod's collectives
        self._loan = self._shard_loan = weakref.ref(Loan())
        self._names: list[str] = []
        self.retire = weakref.finalize(parameter, _lose, self._names)
        self.retire.atexit = False

    @property
    def is_lent(self) -> bool:
        return self._loan() is not None

    @property
    def is_shard_lent(self) -> bool:
        return self._shard_loan() is not None

    def lend(self) -> Loan:
        loan = self._loan() or Loan()
        self._loan = weakref.ref(loan)
        return loan

    def lend_shard(self) -> Loan:
        loan = self._shard_loan() or Loan()
        self._shard_loan, self.shard_loans = weakref.ref(loan), self.shard_loans + 1
        return loan

    def set_trained(self, is_trained: bool) -> None:
        if is_trained != self.is_trained:
            self.is_trained, self.variable = is_trained, self.weight.array.detach()
            if is_trained:
                mx.autograd.mark_variables([self.variable], [self.gradient.array])
                self.note_on_tape(self.variable, has_gradient=True)

    def note_on_tape(self, array: NDArray, has_gradient: bool = False) -> None:
        """A frozen weight, or a detached view, gets a name only once an operator has used it."""
        try:
            name = mxcompat.graph_variables(array.handle)[0]
        except mx.MXNetError:  # it is not on the tape
            return
        if name not in on_tape and self.retire.alive:
            on_tape[name] = OnTape(self._parameter, has_gradient)
            self._names.append(name)

    def forget_old_names(self) -> None:
        """Only between steps, since one pass may make any number of views."""
        if len(self._names) > 2 * _REMEMBERED_NAMES:
            current = mxcompat.graph_variables(self.variable.handle) if self.is_trained else []
            old = [name for name in self._names[:-_REMEMBERED_NAMES] if name not in current]
            self._names[:-_REMEMBERED_NAMES] = set(self._names[:-_REMEMBERED_NAMES]) - set(old)
            _lose(old)


def _lose(names: list[str]) -> None:
    for name in names:
        del on_tape[name]
    lost_names.extend(names)
