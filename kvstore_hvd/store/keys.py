"""The values behind a store's keys, for scripts that call push and pull themselves.

There is no server. A push sums the ranks' arrays by allreduce, and every rank keeps the result, or
applies the store's optimizer to its own copy of the value. So a pull needs no message. A push only
queues its work, and sends no header: Horovod matches it by the name of its store and its key.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Union

from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.process_set import DTYPES
from kvstore_hvd.errors import MXNetKeyError, MXNetTypeError, MXNetValueError
from kvstore_hvd.events import store_summed
from kvstore_hvd.optim.optimizers import is_random
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.rows import add_up, with_all_rows
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.reduce.encoded_sum import EncodedSum
from kvstore_hvd.reduce.reducers import sparse_rows
from kvstore_hvd.store.key_buffer import KeyBuffer
from kvstore_hvd.store.numbering import StoreNumber

Key = Union[int, str]


class Keys:
    """One store's values. Every rank holds them all, each in one array."""

    def __init__(self, group: Group, average: bool) -> None:
        self.updater: Callable[[Key, NDArray, NDArray], None] | None = None
        self.compression = Compression()
        # The weights of a Trainer or Module on this store, which can be pulled too.
        self.lent: weakref.WeakValueDictionary[Key, Param] = weakref.WeakValueDictionary()
        self._group, self._average = group, average
        self._values: dict[Key, NDArray] = {}
        self._initialized: dict[Key, int] = {}  # with its place in the order of first `init`
        self._sums: set[Key] = set()  # the keys whose value is a pushed sum
        self._buffers: dict[Key, KeyBuffer] = {}
        self._compression_in_use = False
        self._number = StoreNumber(group)

    def value(self, key: Key) -> NDArray:
        if key in self._values:
            return self._values[key]
        if key in self.lent:
            return self.lent[key].weight()
        raise MXNetKeyError(
            f"Key {key!r} has no value yet. Call init, broadcast or pushpull first."
        )

    def set_compression(self, compression: Compression) -> None:
        if compression != self.compression and self._compression_in_use:
            raise RuntimeError("Set gradient compression before the first push; it cannot change.")
        self.compression = compression

    def device_id(self) -> int:
        return next((value.context.device_id for value in self._values.values()), 0)

    def in_order(self, keys: Iterable[Key]) -> list[Key]:
        """As MXNet takes the keys of one call: numbers by size, and names in order of `init`."""
        places, last = self._initialized, len(self._initialized)
        return sorted(keys, key=lambda key: places.get(key, last) if isinstance(key, str) else key)

    def init(self, key: Key, value: NDArray) -> None:
        """Rank 0's value wins."""
        self._values[key] = self._from_first_rank(key, value)
        self._initialized.setdefault(key, len(self._initialized))
        self._sums.discard(key)

    def pull(self, key: Key, outputs: list[NDArray]) -> None:
        value = self.value(key)
        for output in outputs:
            if all(value.shape) and output is not value:
                value.copyto(output)
        if key in self._sums:
            store_summed.emit(self._group, outputs)

    def check_push(self, key: Key, value: NDArray) -> None:
        if self._average and not dtype_name(value).startswith("float"):
            raise MXNetTypeError(f"Key {key!r}: the average of {dtype_name(value)} would be cut.")
        if self.updater and key not in self._values:
            raise MXNetKeyError(
                f"Key {key!r} has no value for the optimizer to update. Call init first."
            )
        if key in self._initialized and value.shape != self._values[key].shape:
            raise MXNetValueError(
                f"Key {key!r} was initialised with shape {self._values[key].shape}, "
                f"not {value.shape}."
            )

    def push(self, key: Key, values: Sequence[NDArray], priority: int) -> None:
        if not all(values[0].shape):
            self._values.setdefault(key, values[0])
            return
        if values[0].stype == "row_sparse":
            total = add_up(values) if len(values) > 1 else values[0].copy()
            sparse_rows.sum_rows(self._group, self._name(key), {"sum": total}, self._average)
        else:
            stored = self._values.get(key)
            if self.updater and key in self._buffers and stored is self._buffers[key].array:
                self._values[key] = stored.copy()
            total = self._sum(key, values, priority)
        if self.updater:
            self._sums.discard(key)
            self._update(self.updater, key, total)
            store_summed.emit(self._group, [])  # no array of the script's gets this sum
        else:
            self._sums.add(key)
            self._values[key] = total
        if key in self._buffers and self._buffers[key].array is not self._values[key]:
            self._buffers[key].release()

    def pushpull_again(self, calls: Sequence[tuple[Key, NDArray, NDArray]], priority: int) -> bool:
        """The usual call in a loop: plain sums of dense arrays like each key's last. It needs no
        more checks. Does nothing, and returns False, for any other call."""
        if not calls or self.updater or self.compression.type != "none":
            return False
        for key, value, out in calls:
            buffer = self._buffers.get(key)
            if not (buffer and key in self._sums and self._values[key] is buffer.array):
                return False
            if not (buffer.is_like(value) and (out is value or buffer.is_like(out))):
                return False
        if len(calls) > 1:
            by_key = {call[0]: call for call in calls}
            calls = [by_key[key] for key in self.in_order(by_key)]
        for key, value, out in calls:
            name = self._name(key)
            self._buffers[key].pushpull(self._group, name, value, out, self._average, priority)
            store_summed.emit(self._group, [out])
        return True

    def _update(self, updater: Any, key: Key, total: NDArray) -> None:
        stored, optimizer = self._values[key], getattr(updater, "optimizer", None)
        if optimizer and stored.stype == "row_sparse" and stored.indices.size < stored.shape[0]:
            stored = self._values[key] = with_all_rows(stored.tostype("default"))
        updater(key, total.as_in_context(stored.context), stored)
        if is_random(optimizer):
            self._values[key] = self._from_first_rank(key, stored)

    def _sum(self, key: Key, values: Sequence[NDArray], priority: int) -> NDArray:
        buffer = self._buffer(key, values[0])
        total, flat = buffer.array, buffer.flat
        values[0].copyto(total)
        for value in values[1:]:
            total += value.as_in_context(total.context)
        reducer = buffer.reducer or EncodedSum(
            self._group, self._name(key), flat, [total.shape], self.compression
        )
        self._compression_in_use = True
        if self.compression.keeps_residuals:
            buffer.reducer = reducer
        reducer.start(priority)
        if self._average:
            flat /= self._group.size
        return total

    def _from_first_rank(self, key: Key, value: NDArray) -> NDArray:
        group = self._group
        if not all(value.shape):
            return value
        if value.stype == "csr" or dtype_name(value) not in DTYPES:
            shared = group.broadcast_object(
                value if group.rank == 0 else None, 0, f"{self._name(key)}."
            )
            return shared.as_in_context(value.context)
        if value.stype == "row_sparse":
            return sparse_rows.from_first_rank(group, f"{self._name(key)}.init", value)
        buffer = self._buffer(key, value)
        value.copyto(buffer.array)
        group.broadcast(buffer.flat, 0, f"{self._name(key)}.init")
        return buffer.array

    def _buffer(self, key: Key, model: NDArray) -> KeyBuffer:
        buffer = self._buffers.get(key)
        if buffer is None or not buffer.fits(model):
            buffer = self._buffers[key] = KeyBuffer(model, buffer)
        return buffer

    def _name(self, key: Key) -> str:
        return f"store{self._number.get()}.key {key!r}"
