"""Notes the order in which a source holds its data at first, and gives that to another instance.

NDArrayIter and many samplers shuffle in their constructors, or make a generator there. Without a
seed, a resumed script's source thus starts from another order than the saved one did. So we look
through the source's attributes before its first batch. A sampler's indices are noted as they are,
and of data only a digest of each row. A resume then moves rows and indices, but never brings in a
value that the script's own source lacks.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, nested
from kvstore_hvd.randomness import held
from kvstore_hvd.training.loader.parts import rebuilt

_FEW = 256  # a longer list or dict holds samples, and is not looked into
_MANY = 1 << 20  # more rows would take too long, so their order is left to the script's seed
_ROWS = 1024  # that are copied out of MXNet at a time
Slot = tuple[dict[Any, Any], Any]


class Start:
    """A source as it is before its first batch. With a `dataset`, it is a batch sampler."""

    def __init__(self, source: object, dataset: object | None) -> None:
        self._are_indices = dataset is not None
        self._slots = dict(slots(source, dataset))
        values = {path: owner[key] for path, (owner, key) in self._slots.items()}
        self._counters = {path: value for path, value in values.items() if _is_counter(value)}
        self._empty = [path for path, value in values.items() if type(value) is list and not value]
        notes = {path: self._note(value) for path, value in values.items()}
        self.order = zlib.compress(json.dumps(notes, default=_plain).encode(), 1)

    def rewind(self) -> None:
        """Undoes the passes so far, but for the order, which `arrange` sets."""
        first: dict[str, object] = {path: [] for path in self._empty}
        for path, value in (self._counters | first).items():
            owner, key = self._slots[path]
            owner[key] = value

    def arrange(self, order: bytes) -> None:
        for path, note in json.loads(zlib.decompress(order)).items():
            if note and path in self._slots:
                owner, key = self._slots[path]
                owner[key] = _arranged(owner[key], note)
        self.order = order

    def _note(self, value: Any) -> dict[str, Any] | None:
        if held.is_generator(value):
            return {"state": held.state_of(value)}
        if not self._are_indices:
            return _note_rows(value)
        if _has_rows(value) and not isinstance(value, NDArray):
            with contextlib.suppress(TypeError, ValueError):
                return {"indices": json.dumps(value, default=_indices)}
        return None


def slots(source: object, dataset: object | None = None) -> Iterator[tuple[str, Slot]]:
    """The attributes of a source, and of the samplers and iterators inside it."""
    data = [dataset, *getattr(dataset, "__dict__", {}).values()] if dataset is not None else []
    seen, due = {id(one) for one in data if not _is_counter(one)}, [("", source)]
    for path, holder in due:
        if id(holder) in seen:
            continue
        if isinstance(holder, (list, tuple)) and len(holder) <= _FEW:
            due += [(f"{path}{n}.", item) for n, item in enumerate(holder) if _is_source(item)]
        elif _is_source(holder) or (type(holder) is dict and len(holder) <= _FEW):
            seen.add(id(holder))
            owner: Any = holder if type(holder) is dict else vars(holder)
            for key, value in list(owner.items()):
                if id(value) not in seen:
                    yield f"{path}{key}", (owner, key)
                    due.append((f"{path}{key}.", value))


def digest(value: Any) -> int:
    """Of the values in a batch or a row."""
    found = hashlib.blake2b(digest_size=8)
    if isinstance(value, list) and value and isinstance(value[0], (int, np.integer)):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            value = np.array(value, "int64")
    for leaf in nested.leaves(value):
        if isinstance(leaf, NDArray):
            leaf = (leaf if leaf.stype == "default" else leaf.data).asnumpy()
        if isinstance(leaf, (np.ndarray, np.generic)):
            found.update(leaf.tobytes() if leaf.dtype != object else repr(leaf.shape).encode())
        elif isinstance(leaf, (str, bytes, int, float, range)):
            found.update(repr(leaf).encode())
        elif isinstance(leaf, mx.io.DataBatch):
            # Threads may crop and flip the same images differently in each run.
            found.update(str(digest([leaf.label or leaf.data, leaf.pad])).encode())
    return int.from_bytes(found.digest(), "little")


def _is_source(value: object) -> bool:
    is_data = isinstance(value, (mx.gluon.data.Dataset, NDArray, np.ndarray))
    return isinstance(value, Iterable) and hasattr(value, "__dict__") and not is_data


def _is_counter(value: object) -> bool:
    return value is None or isinstance(value, (int, float, np.number))


def _has_rows(value: object) -> bool:
    if isinstance(value, NDArray):
        return (
            value.stype == "default" and value.ndim > 0 and value.size > 0 and len(value) <= _MANY
        )
    if type(value) is np.ndarray:
        return value.ndim > 0 and len(value) <= _MANY
    return type(value) is list and len(value) <= _MANY


def _rows(value: Any) -> list[int]:
    if isinstance(value, NDArray):
        starts = range(0, len(value), _ROWS)
        chunks = (value[start : min(start + _ROWS, len(value))].asnumpy() for start in starts)
        return [row for chunk in chunks for row in _rows(chunk)]
    if isinstance(value, list) or value.dtype == object:
        return list(map(digest, value))
    hashes = (hashlib.blake2b(row.tobytes(), digest_size=8) for row in value)
    return [int.from_bytes(one.digest(), "little") for one in hashes]


def _note_rows(value: Any) -> dict[str, Any] | None:
    note: dict[str, Any] = {"rows": _rows(value)} if _has_rows(value) else {}
    if isinstance(value, (list, tuple)) and len(value) <= _FEW:
        note["items"] = list(map(_note_rows, value))
    return note or None


def _arranged(value: Any, note: dict[str, Any] | None) -> Any:
    if not note:
        return value
    if "state" in note and held.is_generator(value):
        state = note["state"]
        is_pythons = isinstance(value, random.Random)
        held.set_state(value, (state[0], tuple(state[1]), state[2]) if is_pythons else state)
    elif "indices" in note and isinstance(value, (list, np.ndarray)):
        own, saved = json.loads(json.dumps(value, default=_indices)), json.loads(note["indices"])
        leaves = [sorted(map(repr, nested.leaves(one))) for one in (own, saved)]
        if own != saved and len(own) == len(saved) and leaves[0] == leaves[1]:
            return _like(value, saved)
    elif (
        "rows" in note and _has_rows(value) and sorted(own := _rows(value)) == sorted(note["rows"])
    ):
        return value if own == note["rows"] else _moved(value, own, note["rows"])
    elif isinstance(value, (list, tuple)) and len(value) == len(note.get("items", ())):
        return rebuilt(value, list(map(_arranged, value, note.get("items", ()))))
    return value


def _moved(value: Any, own: list[int], saved: list[int]) -> Any:
    places = np.empty(len(own), "int64")
    places[np.array(saved, "uint64").argsort()] = np.array(own, "uint64").argsort()
    if isinstance(value, NDArray):
        return mxcompat.like(
            mx.nd.array(value.asnumpy()[places], value.context, value.dtype), value
        )
    return [value[place] for place in places] if isinstance(value, list) else value[places]


def _like(model: Any, plain: Any) -> Any:
    """JSON has made lists of all tuples and arrays."""
    if isinstance(model, np.ndarray):
        return np.array(plain, model.dtype)
    if not (isinstance(model, (list, tuple)) and model and isinstance(plain, list)):
        return plain
    return rebuilt(model, [_like(model[n % len(model)], item) for n, item in enumerate(plain)])


def _indices(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "iu":
        return value.tolist()
    raise TypeError("These are no indices.")


def _plain(value: Any) -> Any:
    return value.tolist()
