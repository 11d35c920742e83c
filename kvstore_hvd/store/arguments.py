"""The forms in which MXNet's stores take keys and values, checked before anything is sent."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Union

from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm.process_set import DTYPES
from kvstore_hvd.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    MXNetTypeError,
    MXNetValueError,
)
from kvstore_hvd.store.keys import Key

KeyArgument = Union[Key, Sequence[Key]]
Values = Union[NDArray, Sequence["Values"]]


def by_key(key: KeyArgument, value: Values | None, role: str) -> dict[Key, list[NDArray]]:
    """One key or a list; for each, one array or one a device. A repeated key pools its arrays."""
    if isinstance(key, (list, tuple)):
        if not isinstance(value, (list, tuple)) or len(value) != len(key):
            raise ArgumentValueError(
                f"Keys {list(key)!r} need a list of {len(key)} as their {role}."
            )
        grouped: dict[Key, list[NDArray]] = {}
        for one, entry in zip(key, value):
            for found, arrays in by_key(one, entry, role).items():
                grouped.setdefault(found, []).extend(arrays)
        return grouped
    if not isinstance(key, (str, numbers.Integral)):
        raise ArgumentTypeError(f"A key must be an int or a str, not {key!r}.")
    given = value if isinstance(value, (list, tuple)) else [value]
    arrays = [mxcompat.legacy(array) for array in given if isinstance(array, NDArray)]
    if not arrays or len(arrays) < len(given):
        raise ArgumentTypeError(f"Key {key!r}: {role} must be an MXNet array or a list of them.")
    return {key if isinstance(key, str) else int(key): arrays}


def singles(key: object, value: object, out: object) -> list[tuple[Key, NDArray, NDArray]]:
    """Each key with its value and its output, if it has one of each and shares memory with no
    other key. For any other call, valid or not, the list is empty."""
    if type(key) is int or type(key) is str:
        source, target = _single(value), _single(out)
        if source is None or target is None:
            return []
        own = mxcompat.legacy(source)
        return [(key, own, own if target is source else mxcompat.legacy(target))]
    lists = [one for one in (key, value, out) if isinstance(one, (list, tuple))]
    if len(lists) < 3 or len(set(map(len, lists))) > 1:
        return []
    calls = [singles(*call) for call in zip(*lists)]
    if any(len(found) != 1 for found in calls):
        return []
    memory = [{mxcompat.storage_id(array.handle) for array in found[0][1:]} for found in calls]
    distinct = len(set().union(*memory)) == sum(map(len, memory))
    distinct_keys = len({found[0][0] for found in calls}) == len(calls)
    return [found[0] for found in calls] if distinct and distinct_keys else []


def _single(given: object) -> NDArray | None:
    array = given[0] if isinstance(given, (list, tuple)) and len(given) == 1 else given
    return array if isinstance(array, NDArray) else None


def sendable(key: KeyArgument, value: Values) -> dict[Key, list[NDArray]]:
    grouped = by_key(key, value, "value")
    for one, arrays in grouped.items():
        if any(array.stype == "csr" for array in arrays):
            raise MXNetTypeError(f"Key {one!r}: CSR arrays cannot be pushed. Use row_sparse.")
        if dtype_name(arrays[0]) not in DTYPES:
            raise MXNetTypeError(
                f"Key {one!r}: Horovod cannot send {dtype_name(arrays[0])}. "
                f"Cast to one of {', '.join(DTYPES)}."
            )
        if len(arrays) > 1:
            shapes = sorted({str(array.shape) for array in arrays})
            if len(shapes) > 1:
                raise MXNetValueError(f"Key {one!r}: its arrays differ: {' and '.join(shapes)}.")
            arrays[1:] = [_in_form_of(arrays[0], array) for array in arrays[1:]]
    return grouped


def check_outputs(key: Key, value: NDArray, outputs: list[NDArray]) -> None:
    for output in outputs:
        if output.shape != value.shape:
            raise MXNetValueError(
                f"Key {key!r} has shape {value.shape}, but out has {output.shape}."
            )


def _in_form_of(model: NDArray, array: NDArray) -> NDArray:
    array = array.astype(model.dtype, copy=False)
    return array if array.stype == model.stype else array.tostype(model.stype)
