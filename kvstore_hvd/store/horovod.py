"""The KVStore: keys and values in, collectives out."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import uuid
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Callable, TypeVar, cast

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import job, mxcompat
from kvstore_hvd.comm import collectives, handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import weights
from kvstore_hvd.errors import ArgumentValueError, CallOrderError, MXNetTypeError, MXNetValueError
from kvstore_hvd.events import store_opening, store_summed
from kvstore_hvd.files import StrPath, read_bytes, write_atomically
from kvstore_hvd.mxcompat.stores import PythonKVStore
from kvstore_hvd.native import clock
from kvstore_hvd.optim import states
from kvstore_hvd.options import Options
from kvstore_hvd.params.rows import pull_rows
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.store import arguments
from kvstore_hvd.store.arguments import KeyArgument, Values
from kvstore_hvd.store.context import Internals
from kvstore_hvd.store.keys import Key

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_stores: weakref.WeakValueDictionary[str, Horovod] = weakref.WeakValueDictionary()


def create(*, comm: object = None, **options: Any) -> Horovod:
    """The Horovod store, with options. docs/reference.md lists them."""
    return Horovod(comm=comm, **options)


def _in_turn(method: Method) -> Method:
    """A call's messages must not pass those of another thread's call on the same store."""

    @functools.wraps(method)
    def call(store: Horovod, *args: Any, **kwargs: Any) -> Any:
        with handshake.one_thread_at_a_time(internals(store).group):
            return method(store, *args, **kwargs)

    return cast(Method, call)


class Horovod(PythonKVStore):
    """A store that sums by Horovod allreduce. Every rank holds every value, so pulls are local.

    Methods that MXNet's own stores have mean what they mean there.
    """

    def __init__(self, *, comm: object = None, **options: Any) -> None:
        settings = Options.read(options)
        store_opening.emit()
        self._open(job.enter(settings, comm), settings, "horovod")

    def _open(self, group: Group, options: Options, type_name: str) -> None:
        self._internals = Internals(group, options)
        self._group, self._keys = self._internals.group, self._internals.keys
        self._type = type_name
        running = job.current()
        is_hidden = running.visible is not running.world
        self._local = (0, 1) if is_hidden else (running.local_rank, running.local_size)
        self._identity = uuid.uuid4().hex
        _stores[self._identity] = self

    def __deepcopy__(self, memo: dict[int, object]) -> Horovod:
        # Copying a Block copies the Trainer of its parameters, and so reaches the store.
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._identity, self.type, (self.rank, self.num_workers), self._local)

    def __repr__(self) -> str:
        return f"<{self._type} store, rank {self.rank} of {self.num_workers}>"

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def num_workers(self) -> int:
        return self._group.size

    @property
    def local_rank(self) -> int:
        """This process's number on its host, among all the job's ranks: use it to pick a GPU."""
        return self._local[0]

    @property
    def local_size(self) -> int:
        return self._local[1]

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != mx.kv.KVStoreBase.OPTIMIZER:
            raise ValueError(f"Unknown capability {capability!r}. The only one is 'optimizer'.")
        return True

    @mxcompat.untracked()
    def init(self, key: KeyArgument, value: Values) -> None:
        for one, arrays in self._single_values(key, value).items():
            self._keys.init(one, arrays[0])

    @mxcompat.untracked()
    def broadcast(self, key: KeyArgument, value: Values, out: Values, priority: int = 0) -> None:
        values = self._single_values(key, value)
        outputs = self._outputs(key, out, values)
        for one, arrays in values.items():
            self._keys.init(one, arrays[0])
        self._pull(outputs)

    @mxcompat.untracked()
    def push(self, key: KeyArgument, value: Values, priority: int = 0) -> None:
        self._push(self._pushable(key, value), priority)

    @mxcompat.untracked()
    def pull(
        self,
        key: KeyArgument,
        out: Values | None = None,
        priority: int = 0,
        ignore_sparse: bool = True,
    ) -> None:
        outputs = {
            one: [array for array in arrays if array.stype == "default" or not ignore_sparse]
            for one, arrays in arguments.by_key(key, out, "out").items()
        }
        for one, arrays in outputs.items():
            arguments.check_outputs(one, self._keys.value(one), arrays)
        self._pull(outputs)

    def pushpull(
        self, key: KeyArgument, value: Values, out: Values | None = None, priority: int = 0
    ) -> None:
        """Needs no `init`. It is queued at once, and any later read sees the result."""
        out = value if out is None else out
        if self._keys.pushpull_again(arguments.singles(key, value, out), priority):
            return
        with mxcompat.untracked():
            values = self._pushable(key, value)
            outputs = self._outputs(key, out, values)
            # Every input is read before any output is written, since they may be the same arrays.
            self._push(values, priority)
            self._pull(outputs)

    @mxcompat.untracked()
    def row_sparse_pull(
        self,
        key: KeyArgument,
        out: Values | None = None,
        priority: int = 0,
        row_ids: Values | None = None,
    ) -> None:
        outputs = arguments.by_key(key, out, "out")
        if isinstance(key, (list, tuple)) and isinstance(row_ids, NDArray):
            row_ids = [row_ids] * len(key)
        wanted = arguments.by_key(key, row_ids, "row_ids")
        for one in self._keys.in_order(outputs):
            table, arrays = self._keys.value(one), outputs[one]
            arguments.check_outputs(one, table, arrays)
            if any(array.stype != "row_sparse" for array in (table, *arrays)):
                raise MXNetTypeError(f"Key {one!r}: its value and out must both be row_sparse.")
            rows = wanted[one] * len(arrays) if len(wanted[one]) == 1 else wanted[one]
            if len(rows) != len(arrays):
                raise ArgumentValueError(f"Key {one!r}: give one row_ids, or one for each out.")
            for ids, array in zip(rows, arrays):
                pull_rows(table, ids, array, one)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"set_optimizer takes an mx.optimizer.Optimizer, not {optimizer!r}.")
        self._replace_updater(mx.optimizer.get_updater(optimizer))

    def _replace_updater(self, updater: Callable[[Key, NDArray, NDArray], None]) -> None:
        self._keys.updater = updater

    def _current_updater(self) -> object:
        replica = self._internals.replica()
        return self._keys.updater or (replica and replica.updater)

    def save_optimizer_states(self, fname: StrPath, dump_optimizer: bool = False) -> None:
        if not self._keys.updater and (replica := self._internals.replica()):
            replica.save_states(os.fspath(fname), dump_optimizer)
            return
        updater = self._optimizer_updater()
        optimizer = updater.optimizer if dump_optimizer else None
        write_atomically(fname, states.dump(updater.states, optimizer))

    def load_optimizer_states(self, fname: StrPath) -> None:
        if not self._keys.updater and (replica := self._internals.replica()):
            replica.load_states(os.fspath(fname))
            return
        updater = self._optimizer_updater()
        states.load(updater, read_bytes(fname), os.fspath(fname), self._keys.device_id())

    def set_gradient_compression(self, compression_params: Mapping[str, object]) -> None:
        self._keys.set_compression(Compression.read(compression_params))

    @_in_turn
    def allreduce(self, x: T, op: str = "sum") -> T:
        """The element-wise sum, mean, min, max or prod over all ranks, of an MXNet array, a NumPy
        array or a number."""
        if isinstance(x, (numbers.Real, np.ndarray, np.generic)):
            return collectives.allreduce_on_host(self._group, x, op)
        store_summed.emit(self._group, [])  # the sum is in a new array
        return cast(T, collectives.allreduce(self._group, x, op))

    @_in_turn
    def allgather(self, x: NDArray) -> NDArray:
        """Every rank's rows, in rank order. Ranks may have different numbers of rows, or none."""
        return collectives.allgather(self._group, x)

    @_in_turn
    def reducescatter(self, x: NDArray, op: str = "sum") -> NDArray:
        """This rank's rows of the sum or mean. The first `rows % ranks` ranks get one more."""
        return collectives.reducescatter(self._group, x, op)

    @_in_turn
    def alltoall(self, x: NDArray, splits: Sequence[int] | NDArray | None = None) -> NDArray:
        """Sends `splits[r]` rows to rank r, and returns those received, in rank order."""
        return collectives.alltoall(self._group, x, splits)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        handshake.meet(self._group, "kv.barrier()")
        weights.expect_edits(self._group)

    @_in_turn
    def broadcast_object(self, obj: T, root: int = 0) -> T:
        if root not in range(self.num_workers):
            raise ValueError(f"root must be a rank from 0 to {self.num_workers - 1}, not {root!r}.")
        handshake.meet(self._group, "kv.broadcast_object()", root=int(root))
        weights.expect_edits(self._group)
        return self._group.broadcast_object(obj, int(root))

    @_in_turn
    def allgather_object(self, obj: T) -> list[T]:
        handshake.meet(self._group, "kv.allgather_object()")
        return self._group.gather_objects(obj)

    def split(self, color: Hashable) -> Horovod | None:
        """A store over the ranks that pass the same colour; None for a colour of None.

        Every rank of the job must call it, also to split a store that is a subset itself.
        """
        group = job.current().groups.split(self._group, color)
        return None if group is None else derive(self, group)

    def stats(self) -> dict[str, float]:
        """This store's steps and collectives so far, and the bytes this rank has put into them.
        Also the seconds that the rank has spent, in all its stores, on waits, sums and updates."""
        return {**dataclasses.asdict(self._group.traffic), **clock.seconds()._asdict()}

    def _optimizer_updater(self) -> Updater:
        if not isinstance(updater := self._current_updater(), Updater):
            raise CallOrderError(
                "This store has no optimizer. Call set_optimizer first, or train a Trainer or "
                "Module on it."
            )
        return updater

    def _single_values(self, key: KeyArgument, value: Values) -> dict[Key, list[NDArray]]:
        values = arguments.by_key(key, value, "value")
        for one, arrays in values.items():
            if len(arrays) > 1:
                raise MXNetValueError(f"Key {one!r} can start from one value, not {len(arrays)}.")
        return values

    def _pushable(self, key: KeyArgument, value: Values) -> dict[Key, list[NDArray]]:
        values = arguments.sendable(key, value)
        for one, arrays in values.items():
            self._keys.check_push(one, arrays[0])
        return values

    def _outputs(
        self, key: KeyArgument, out: Values, values: dict[Key, list[NDArray]]
    ) -> dict[Key, list[NDArray]]:
        outputs = arguments.by_key(key, out, "out")
        for one, arrays in outputs.items():
            arguments.check_outputs(one, values[one][0], arrays)
        return outputs

    def _push(self, values: dict[Key, list[NDArray]], priority: int) -> None:
        for key in self._keys.in_order(values):
            self._keys.push(key, values[key], priority)

    def _pull(self, outputs: dict[Key, list[NDArray]]) -> None:
        for key in self._keys.in_order(outputs):
            self._keys.pull(key, outputs[key])


