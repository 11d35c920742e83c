"""The values behind a store's keys, for scripts that call push and pull themselves."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Callable, Union

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.collectives import dtype_name
from kvstore_hvd.comm.group import Group
from kvstore_hvd.sync import sparse
from kvstore_hvd.sync.compression import Compression
from kvstore_hvd.sync.optimizers import is_random
from kvstore_hvd.sync.param import Param

Key = Union[int, str]


class _Lane:
    """The one buffer that travels under a name. MXNet orders its uses, so the same key can be
    in flight any number of times."""

    def __init__(self, model: NDArray, name: str) -> None:
        self.name = name
        self.flat = mx.nd.empty(model.size, model.context, model.dtype)
        self.array = self.flat.reshape(model.shape)
        self.signature = model.shape, dtype_name(model)
        self.codec: Any = None


class Keys:
    def __init__(self, group: Group, average: bool) -> None:
        self.updater: Callable[[Key, NDArray, NDArray], None] | None = None
        self.compression = Compression()
        # The weights of a Trainer or Module on this store, which can be pulled too.
        self.lent: weakref.WeakValueDictionary[Key, Param] = weakref.WeakValueDictionary()
        self._group, self._average = group, average
        self._values: dict[Key, NDArray] = {}
        self._initialized: set[Key] = set()
        self._lanes: dict[Key, _Lane] = {}
        self._number: int | None = None

    def value(self, key: Key) -> NDArray:
        if key in self._values:
            return self._values[key]
        if key in self.lent:
            return self.lent[key].weight()
        raise KeyError(f"Key {key!r} has no value yet. Call init, broadcast or pushpull first.")

    def set_compression(self, compression: Compression) -> None:
        if compression != self.compression and any(lane.codec for lane in self._lanes.values()):
            raise RuntimeError("Set gradient compression before the first push; it cannot change.")
        self.compression = compression

    def device_id(self) -> int:
        return next((value.context.device_id for value in self._values.values()), 0)

    def init(self, key: Key, value: NDArray) -> None:
        """Rank 0's value wins."""
        if value.stype == "row_sparse":
            shared = self._group.broadcast_object(value if self._group.rank == 0 else None, 0)
            self._values[key] = shared.copyto(value.context)
        else:
            self._values[key] = self._from_first_rank(key, value)
        self._initialized.add(key)

    def check_push(self, key: Key, value: NDArray) -> None:
        if self._average and not dtype_name(value).startswith("float"):
            raise TypeError(f"Key {key!r}: the average of {dtype_name(value)} would be cut.")
        if self.updater and key not in self._values:
            raise KeyError(
                f"Key {key!r} has no value for the optimizer to update. Call init first."
            )
        if key in self._initialized and value.shape != self._values[key].shape:
            raise ValueError(
                f"Key {key!r} was initialised with shape {self._values[key].shape}, "
                f"not {value.shape}."
            )

    def push(self, key: Key, values: Sequence[NDArray], priority: int) -> None:
        if values[0].stype == "row_sparse":
            total = sparse.add_up(values) if len(values) > 1 else values[0].copy()
            sparse.sum_rows(self._group, self._name(key), {"sum": total}, self._average)
        elif not values[0].size:
            self._values.setdefault(key, values[0])
            return
        else:
            stored = self._values.get(key)
            if self.updater and key in self._lanes and stored is self._lanes[key].array:
                self._values[key] = stored.copy()
            total = self._sum(key, values, priority)
        if self.updater:
            self._update(self.updater, key, total)
        else:
            self._values[key] = total

    def _update(self, updater: Any, key: Key, total: NDArray) -> None:
        stored = self._values[key]
        if stored.stype == "row_sparse" and stored.indices.size < stored.shape[0]:
            stored = self._values[key] = sparse.with_all_rows(stored.tostype("default"))
        updater(key, total.as_in_context(stored.context), stored)
        if is_random(getattr(updater, "optimizer", None)):
            self._values[key] = self._from_first_rank(key, stored)

    def _sum(self, key: Key, values: Sequence[NDArray], priority: int) -> NDArray:
        lane = self._lane(key, values[0])
        values[0].copyto(lane.array)
        for value in values[1:]:
            lane.array += value.as_in_context(lane.flat.context)
        if lane.codec is None:
            lane.codec = self.compression.codec(
                self._group, lane.name, lane.flat, [values[0].shape]
            )
        lane.codec.sum(priority)
        if self._average:
            lane.flat /= self._group.size
        return lane.array

    def _from_first_rank(self, key: Key, value: NDArray) -> NDArray:
        if not value.size:
            return value
        lane = self._lane(key, value)
        value.copyto(lane.array)
        self._group.broadcast(lane.flat, 0, f"{lane.name}.init")
        return lane.array

    def _lane(self, key: Key, model: NDArray) -> _Lane:
        lane = self._lanes.get(key)
        if lane is None or lane.signature != (model.shape, dtype_name(model)):
            if lane:
                self._group.wait(lane.flat, lane.name)
            lane = self._lanes[key] = _Lane(model, self._name(key))
        return lane

    def _name(self, key: Key) -> str:
        # Numbered at first use: a store that one rank makes just to ask its rank does not count.
        if self._number is None:
            self._number = self._group.next_number("store")
        return f"store{self._number}.key {key!r}"
