"""The gradient of a table whose rows lie on several ranks.

A backward pass is local: it leaves its rows on this rank, whoever owns them. The step sends
them to their owners, whose gradient arrays then hold the sums. So a rank may make more passes
than another, or none.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.autograd import set_fresh_grad
from kvstore_hvd.mxcompat.scratch import from_host
from kvstore_hvd.native.packing import FreshFlags
from kvstore_hvd.params.provenance import Gradient, history
from kvstore_hvd.params.rows import from_rows, no_rows
from kvstore_hvd.plans.row_shards import RowShard

# By the storage of each one's gradient array.
by_storage: weakref.WeakValueDictionary[int, TableGradient] = weakref.WeakValueDictionary()


class Rows(NamedTuple):
    """Some distinct rows of a gradient."""

    numbers: np.ndarray
    values: np.ndarray


class TableGradient:
    """What this rank's backward passes have found for a table, since its gradient was summed."""

    def __init__(self, row_shard: RowShard, weight: NDArray, summed: NDArray, adds: bool) -> None:
        """`weight` and its row_sparse gradient `summed` are those of this rank's own rows."""
        self.row_shard, self.summed, self.adds, self._weight = row_shard, summed, adds, weight
        # Stands for the table on the tape, so that we learn which passes have reached it.
        self.anchor = mx.nd.zeros(1, weight.context)
        self.anchor.attach_grad()
        self.passes = Gradient(self.anchor.grad, False, self.anchor)
        self._flags = FreshFlags([self.anchor])
        self.arrived: list[Rows] = []  # from the lookups of the latest pass, on MXNet's threads
        self._unsent: list[Rows] = []
        self._shown: NDArray | None = None  # holds the unsent rows, once the script has asked
        self._divisor = 1
        history.watched[self] = TableGradient._fresh_flags
        by_storage[mxcompat.storage_id(summed.handle)] = self

    def collect(self) -> None:
        """Must be called between any two backward passes, to tell their rows apart."""
        if self.passes.fresh:
            self.passes.array.wait_to_read()
        if self.arrived:
            earlier = self._drain()
            self._unsent = [*earlier, *self.arrived] if self.adds else self.arrived.copy()
            self.arrived.clear()

    def take(self) -> Rows:
        """Empties it. The rows have their numbers in the whole table."""
        self.collect()
        self.passes.fresh, self.passes.summed_at = False, history.passes
        terms = self._drain()
        return terms[0] if len(terms) == 1 else self._add_up(terms)

    def deliver(self, terms: Sequence[Rows], divisor: int) -> None:
        """Makes the gradient of this rank's own rows from all ranks' terms, which name places."""
        total, self._divisor = self._add_up(terms), divisor
        if divisor > 1:
            total = Rows(total.numbers, total.values / divisor)
        _write(self._add_up([_read(self.summed), total]) if self.adds else total, self.summed)
        set_fresh_grad(self._weight, True)

    def show(self) -> NDArray | None:
        """The unsent gradient, of the whole table's shape, for a script to read, scale or zero."""
        self.collect()
        if self._unsent:
            if self.adds:  # the earlier sum is a part of it
                places, values = _read(self.summed)
                self._unsent.append(Rows(self.row_shard.rows(places), values * self._divisor))
            context, dtype = self.summed.context, self.summed.dtype
            shown = mx.nd.sparse.zeros("row_sparse", self.row_shard.whole, context, dtype)
            _write(self._add_up(self._drain()), shown)
            no_rows(self.summed).copyto(self.summed)
            self._shown = shown
        return self._shown

    def _drain(self) -> list[Rows]:
        found = self._unsent if self._shown is None else [_read(self._shown)]
        self._unsent, self._shown = [], None
        return found

    def _add_up(self, terms: Sequence[Rows]) -> Rows:
        """In ascending order of rows."""
        everyones = np.concatenate([np.arange(0), *(term.numbers for term in terms)])
        numbers, places = np.unique(everyones, return_inverse=True)
        total = np.zeros((len(numbers), *self.row_shard.whole[1:]), self.summed.dtype)
        with np.errstate(all="ignore"):  # an infinity is a value like any other
            for term in (term for term in terms if len(term.numbers)):
                own, places = places[: len(term.numbers)], places[len(term.numbers) :]
                total[own] += term.values
        return Rows(numbers, total)

    def _fresh_flags(self) -> FreshFlags:
        return self._flags


def behind(array: NDArray) -> TableGradient | None:
    """The one whose sum goes into this gradient array, if that is a sharded table's."""
    return by_storage.get(mxcompat.storage_id(array.handle))


def before_backward() -> None:
    for table in list(by_storage.values()):
        table.collect()


def after_backward() -> None:
    """A table that one process holds whole needs no step of ours, so any Trainer can train it."""
    for table in list(by_storage.values()):
        if table.row_shard.parts == 1 and table.passes.fresh:
            with mxcompat.untracked():
                table.deliver([table.take()], 1)


def _read(array: NDArray) -> Rows:
    indices = array.indices
    if not indices.size:
        return Rows(np.arange(0), np.zeros((0, *array.shape[1:]), array.dtype))
    return Rows(indices.asnumpy(), array.data.asnumpy())


def _write(rows: Rows, array: NDArray) -> None:
    if not len(rows.numbers):
        no_rows(array).copyto(array)
        return
    values, numbers = (from_host(part, array.context) for part in (rows.values, rows.numbers))
    from_rows(values, numbers, array).copyto(array)
