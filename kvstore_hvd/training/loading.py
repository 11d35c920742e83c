"""Makes a DataLoader's workers fit for a run that is stopped and resumed.

A DistributedSampler counts a batch when the script gets it, not when a worker fetches it. The
random numbers of a batch depend on its place in the epoch, not on the worker that happens to load
it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

from mxnet.gluon.data import BatchSampler, DataLoader

from kvstore_hvd import randomness
from kvstore_hvd.frontends.wrapping import Method, wrap
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.training import sampler as samplers
from kvstore_hvd.training.sampler import DistributedSampler, Moves

_QUEUE = "horovod_moves"


def install() -> None:
    _hook_prefetching()
    _hook_rollover()


def _hook_prefetching() -> None:
    @wrap(loaders.Prefetcher, loaders.FETCH_NEXT)
    def fetch(_: Method, prefetcher: object) -> None:
        with samplers.drawing_ahead() as moves:
            samples = loaders.draw(prefetcher)
        _queue(prefetcher).append(moves)
        if samples is not None:
            around = None
            for sampler, move in moves.items():
                around = functools.partial(_seeded, _scripts_seeds(sampler), move.seed)
            loaders.submit(prefetcher, samples, around)

    @wrap(loaders.Prefetcher, "__next__")
    def hand_over(original: Method, prefetcher: object) -> object:
        try:
            return original(prefetcher)
        finally:
            # The entry after the last batch's has the samples that were too few for another.
            for sampler, move in _queue(prefetcher).popleft().items() if _queue(prefetcher) else ():
                samplers.deliver(sampler, move)

    @wrap(DataLoader, "__iter__")
    def iterate(original: Method, loader: DataLoader) -> Iterator[object]:
        batches = loaders.batch_sampler(loader)
        if isinstance(sampler := loaders.sampler_of(batches), DistributedSampler):
            samplers.forget_first_look(sampler, loaders.batch_size(batches))
        if isinstance(early := loaders.prefetched_pass(loader), loaders.Prefetcher):
            moves = [pair for moves in _queue(early) for pair in moves.items()]
            if not all(samplers.is_current(*pair) for pair in moves):
                loader.clean()
        return original(loader)


def _hook_rollover() -> None:
    @wrap(BatchSampler, "__iter__")
    def iterate(original: Method, batches: BatchSampler) -> Iterator[list[int]]:
        sampler = loaders.sampler_of(batches)
        if isinstance(sampler, DistributedSampler) and loaders.rolls_over(batches):
            return rolling(original, batches, sampler)
        return original(batches)

    def rolling(
        original: Method, batches: BatchSampler, sampler: DistributedSampler
    ) -> Iterator[list[int]]:
        if (carried := samplers.own_carried(sampler)) is not None:
            loaders.set_leftover(batches, carried)
        yield from original(batches)
        if left := loaders.leftover(batches):
            samplers.roll_over(sampler, len(left))


def _queue(prefetcher: object) -> collections.deque[Moves]:
    """For each batch that is on its way, where it takes the samplers."""
    return vars(prefetcher).setdefault(_QUEUE, collections.deque())


def _scripts_seeds(sampler: DistributedSampler) -> list[int]:
    """A digest of each generator, so that the script's own seeds reach the workers."""
    if not (seeds := samplers.worker_seeds(sampler)):
        seeds += randomness.digests()
    return seeds


def _seeded(seeds: list[int], place: tuple[int, ...], load: Method, *arguments: object) -> object:
    randomness.seed_worker(seeds, place)
    return load(*arguments)
