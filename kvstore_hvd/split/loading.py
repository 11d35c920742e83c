"""Gives every rank one process's whole batches from a DataLoader, and divides the work of loading.

Every rank runs the sampler, so the script's generators move as in one process. What happens to a
batch's indices then depends on the loader:

    no workers, or threads   each rank loads its share of the samples, all get all of them, and each
                             makes the batch. So padding to the longest sample is one process's.
    worker processes         the ranks take turns at whole batches, and hand each to the others.

Transforms draw from a stream of each rank's own, which leaves the script's generators alike on all
ranks. Samples that cannot be pickled are loaded by every rank, from those generators.

A data set may keep a state, such as a generator of its own or a place in a stream, and then all
ranks would load the same samples. Once data_state.py has found one, the first rank loads alone, as
one process does.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from multiprocessing.pool import Pool, ThreadPool
from typing import Any, Callable, NamedTuple

import wrapt
from mxnet.gluon.data import DataLoader, Dataset

from kvstore_hvd import randomness
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import generators, loaders
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.process import log
from kvstore_hvd.reach import DataReach
from kvstore_hvd.split import agreement, data_state, iterators, lockstep, parcels
from kvstore_hvd.split.effects import roles
from kvstore_hvd.split.parcels import UnsendableError
from kvstore_hvd.training.loading import load_in_worker

_passes = itertools.count()
_thread = threading.local()
# A loader with workers is known by its pool.
_has_state: weakref.WeakKeyDictionary[DataLoader | Pool, bool] = weakref.WeakKeyDictionary()


def install(group: Group, balancer: Balancer) -> None:
    @wrap(DataLoader, "__iter__")
    def iterate(original: Method, loader: DataLoader) -> Iterator[object]:
        """Divides the samples of a loader without workers among the ranks."""
        return (
            original(loader) if loaders.has_workers(loader) else _batches(group, balancer, loader)
        )

    def hook_gluonnlp(module: Any) -> None:
        _hook_prefetcher(group, balancer, getattr(module, loaders.Prefetcher.__name__))

    _hook_prefetcher(group, balancer, loaders.Prefetcher)
    wrapt.register_post_import_hook(hook_gluonnlp, "gluonnlp.data.dataloader")
    iterators.install(group)


def _batches(group: Group, balancer: Balancer, loader: DataLoader) -> Iterator[object]:
    dataset = loaders.dataset(loader)
    for own in loaders.batch_sampler(loader):
        samples = _divided(group, balancer, loader, dataset, _agreed(group, list(own)))
        with lockstep.alone():
            batch = loaders.make_batch(loader, samples)
        yield batch


def _divided(
    group: Group,
    balancer: Balancer,
    loader: DataLoader | Pool,
    dataset: Any,
    indices: Sequence[Any],
) -> list[Any]:
    """A batch's samples, which each rank has helped to load unless the data set has a state."""
    if not lockstep.in_step() or loaders.only_looks_up(dataset):
        return _all_alone(dataset, indices)
    roles.divided_data_sets.update([Dataset, type(dataset)])  # it may wrap another
    if _has_state.get(loader):
        span = 0, 0 if group.rank else len(indices)
    elif loader in _has_state or len(indices) < 2:
        span = balancer.spans(len(indices))[group.rank]
    else:
        shares, has_state = data_state.try_shares(group, dataset, indices, next(_passes))
        _note_state(group, loader, type(dataset).__name__, has_state)
        return _opened(shares, dataset, indices)
    return _samples(group, loader, dataset, indices, span)


def _agreed(group: Group, indices: Sequence[Any]) -> Sequence[Any]:
    """The first rank's, in case the sampler has a generator of its own that nothing has seeded."""
    if not lockstep.in_step():
        return indices
    digest = zlib.crc32(repr(list(indices)).encode())
    if agreement.meet(group, "the next batch of a DataLoader", hints={"samples": digest}):
        return group.broadcast_object(indices, 0)
    return indices


def _samples(
    group: Group, loader: DataLoader | Pool, dataset: Any, indices: Sequence[Any], span: Span
) -> list[Any]:
    """All of them, of which this rank loads the `span`. If that changes the data set on any rank,
    only the first rank's share is one process's, and so that rank goes on to load the rest."""
    threads = loader if isinstance(loader, Pool) else None
    load = functools.partial(_load, group.rank, dataset, indices[slice(*span)], threads)
    reach = DataReach([dataset] if _has_state.get(loader) is False else [])
    with randomness.for_loading(group.rank):
        own = parcels.pack(load)
    shares, changes, (end, *_) = zip(*group.gather_objects((own, reach.has_changed(), span[1])))
    if not any(changes):
        return _opened(shares, dataset, indices)
    _note_state(group, loader, type(dataset).__name__, True)
    first, rest = _opened(shares[:1], dataset, indices[:end]), indices[end:]
    return first + _samples(group, loader, dataset, rest, (0, 0 if group.rank else len(rest)))


def _note_state(group: Group, loader: DataLoader | Pool, name: str, has_state: bool) -> None:
    _has_state[loader] = has_state
    if has_state and group.rank == 0:
        _say_undivided(name)


