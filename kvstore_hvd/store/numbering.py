"""Numbers a store for its keys, so that two stores' pushes of one key never meet.

A push opens with no header, so it cannot take its number from the store's channel. Instead the
first push sends a table of fixed size, with a digest of the origin of each unused store. The ranks
match their stores from it by the rules of plans/store_matching.py.
"""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from collections import defaultdict

import mxnet as mx
import numpy as np

from kvstore_hvd import messages
from kvstore_hvd.comm.group import Group, Traffic
from kvstore_hvd.plans import store_matching
from kvstore_hvd.plans.stalls import Ranks

_MOST_COMPARED = 64
_unused: dict[Ranks, list[weakref.ref[StoreNumber]]] = defaultdict(list)  # newest first
_locks: dict[Ranks, threading.RLock] = defaultdict(threading.RLock)


class StoreNumber:
    """The number in the names of one store's collectives, which is the same on all its ranks."""

    def __init__(self, group: Group) -> None:
        self._group = group.with_traffic(Traffic())
        self.number: int | None = None
        frame = messages.script_frame()[0]
        line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self.origin = 1 + zlib.crc32(os.fsencode(line))
        with _locks[group.ranks]:
            _unused[group.ranks] = [weakref.ref(store) for store in (self, *self._unused())]

    def get(self) -> int | None:
        if self.number is None:
            with _locks[self._group.ranks]:
                if self.number is None:
                    self._agree()
        return self.number

    def _unused(self) -> list[StoreNumber]:
        stores = (reference() for reference in _unused[self._group.ranks])
        return [store for store in stores if store and store.number is None][:_MOST_COMPARED]

    def _agree(self) -> None:
        group, stores = self._group, self._unused()
        if self not in stores:
            stores[-1:] = [self]
        number = group.next_number("store")
        name = f"store{number}.first use"
        table = np.zeros((group.size, 1 + _MOST_COMPARED))
        table[group.rank, : 1 + len(stores)] = [stores.index(self), *(s.origin for s in stores)]
        flat = mx.nd.array(table.ravel(), mx.cpu(), "float64")
        group.allreduce(flat, name)
        places = []
        if len(stores) > 1:  # with one there is no choice, and so no need to wait
            group.wait(flat, name)
            rows = flat.asnumpy().reshape(table.shape).astype("int64").tolist()
            origins = [[origin for origin in row[1:] if origin] for row in rows]
            places = store_matching.partners(origins, [row[0] for row in rows], group.rank)
        first, *others = [stores[place] for place in places] or [self]
        first.number = number
        for store in others:
            store.number = group.next_number("store")
