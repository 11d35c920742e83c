"""The store's collectives without keys, such as `kv.allreduce`.

Horovod hangs or aborts on arrays that do not match, so each call has three parts. A rank checks
its own arguments, the header shows that all ranks are in this call with matching arrays, and only
then does blocking.py move the data.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name, empty_like
from kvstore_hvd.comm import blocking
from kvstore_hvd.comm.blocking import OPS, gather_unchecked, reduce_unchecked
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.handshake import meet
from kvstore_hvd.comm.process_set import DTYPES
from kvstore_hvd.mxcompat.autograd import needs_gradient


def _extreme(choose: Callable[..., Any]) -> Callable[[Any], Any]:
    """Python's min and max would drop a NaN, unless it came first."""
    return lambda values: next((one for one in values if one != one), choose(values))


_COMBINE: dict[str, Callable[[Any], Any]] = {
    "sum": lambda values: sum(values[1:], values[0] + 0),
    "mean": lambda values: sum(values[1:], values[0] + 0) / len(values),
    "prod": math.prod,
    "min": _extreme(min),
    "max": _extreme(max),
}


def _refuse_gradient(call: str, value: object, alternative: str) -> None:
    """The gradient depends on whether the ranks go on to one loss or to several, which only the
    script knows."""
    if isinstance(value, NDArray) and needs_gradient(value):
        raise ValueError(
            f"No gradient can flow back through kv.{call}(), whose input is being recorded. If you "
            f"need only the values, pass x.detach(). To train through it, use {alternative}."
        )


def allreduce(group: Group, value: Any, op: str) -> NDArray:
    _refuse_gradient("allreduce", value, "allreduce or add_parts of kvstore_hvd.nn")
    with mxcompat.untracked():
        array, op = _checked("allreduce", value), _checked_op("allreduce", op, OPS, value)
        meet(group, "kv.allreduce()", shape=array.shape, dtype=dtype_name(array), op=op)
        return mxcompat.like(_reduce(group, array, op), value)


def _reduce(group: Group, array: NDArray, op: str) -> NDArray:
    """Gives NumPy's result where Horovod would give another."""
    if _is_mean_of_halves(array, op):
        return reduce_unchecked(group, array.astype("float32"), "allreduce", op).astype("float16")
    result = reduce_unchecked(group, array, "allreduce", op)
    if op in ("min", "max") and dtype_name(array).startswith("float") and array.size:
        # MPI and Gloo keep a NaN or drop it, by the order in which they compare.
        is_nan = np.isnan(array.asnumpy())
        if any(group.gather_counts(bool(is_nan.any()))):
            own = mx.nd.array(is_nan.ravel(), mx.cpu(), "int32")
            anywhere = reduce_unchecked(group, own, "allreduce").asnumpy().reshape(array.shape)
            result[:] = np.where(anywhere, np.nan, result.asnumpy()).astype(array.dtype)
    return result


def _is_mean_of_halves(array: NDArray, op: str) -> bool:
    """Their sum could overflow, so NumPy takes it in float32."""
    return op == "mean" and dtype_name(array) == "float16" and array.size > 0


@mxcompat.untracked()
def allreduce_on_host(group: Group, value: Any, op: str) -> Any:
    """With the types that Python and NumPy would give. One rank's 0 goes with another's 0.5."""
    op = _checked_op("allreduce", op, OPS)
    if np.asarray(value).dtype.kind not in "biuf" and not isinstance(value, numbers.Real):
        raise TypeError(f"allreduce cannot combine {np.asarray(value).dtype}. Give it numbers.")
    if not isinstance(value, np.ndarray):
        meet(group, "kv.allreduce()", shape="a number's", op=op)
        # NumPy would add an unsigned integer to a signed one as floats.
        own = int(value) if isinstance(value, np.unsignedinteger) else value
        if isinstance(own, np.number) and op not in ("min", "max"):
            own = own + np.int64(0)  # NumPy 2 would keep a narrow type, and overflow
        return _COMBINE[op](group.gather_objects(own))
    meet(group, "kv.allreduce()", shape=value.shape, dtype=value.dtype.name, op=op)
    dtype = getattr(np.ones(1, value.dtype), op)().dtype
    carried = np.dtype(dtype.name if dtype.name in DTYPES else "int64")
    if not value.size:
        return value.astype(dtype)
    if not np.can_cast(value.dtype, carried):
        # No type of Horovod's holds all values of uint64 or longdouble.
        return np.asarray(getattr(np.stack(group.gather_objects(value)), op)(0))
    flat = mx.nd.array(value.reshape(-1).astype(carried), mx.cpu(), carried)
    total = _reduce(group, flat, op).asnumpy()
    return total.astype(dtype, copy=False).reshape(value.shape)


