"""Gives every rank one process's whole batches from a DataLoader, and divides the work of loading.

Every rank runs the sampler, so the script's generators move as in one process. What happens to a
batch's indices then depends on the loader:

    no workers, or threads   each rank loads its share of the samples, all get all of them, and each
                             makes the batch. So padding to the longest sample is one process's.
    worker processes         the ranks take turns at whole batches, and hand each to the others.

Transforms draw from a stream of each rank's own, which leaves the script's generators alike on all
ranks. Samples that cannot be pickled are loaded by every rank, from those generators.

A data set may keep a state, such as a generator of its own or a place in a stream, and then all
ranks would load the same samples. So in a loader without workers, the first rank loads the whole
first batch, as one process does. If the others get something else, it goes on alone.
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
from mxnet.gluon.data import DataLoader

from kvstore_hvd import randomness
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import generators, loaders
from kvstore_hvd.plans.layout import Span, even_spans
from kvstore_hvd.process import log
from kvstore_hvd.randomness.state import State, Stream
from kvstore_hvd.split import agreement, iterators, lockstep, parcels
from kvstore_hvd.split.parcels import UnsendableError

_passes = itertools.count()
_thread = threading.local()
_has_state: weakref.WeakKeyDictionary[DataLoader, bool] = weakref.WeakKeyDictionary()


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
        indices = _agreed(group, list(own))
        if _has_state.get(loader):
            samples = _samples(group, dataset, indices, (0, 0 if group.rank else len(indices)))
        elif loader in _has_state or len(indices) < 2 or not _is_shared(dataset):
            samples = _samples(group, dataset, indices, balancer.spans(len(indices))[group.rank])
        else:
            samples = _samples_on_trial(group, loader, indices)
        with lockstep.alone():
            batch = loaders.make_batch(loader, samples)
        yield batch


def _agreed(group: Group, indices: Sequence[Any]) -> Sequence[Any]:
    """The first rank's, in case the sampler has a generator of its own that nothing has seeded."""
    if not lockstep.in_step():
        return indices
    digest = zlib.crc32(repr(list(indices)).encode())
    if agreement.meet(group, "the next batch of a DataLoader", hints={"samples": digest}):
        return group.broadcast_object(indices, 0)
    return indices


def _is_shared(dataset: Any) -> bool:
    return lockstep.in_step() and not loaders.only_looks_up(dataset)


def _samples(
    group: Group, dataset: Any, indices: Sequence[Any], span: Span, threads: Pool | None = None
) -> list[Any]:
    """All of them, of which this rank loads the `span`."""
    if _is_shared(dataset):
        load = functools.partial(_load, group.rank, dataset, indices[slice(*span)], threads)
        with randomness.for_loading(group.rank):
            own = parcels.pack(load)
        return _opened(group.gather_objects(own), dataset, indices)
    return _all_alone(dataset, indices)


def _samples_on_trial(group: Group, loader: DataLoader, indices: Sequence[Any]) -> list[Any]:
    """Finds out whether the data set has a state. Both loads of a share draw the same numbers."""

    def load(span: Span) -> bytes:
        stream = Stream(scripts.branch(f"loading {span} in trial {trial}"))
        stream.swap()
        try:
            return parcels.pack(lambda: [dataset[index] for index in indices[slice(*span)]])
        finally:
            stream.swap()

    dataset, spans = loaders.dataset(loader), even_spans(len(indices), group.size)
    scripts, trial = State.read(), next(_passes)
    own = list(map(load, [spans[group.rank]] if group.rank else spans))
    whole, *others = group.gather_objects(own)
    _has_state[loader] = whole[1:] != [parcel for (parcel,) in others]
    samples = _opened(whole, dataset, indices)
    if _has_state[loader] and group.rank == 0:
        _say_undivided(type(dataset).__name__)
    return samples


@functools.cache
def _say_undivided(name: str) -> None:
    log.trace(
        f"kvstore_hvd: --split loads a {name} on one rank, since its samples depend on more than "
        "their indices and the global generators. The result is right, and the loading no faster."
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
        # Fetching further ahead keeps all ranks' workers busy. With another sampler, that could
        # change the order in which it and the script draw their numbers.
        if "prefetch" in kwargs and loaders.draws_once(batch_sampler):
            kwargs["prefetch"] *= group.size
        original(self, _SharedPool(group, balancer, pool), batchify, batch_sampler, *args, **kwargs)


class _Result(NamedTuple):
    """Stands in for the result of a pool's task."""

    fetch: Callable[[float | None], object]

    def get(self, timeout: float | None = None) -> object:
        return self.fetch(timeout)


class _SharedPool:
    """Stands in for a loader's pool during one pass."""

    def __init__(self, group: Group, balancer: Balancer, pool: Pool) -> None:
        self._group, self._balancer, self._pool = group, balancer, pool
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
        submit = functools.partial(self._pool.apply_async, randomness.run_seeded, task)
        begun = submit() if owner == self._group.rank else None
        return _Result(functools.partial(self._hand_out, owner, begun, submit))

    def _by_threads(self, load: Method, arguments: tuple[Any, ...]) -> object:
        """Threads share the script's generators, so they may run only while the script waits."""
        if load is loaders.load_in_thread and lockstep.in_step():
            indices, batchify, dataset = arguments
            agreement.meet(self._group, "loading a DataLoader's batch")
            span = self._balancer.spans(len(indices))[self._group.rank]
            samples = _samples(self._group, dataset, indices, span, self._pool)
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
