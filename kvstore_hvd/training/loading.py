"""Makes a DataLoader fit for a run that is stopped and resumed.

Its batches are counted by batches.py. The random numbers of a batch depend on its place in the
epoch, not on the worker that happens to load it.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

from mxnet.gluon.data import BatchSampler, DataLoader

from kvstore_hvd import hooks, randomness
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.randomness import held
from kvstore_hvd.reach import DataReach
from kvstore_hvd.training import sampler as samplers
from kvstore_hvd.training.batches import Batches, Counted, drawing
from kvstore_hvd.training.loading_threads import ThreadedPass
from kvstore_hvd.training.sampler import DistributedSampler

_THREADS = "horovod_threads"


class Placed(list[Any]):
    """A batch's indices, with what its random numbers are to follow from."""

    def __init__(self, indices: Iterable[Any], seeds: list[int], place: tuple[int, ...]) -> None:
        super().__init__(indices)
        self.seeds, self.place = seeds, place


def install() -> None:
    _hook_prefetching()
    _hook_loader()
    _hook_batch_sampler()


def _hook_prefetching() -> None:
    @wrap(loaders.Prefetcher, "__init__")
    def construct(
        original: Method,
        self: object,
        pool: object,
        batchify: object,
        batch_sampler: object,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Counts the batches that are prefetched."""
        original(self, pool, batchify, Counted(batch_sampler, prefetched=True), *args, **kwargs)

    @wrap(loaders.Prefetcher, loaders.FETCH_NEXT)
    def fetch(original: Method, prefetcher: object) -> None:
        """Seeds a worker by the batch's place in the epoch."""
        if not (batches := _batches_of(prefetcher)):
            return original(prefetcher)
        if (samples := next(batches, None)) is None:
            return
        seeding = None
        if isinstance(samples, Placed):
            seeding, samples = (samples.seeds, samples.place), list(samples)
        for sampler, move in batches.undelivered[-1].items():
            seeding = _scripts_seeds(sampler), samplers.place_of(sampler, move.position)
        pool, call = loaders.pool(prefetcher), loaders.task(prefetcher, samples)
        if not seeding:
            result = pool.apply_async(call[0], call[1:])
        elif loaders.has_threads(prefetcher):
            result = (
                vars(prefetcher).setdefault(_THREADS, ThreadedPass(pool)).submit(*seeding, call)
            )
        else:
            result = pool.apply_async(load_in_worker, (*seeding, *call))
        loaders.expect(prefetcher, result)

    @wrap(loaders.Prefetcher, "__next__")
    def hand_over(original: Method, prefetcher: object) -> object:
        """Moves the sampler when the script gets a batch."""
        try:
            return original(prefetcher)
        finally:
            if batches := _batches_of(prefetcher):
                batches.deliver()

    def close(prefetcher: object) -> None:
        if batches := _batches_of(prefetcher):
            batches.close()

    hooks.assign(loaders.Prefetcher, "__del__", close, "Notes that the script has left a pass.")


def load_in_worker(seeds: Sequence[int], place: Sequence[int], *call: Any) -> Any:
    """A worker's task, which also seeds the generators that the data set holds."""
    with held.branched(DataReach(loaders.used_by(*call)).generators, place):
        return randomness.run_seeded(seeds, place, *call)


def _batches_of(prefetcher: object) -> Batches | None:
    """None for a pass that began before the first store, and so has no sampler of ours."""
    found = loaders.batches_of(prefetcher)
    return found if isinstance(found, Batches) else None


def _hook_loader() -> None:
    @wrap(DataLoader, "__iter__")
    def iterate(original: Method, loader: DataLoader) -> Iterator[object]:
        """Counts the batches, and drops those prefetched before a checkpoint was loaded."""
        batches = loaders.batch_sampler(loader)
        if isinstance(sampler := loaders.sampler_of(batches), DistributedSampler):
            samplers.forget_first_look(sampler, loaders.batch_size(batches))
        early = loaders.prefetched_pass(loader)
        if isinstance(early, loaders.Prefetcher) and (begun := _batches_of(early)):
            queued = begun.undelivered
            if not all(samplers.is_current(*pair) for moves in queued for pair in moves.items()):
                loader.clean()
        iterator = original(loader)
        if loaders.has_workers(loader) or not inspect.isgenerator(iterator):
            return iterator
        return with_batch_sampler(loader, Counted(batches, prefetched=False), lambda: iterator)


def with_batch_sampler(
    loader: DataLoader, stand_in: Iterable[Any], begin: Callable[[], Iterator[object]]
) -> Iterator[object]:
    """A pass of a loader asks for the batch sampler once, before it gives its first batch."""
    own = loaders.batch_sampler(loader)
    loaders.set_batch_sampler(loader, stand_in)
    try:
        iterator = begin()
        first = [next(iterator)]
    except StopIteration:
        return
    finally:
        loaders.set_batch_sampler(loader, own)
    yield first.pop()
    yield from iterator


def _hook_batch_sampler() -> None:
    @wrap(BatchSampler, "__iter__")
    def iterate(original: Method, batches: BatchSampler) -> Iterator[list[int]]:
        """Lets a checkpoint hold the samples that roll over to the next epoch."""
        sampler = loaders.sampler_of(batches)
        if not isinstance(sampler, DistributedSampler):
            return original(batches)
        own = rolling(original, batches, sampler)
        return own if drawing() else Batches(own).delivered()

    def rolling(
        original: Method, batches: BatchSampler, sampler: DistributedSampler
    ) -> Iterator[list[int]]:
        if samplers.resumed_carried(sampler) is not None:
            loaders.set_leftover(batches, [])  # the sampler brings those of the checkpoint
        yield from original(batches)
        if (reader := drawing()) and sampler in reader.draws:
            reader.draws[sampler].leftover = tuple(loaders.leftover(batches))

    @wrap(BatchSampler, "__len__")
    def count(original: Method, batches: BatchSampler) -> int:
        """Counts the samples that a checkpoint has rolled over."""
        sampler = loaders.sampler_of(batches)
        carried = (
            samplers.resumed_carried(sampler) if isinstance(sampler, DistributedSampler) else None
        )
        if carried is not None and not drawing():
            loaders.set_leftover(batches, carried)
        return original(batches)


def _scripts_seeds(sampler: DistributedSampler) -> list[int]:
    """A digest of each generator, so that the script's own seeds reach the workers."""
    if not (seeds := samplers.worker_seeds(sampler)):
        seeds += randomness.digests()
    return seeds