@functools.cache
def _say_undivided(name: str) -> None:
    log.trace(
        f"kvstore_hvd: --split loads a {name} on one rank, since it has a state, such as a "
        "generator, a count or a cache. The result is right, and the loading no faster."
    )


def _opened(shares: Sequence[bytes], dataset: Any, indices: Sequence[Any]) -> list[Any]:
    with contextlib.suppress(UnsendableError):
        return [sample for parcel in shares for sample in parcels.unpack(parcel)]
    return _all_alone(dataset, indices)


def _all_alone(dataset: Any, indices: Sequence[Any]) -> list[Any]:
    with lockstep.alone():
        return [dataset[index] for index in indices]


def _load(rank: int, dataset: Any, indices: Sequence[Any], threads: Pool | None) -> list[Any]:
    def in_thread(index: Any) -> Any:
        # MXNet has generators for each thread, and starts all of them from one seed.
        if not hasattr(_thread, "is_seeded"):
            _thread.is_seeded = True
            generators.seed(zlib.crc32(repr((rank, index)).encode()) >> 1)
        return dataset[index]

    return threads.map(in_thread, indices) if threads else [dataset[index] for index in indices]


def _hook_prefetcher(group: Group, balancer: Balancer, kind: type) -> None:
    @wrap(kind, "__init__")
    def construct(
        original: Method,
        self: object,
        pool: Pool,
        batchify: object,
        batch_sampler: object,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Has the workers of all ranks share the loading."""
        if not lockstep.in_step():
            return original(self, pool, batchify, batch_sampler, *args, **kwargs)
        shared = _SharedPool(group, balancer, pool, kwargs.get("timeout"))
        original(self, shared, batchify, batch_sampler, *args, **kwargs)
        # Fetching further ahead keeps all ranks' workers busy. With another sampler, that could
        # change the order in which it and the script draw their numbers. And a state would move
        # further than one process's, in a pass that the script leaves early.
        if loaders.draws_once(batch_sampler) and not _has_state.get(pool):
            for _ in range(kwargs.get("prefetch", 0) * (group.size - 1)):
                getattr(self, loaders.FETCH_NEXT)()


class _Result(NamedTuple):
    """Stands in for the result of a pool's task."""

    fetch: Callable[[float | None], object]

    def get(self, timeout: float | None = None) -> object:
        return self.fetch(timeout)


class _SharedPool:
    """Stands in for a loader's pool during one pass."""

    def __init__(self, group: Group, balancer: Balancer, pool: Pool, timeout: float | None) -> None:
        self._group, self._balancer, self._pool, self._timeout = group, balancer, pool, timeout
        self._seeds, self._pass, self._batches = randomness.digests(), next(_passes), 0
        self.terminate = pool.terminate

    def apply_async(self, load: Method, arguments: tuple[Any, ...]) -> _Result:
        # The indices come first. With a DistributedSampler its seeds do, which are alike anyway.
        arguments = _agreed(self._group, arguments[0]), *arguments[1:]
        if isinstance(self._pool, ThreadPool):
            return _Result(lambda _: self._by_threads(load, arguments))
        place, owner = (self._pass, self._batches), (self._pass + self._batches) % self._group.size
        self._batches += 1
        task = self._seeds, place, load, *arguments
        if self._pool not in _has_state and lockstep.in_step():
            self._hold_trial(task)
        run: Method = load_in_worker
        if _has_state.get(self._pool):
            owner, run = 0, randomness.run_seeded
        submit = functools.partial(self._pool.apply_async, run, task)
        begun = submit() if owner == self._group.rank else None
        return _Result(functools.partial(self._hand_out, owner, begun, submit))

    def _hold_trial(self, task: tuple[Any, ...]) -> None:
        differs = False
        if self._group.rank == 1:
            trial = self._pool.apply_async(data_state.try_in_worker, task)
            try:
                differs = trial.get(self._timeout and 2 * self._timeout)
            except Exception:  # The first rank's workers will meet it where one process does.
                differs = True
        _note_state(self._group, self._pool, "DataLoader", self._group.broadcast_object(differs, 1))

    def _by_threads(self, load: Method, arguments: tuple[Any, ...]) -> object:
        """Threads share the script's generators, so they may run only while the script waits."""
        if load is loaders.load_in_thread and lockstep.in_step():
            indices, batchify, dataset = arguments
            agreement.meet(self._group, "loading a DataLoader's batch")
            samples = _divided(self._group, self._balancer, self._pool, dataset, indices)
            with lockstep.alone():
                return batchify(samples)
        with lockstep.alone():
            return load(*arguments)

    def _hand_out(self, owner: int, begun: Any, submit: Method, timeout: float | None) -> bytes:
        """A worker's result is a pickle whose arrays lie in memory that only its parent can map."""
        if not lockstep.in_step():
            return (begun or submit()).get(timeout)
        own = parcels.pack(lambda: pickle.loads(begun.get(timeout))) if begun else None
        agreement.meet(self._group, "loading a DataLoader's batch")
        return parcels.as_pickle(self._group.broadcast_object(own, owner))
