"""Sums a table's gradient on the ranks that own its rows, by all-to-all."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm import blocking
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat.scratch import from_host
from kvstore_hvd.params import short_batches, table_gradient
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import check_ages, history
from kvstore_hvd.params.table_gradient import Rows, TableGradient
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.plans.row_shards import RowShard
from kvstore_hvd.reduce.reducers.base import Reducer


class Routes:
    """The ways between each rank's distinct rows and their owners. Making it is a collective."""

    def __init__(
        self, group: Group, name: str, row_shard: RowShard, rows: np.ndarray, notes: Sequence[float]
    ) -> None:
        """`notes` are numbers that travel along, for all ranks to see."""
        self._group, self._name = group, name
        owners, places = row_shard.locate(rows)
        self.order = np.argsort(owners, kind="stable")  # in which `rows` travel
        self._places = places[self.order]
        table = np.zeros((group.size, group.size + len(notes)))
        table[group.rank] = *np.bincount(owners, minlength=group.size), *notes
        table = group.sum_numbers(table.reshape(-1), f"{name}.counts").reshape(table.shape)
        self.counts = table[:, : group.size].astype("int64")  # by the sender, and by the owner
        self.notes = table[:, group.size :]

    def asked_places(self) -> np.ndarray:
        """Where the rows that this rank owns lie, for each rank in turn."""
        return self.to_owners(self._places, "places")

    def to_owners(self, values: np.ndarray, what: str) -> np.ndarray:
        own = values[: self.counts[self._group.rank].sum()]
        found = self._send(from_host(own, mx.cpu()), self.counts, what)
        return found.asnumpy() if found.size else own[:0]

    def from_owners(self, values: NDArray, what: str) -> NDArray:
        return self._send(values, self.counts.T, what)

    def _send(self, values: NDArray, counts: np.ndarray, what: str) -> NDArray:
        if self._group.size == 1:
            return values
        return blocking.alltoall(self._group, values, counts.tolist(), f"{self._name}.{what}")


class OwnedRows(Reducer[Param]):
    """Leaves in each rank's gradient the sum of the rows that it owns."""

    def track(self, params: Sequence[Param]) -> None:
        """Finds the tables among these. To be called whenever their arrays have been replaced."""
        found = {p: table_gradient.behind(p.grads()[0]) for p in params}
        self._tables = {param: table for param, table in found.items() if table}

    def takes(self, param: Param) -> bool:
        return param in self._tables

    def start(self, params: Sequence[Param]) -> None:
        for param in params:
            self._sum(param, self._tables[param])

    def drop_unsent(self) -> None:
        for table in self._tables.values():
            table.take()

    def _sum(self, param: Param, table: TableGradient) -> None:
        """If no rank has made a backward pass since the last sum, that sum stays."""
        notes = [*self._staleness(table), history.passes_since_sum]
        own = table.take()
        name = f"{self._name}.table{param.key}"
        routes = Routes(self._group, name, table.row_shard, own.numbers, notes)
        marks, ages, passes = routes.notes.T
        if marks.min() == np.inf:
            return
        is_latest = marks == marks.min()
        everyones = zip(self._group.ranks, zip(ages, passes))
        check_ages(param.label, dict(itertools.compress(everyones, is_latest)))
        # One process would have overwritten the rows of the other ranks.
        routes.counts[~is_latest | (ages > ages[is_latest].min())] = 0
        places = routes.asked_places()
        values = routes.to_owners(own.values[routes.order], "gradients")
        spans = end_to_end(routes.counts[:, self._group.rank].tolist())
        terms = [Rows(places[start:stop], values[start:stop]) for start, stop in spans]
        table.deliver(terms, self._group.size if self._average else 1)

    def _staleness(self, table: TableGradient) -> tuple[float, float]:
        """The marks since this rank's pass, and its age. Another Trainer's sum counts as a mark."""
        ranks, passes = self._group.ranks, table.passes
        if not passes.fresh:
            return np.inf, np.inf
        if table.adds:
            return 0, 0
        is_before_sum = passes.written_at < short_batches.last_sum(ranks)
        return short_batches.marks_since(ranks, passes.written_at) + is_before_sum, passes.age
