"""The private side of a DataLoader, of the iterator that prefetches for it, and of its samplers."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable

from mxnet.gluon.data import BatchSampler, DataLoader, dataloader

MODULE: Any = dataloader
Prefetcher = MODULE._MultiWorkerIter
WORKER_START, FETCH_NEXT = "_worker_initializer", "_push_next"

leftover: Callable[[BatchSampler], list[int]] = attrgetter("_prev")


def batch_sampler(loader: object) -> object:
    return getattr(loader, "_batch_sampler", None)


def sampler_of(batches: object) -> object:
    return getattr(batches, "_sampler", None)


def batch_size(batches: object) -> int:
    return getattr(batches, "_batch_size", 0)


def set_leftover(batches: BatchSampler, samples: list[int]) -> None:
    vars(batches)["_prev"] = samples


def prefetched_pass(loader: DataLoader) -> Any:
    """What `auto_reload` has begun before the script asks for it, in MXNet 1.9."""
    return getattr(loader, "_iter", None)


def batches_of(prefetcher: Any) -> Any:
    """Its iterator over the batch sampler, unless making the prefetcher has failed."""
    return vars(prefetcher).get("_iter")


def set_batch_sampler(loader: DataLoader, batches: object) -> None:
    vars(loader)["_batch_sampler"] = batches


def has_workers(loader: DataLoader) -> bool:
    return bool(vars(loader).get("_num_workers"))


def submit(prefetcher: Any, samples: Any, around: Callable[..., object] | None) -> None:
    """Has a worker load a batch. A process runs `around(load, *arguments)`, if that is given."""
    call: tuple[Any, ...] = (
        prefetcher._worker_fn,
        samples,
        prefetcher._batchify_fn,
        prefetcher._dataset,
    )
    if around and prefetcher._dataset is None:  # threads are given the data set
        call = around, *call
    result = prefetcher._worker_pool.apply_async(call[0], call[1:])
    prefetcher._data_buffer[prefetcher._sent_idx] = result
    prefetcher._sent_idx += 1