def allgather(group: Group, value: NDArray) -> NDArray:
    _refuse_gradient("allgather", value, "allgather or gather of kvstore_hvd.nn")
    with mxcompat.untracked():
        rows = agree_on_rows(group, value, "kv.allgather()")
        whole = gather_unchecked(group, mxcompat.legacy(value), rows, "allgather")
        return mxcompat.like(whole, value)


def agree_on_rows(group: Group, value: NDArray, what: str) -> list[int]:
    """Each rank's number of rows, once it is clear that they can be joined."""
    array = _checked("allgather", value, rows=True)
    meet(group, what, **_row_facts(array))
    return group.gather_counts(array.shape[0])


def reducescatter(group: Group, value: NDArray, op: str) -> NDArray:
    _refuse_gradient("reducescatter", value, "your rows of kvstore_hvd.nn.allreduce(x, kv)")
    with mxcompat.untracked():
        array = _checked("reducescatter", value, rows=True)
        op = _checked_op("reducescatter", op, ("sum", "mean"), value)
        meet(group, "kv.reducescatter()", shape=array.shape, dtype=dtype_name(array), op=op)
        if not _is_mean_of_halves(array, op):
            return mxcompat.like(blocking.reducescatter(group, array, "reducescatter", op), value)
        own = blocking.reducescatter(group, array.astype("float32"), "reducescatter", op)
        return mxcompat.like(
            own.astype("float16") if own.size else empty_like(array, own.shape), value
        )


def alltoall(group: Group, value: NDArray, splits: Any) -> NDArray:
    _refuse_gradient("alltoall", value, "your rows of kvstore_hvd.nn.allgather(x, kv)")
    with mxcompat.untracked():
        return _alltoall(group, value, splits)


def _alltoall(group: Group, value: NDArray, splits: Any) -> NDArray:
    array = _checked("alltoall", value, rows=True)
    rows = array.shape[0]
    own = _row_splits(splits, rows, group.size)
    meet(group, "kv.alltoall()", **_row_facts(array))
    plans = group.gather_objects((rows, own))
    for rank, (held, counts) in enumerate(plans):
        if len(counts) != group.size or sum(counts) != held or min(counts) < 0:
            raise ValueError(
                f"alltoall: rank {rank} cannot send its {held} rows as {counts}. Give splits: "
                f"{group.size} counts, none negative, that add up to the number of rows."
            )
    table = [counts for _, counts in plans]
    return mxcompat.like(blocking.alltoall(group, array, table, "alltoall"), value)


def _row_splits(splits: Any, rows: int, size: int) -> list[int]:
    if splits is None:
        return [rows // size] * size
    counts = splits.asnumpy().tolist() if isinstance(splits, NDArray) else splits
    try:
        return [
            int(c) if isinstance(c, float) and c.is_integer() else operator.index(c) for c in counts
        ]
    except TypeError:
        raise TypeError(f"alltoall: splits must be whole numbers of rows, not {splits}.") from None


def _row_facts(array: NDArray) -> dict[str, object]:
    return {"the shape of a row": array.shape[1:], "dtype": dtype_name(array)}


def _checked(call: str, value: object, rows: bool = False) -> NDArray:
    if not isinstance(value, NDArray) or value.stype != "default":
        others = ", a NumPy array or a number" if call == "allreduce" else ""
        raise TypeError(f"{call} takes a dense MXNet array{others}, not {type(value).__name__}.")
    if dtype_name(value) not in DTYPES:
        raise TypeError(f"{call} cannot send {dtype_name(value)}. Cast to one of {DTYPES}.")
    if rows and not value.shape:
        raise ValueError(f"{call} works on rows, and a 0-d array has none. Reshape it to (1,).")
    return mxcompat.legacy(value)


def _checked_op(call: str, op: str, valid: Collection[str], value: NDArray | None = None) -> str:
    name = str(op).strip().lower()
    if name not in valid:
        raise ValueError(f"{call}: op must be one of {', '.join(valid)}, not {op!r}.")
    if name == "mean" and value is not None and not dtype_name(value).startswith("float"):
        raise TypeError(f"{call}: the mean of {dtype_name(value)} would be cut. Cast to a float.")
    return name
