"""Fetches a table's rows from their owners.

A lookup is a request, which the other ranks serve in whichever collective call they come to next.
So one that has no ids need not look anything up, and one rank may evaluate while the rest wait.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import empty_like
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.errors import MXNetIndexError
from kvstore_hvd.mxcompat.scratch import from_host
from kvstore_hvd.plans.row_shards import RowShard
from kvstore_hvd.reduce.reducers.owned_rows import Routes

_NO_FAULT, _OUT_OF_RANGE, _INEXACT = range(3)


@dataclass
class Lookup:
    """The distinct rows that a rank wants. Once it is served, they are in the order of `values`."""

    rows: np.ndarray = field(default_factory=lambda: np.arange(0))
    places: np.ndarray = field(default_factory=lambda: np.arange(0))  # of each id, in `rows`
    fault: tuple[int, float] = _NO_FAULT, 0  # and the id that has it
    values: NDArray = field(init=False)


class Lookups:
    """One table's service on this rank."""

    def __init__(
        self,
        group: Group,
        name: str,
        shard: RowShard,
        weight: Callable[[], NDArray],
        label: str,
    ) -> None:
        self._group, self._name, self._shard, self._weight = group, name, shard, weight
        self._label = label
        self._asked: Lookup | None = None
        self.loaded = 0  # a checksum of what has been written to the table since the last lookup
        handshake.offer(group, name, self._serve)

    def note_write(self, what: bytes) -> None:
        self.loaded = 1 + zlib.crc32(what, self.loaded % 2**32)

    def fetch(self, ids: np.ndarray, what: str) -> Lookup:
        self._asked = lookup = _check(ids, self._shard.whole[0])
        try:
            what = f"{what} {self._name} (every rank must make it too, or go on to kv.barrier())"
            handshake.request(self._group, what, self._name, {})
        finally:
            self._asked = None
        return lookup

    @mxcompat.untracked()
    def _serve(self, _requests: dict[int, handshake.Facts]) -> None:
        lookup = self._asked or Lookup()
        notes = *lookup.fault, self.loaded
        routes = Routes(self._group, self._name, self._shard, lookup.rows, notes)
        self._refuse_faults(routes.notes)
        self.loaded = 0
        places, weight = routes.asked_places(), self._weight()
        if places.size:
            found = weight.take(from_host(places, weight.context))
        else:
            found = empty_like(weight, (0, *weight.shape[1:]))
        lookup.values = routes.from_owners(found, "rows")
        arrival = np.empty_like(routes.order)
        arrival[routes.order] = np.arange(len(arrival))
        lookup.rows, lookup.places = lookup.rows[routes.order], arrival[lookup.places]

    def _refuse_faults(self, notes: np.ndarray) -> None:
        table = f"'{self._label}', which has {self._shard.whole[0]} rows"
        for rank, (fault, number, loaded) in zip(self._group.ranks, notes):
            if fault == _OUT_OF_RANGE:
                raise MXNetIndexError(
                    f"Rank {rank} has looked up the id {number:.15g}, but there is no such row in "
                    f"{table}. Ids count from 0. Raise input_dim, or hash the ids into that range."
                )
            if fault == _INEXACT:
                raise ValueError(
                    f"Rank {rank} has looked up the id {number:.15g} in {table}, with a float "
                    "type that rounds ids of that size. Make the ids int32 or int64."
                )
            if loaded != notes[0, 2]:
                raise RuntimeError(
                    f"Ranks {self._group.ranks[0]} and {rank} have not loaded the same values into "
                    f"'{self._label}', and each keeps only its own rows. Load, set or write to it "
                    "on all ranks, once all have finished their lookups, as after kv.barrier()."
                )


def _check(ids: np.ndarray, length: int) -> Lookup:
    """A fault is only noted, so that all ranks can raise it."""
    if not ids.size:
        return Lookup()
    least, most = float(ids.min()), float(ids.max())
    if not (least >= 0 and most < length):
        return Lookup(fault=(_OUT_OF_RANGE, most if least >= 0 else least))
    if ids.dtype.kind == "f" and most >= 2 ** (np.finfo(ids.dtype).nmant + 1):
        return Lookup(fault=(_INEXACT, most))
    rows, places = np.unique(ids.reshape(-1).astype("int64"), return_inverse=True)
    return Lookup(rows, places)
