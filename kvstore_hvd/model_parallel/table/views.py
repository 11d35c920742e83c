"""What a sharded table's `data()` and `grad()` return.

A script takes those for the whole table, as in `weight.data()[0] = 0`. A rank's own array would
accept that line, and change some other row. So these stand-ins have the whole table's shape and
row numbers. They are not arrays, and so an operator refuses them and shows their `repr`.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from typing import TYPE_CHECKING, Any, Callable, NoReturn

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.plans.row_shards import RowShard

if TYPE_CHECKING:
    from kvstore_hvd.model_parallel.table.lookups import Lookups

_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__")


class _View:
    """`own` has this rank's rows."""

    def __init__(self, name: str, own: NDArray, shard: RowShard) -> None:
        self._name, self.own, self._shard = name, own, shard
        self.shape, self.size, self.ndim = shard.whole, math.prod(shard.whole), len(shard.whole)
        self.dtype, self.stype = own.dtype, own.stype
        self.context = self.ctx = self.device = mxcompat.legacy(own).context

    def __len__(self) -> int:
        return self.shape[0]

    def __imul__(self, number: object) -> _View:
        return self._update(operator.imul, number)

    def __itruediv__(self, number: object) -> _View:
        return self._update(operator.itruediv, number)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"There is no '{name}' in {self!r}")

    def wait_to_read(self) -> None:
        mxcompat.legacy(self.own).wait_to_read()

    def _update(self, operation: Callable[[NDArray, Any], object], number: object) -> _View:
        if not isinstance(number, numbers.Real):
            raise TypeError(f"Only a number can update {self!r}")
        operation(mxcompat.legacy(self.own), float(number))
        return self


class SummedGradient(_View):
    """It can be scaled or zeroed, since every rank can do that to its own rows."""

    def __init__(self, parameter: Parameter, own: NDArray, shard: RowShard) -> None:
        super().__init__(parameter.name, own, shard)
        self.gradient_of = parameter  # for clipping

    def __repr__(self) -> str:
        return (
            f"<the summed gradient of '{self._name}', whose rows lie on {self._shard.parts} ranks. "
            "Its norm comes from nn.clip_global_norm, and list_grad()[0] has this rank's rows.>"
        )

    def __getitem__(self, _key: object) -> NoReturn:
        raise TypeError(f"Rows cannot be read from {self!r}")

    def __setitem__(self, key: object, value: object) -> None:
        if not (_is_everything(key) and isinstance(value, numbers.Real) and value == 0):
            raise TypeError(f"Only `[:] = 0` can be written to {self!r}")
        mx.nd.zeros_like(self.own, out=self.own)


class WholeTable(_View):
    """A read is a lookup. All ranks make a write, and each keeps what falls into its own rows."""

    def __init__(
        self,
        name: str,
        own: NDArray,
        shard: RowShard,
        lookups: Lookups,
        whole: Callable[[], NDArray],
    ) -> None:
        super().__init__(name, own, shard)
        self._lookups, self.copy = lookups, whole

    def __repr__(self) -> str:
        return (
            f"<the table '{self._name}', whose rows lie on {self._shard.parts} ranks. Index it, or "
            "fetch all of it by copy() or asnumpy(). list_data()[0] has this rank's rows.>"
        )

    def asnumpy(self) -> np.ndarray:
        return self.copy().asnumpy()

    def __add__(self, other: Any) -> NDArray:
        return self.copy() + other

    def __sub__(self, other: Any) -> NDArray:
        return self.copy() - other

    def __mul__(self, other: Any) -> NDArray:
        return self.copy() * other

    def __truediv__(self, other: Any) -> NDArray:
        return self.copy() / other

    __radd__, __rmul__ = __add__, __mul__

    def __iadd__(self, number: Any) -> Any:
        return self._update(operator.iadd, number)

    def __isub__(self, number: Any) -> Any:
        return self._update(operator.isub, number)

    @mxcompat.untracked()
    def __getitem__(self, key: Any) -> NDArray:
        rows, columns = self._locate(key)
        values = np.empty((*rows.shape, self.shape[1]), self.dtype)
        if rows.size:
            found = self._lookups.fetch(rows, "reading rows of")
            values = found.values.asnumpy()[found.places].reshape(values.shape)
        array = mxcompat.like(mx.nd.array(values[..., columns], self.context, self.dtype), self.own)
        first = key[0] if isinstance(key, tuple) and key else key
        if _is_everything(first) or isinstance(first, (slice, numbers.Integral)):
            array = _writing_through(array, functools.partial(self.__setitem__, key))
        return array

    @mxcompat.untracked()
    def __setitem__(self, key: Any, value: Any) -> None:
        own = mxcompat.legacy(self.own)
        value = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value, self.dtype)
        if _is_everything(key) and not value.ndim:
            self._lookups.note_write(value.tobytes())
            own[:] = value.item()
            return
        rows, columns = self._locate(key)
        numbered = np.arange(self.shape[1])[columns]
        shape = rows.shape + numbered.shape
        values = np.broadcast_to(value, shape or value.shape).reshape(rows.size, numbered.size)
        self._lookups.note_write(rows.tobytes() + numbered.tobytes() + value.tobytes())
        owners, places = self._shard.locate(rows.reshape(-1))
        if (is_own := owners == self._shard.part).any():
            index = mx.nd.array(places[is_own], self.context, "int64")
            block = own.take(index).asnumpy()
            block[:, numbered.reshape(-1)] = values[is_own]
            own[index] = mx.nd.array(block, self.context, self.dtype)

    def _update(self, operation: Callable[[NDArray, Any], object], number: object) -> _View:
        super()._update(operation, number)
        self._lookups.note_write(f"{operation.__name__} {number}".encode())
        return self

    def _locate(self, key: Any) -> tuple[np.ndarray, Any]:
        """The rows' numbers, and an index for the columns."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        columns = rest[0] if rest and rest[0] is not Ellipsis else slice(None)
        if len(rest) > 1 or not isinstance(columns, (slice, numbers.Integral)):
            raise IndexError(f"Only a number or a slice can pick the columns of {self!r}")
        if _is_everything(first) or isinstance(first, slice):
            chosen = first if isinstance(first, slice) else slice(None)
            return np.arange(*chosen.indices(len(self))), columns
        rows = np.asarray(first.asnumpy() if isinstance(first, NDArray) else first)
        if rows.dtype == bool and rows.shape == (len(self),):
            return np.flatnonzero(rows), columns
        if rows.dtype == bool or ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"'{self._name}' has {len(self)} rows, which {first} does not fit.")
        return np.asarray(rows.astype("int64") % len(self)), columns


def _is_everything(key: object) -> bool:
    return key is Ellipsis or (isinstance(key, (slice, tuple)) and key in (slice(None), ()))


def _writing_through(array: Any, write: Callable[[NDArray], None]) -> NDArray:
    """MXNet would have given a view of these rows, so a write to them must reach the table."""
    base: type = type(array)
    rows = _rows_class(base)(array.handle)
    array.handle, rows.write = None, write  # one object owns a handle
    return rows


@functools.cache
def _rows_class(base: type) -> type:
    def passing_on(name: str) -> Callable[..., object]:
        def method(rows: Any, *arguments: object) -> object:
            result = getattr(base, name)(rows, *arguments)
            rows.write(rows)
            return result

        return method

    return type(base.__name__, (base,), {n: passing_on(n) for n in ("__setitem__", *_IN_PLACE)})