class _Detached(Horovod):
    """A store unpickled where the original does not live. It knows its rank, but has no peers."""

    def __init__(
        self, identity: str, type_name: str, place: tuple[int, int], local: tuple[int, int]
    ) -> None:
        self._identity, self._type, self._place, self._local = identity, type_name, place, local

    @property
    def rank(self) -> int:
        return self._place[0]

    @property
    def num_workers(self) -> int:
        return self._place[1]

    def __getattr__(self, name: str) -> Any:
        if name not in ("_group", "_keys", "_internals"):
            raise AttributeError(name)
        raise RuntimeError(
            "This store was unpickled, and cannot reach the ranks of its original. "
            "Make a new one with mx.kv.create('horovod')."
        )


def internals(store: Horovod) -> Internals:
    return store._internals  # noqa: SLF001


def derive(model: Horovod, group: Group | None = None, type_name: str | None = None) -> Horovod:
    """A new store with `model`'s settings, over other ranks or under another name."""
    store, theirs = Horovod.__new__(Horovod), internals(model)
    store._open(group or theirs.group, theirs.options, type_name or model.type)  # noqa: SLF001
    internals(store).keys.set_compression(theirs.keys.compression)
    return store


def _unpickle(identity: str, *description: Any) -> Horovod:
    return _stores.get(identity) or _Detached(identity, *description)
