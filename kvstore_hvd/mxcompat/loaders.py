"""The private side of a DataLoader, of the iterator that prefetches for it, and of its samplers."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import data
from mxnet.gluon.data import BatchSampler, DataLoader, dataloader
from mxnet.ndarray import NDArray

MODULE: Any = dataloader
Prefetcher = MODULE._MultiWorkerIter
WORKER_START, FETCH_NEXT = "_worker_initializer", "_push_next"
NativeLoader = getattr(MODULE, "_MXThreadedDataLoader", None)  # MXNet 2.0 has it
load_in_thread = MODULE._thread_worker_fn

dataset: Callable[[DataLoader], Any] = attrgetter("_dataset")
batchify: Callable[[DataLoader], Any] = attrgetter("_batchify_fn")
pool: Callable[[object], Any] = attrgetter("_worker_pool")
leftover: Callable[[BatchSampler], list[int]] = attrgetter("_prev")


def batch_sampler(loader: object) -> Any:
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


def task(prefetcher: Any, samples: Any) -> tuple[Any, ...]:
    """The function by which a worker loads a batch, and its arguments."""
    return prefetcher._worker_fn, samples, prefetcher._batchify_fn, prefetcher._dataset


def used_by(load: Any, _samples: object, batchify: object, own: object = None) -> list[object]:
    """The batchify function and the data set of a task, in the worker that runs it."""
    return [
        batchify,
        getattr(load, "__globals__", {}).get("_worker_dataset") if own is None else own,
    ]


def has_threads(prefetcher: Any) -> bool:
    return prefetcher._dataset is not None  # processes have their own


def expect(prefetcher: Any, result: object) -> None:
    """The next batch will come from `result.get`."""
    prefetcher._data_buffer[prefetcher._sent_idx] = result
    prefetcher._sent_idx += 1


def prefetch(loader: Any) -> int:
    return loader._prefetch if has_workers(loader) else 0


def is_plain(loader: object) -> bool:
    """Whether it is a DataLoader whose class makes its batches as MXNet's does, and has no
    `reset`, which might change the data."""
    is_stock = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    return is_stock and not hasattr(loader, "reset")


def in_python(loader: Any) -> Any:
    """Where it can, MXNet 2.0 loads in native code, which takes no indices from outside."""
    if not is_plain(loader) or getattr(loader, "_mx_iter", None) is None:
        return loader
    names = "dataset", "batch_sampler", "batchify_fn", "num_workers", "thread_pool", "prefetch"
    more = "pin_memory", "pin_device_id", "timeout"
    options = {name: vars(loader)[f"_{name}"] for name in names + more}
    return MODULE.DataLoader(try_nopython=False, **options)


def stop_reloading(loader: DataLoader) -> None:
    """MXNet 1.9's `auto_reload` begins each pass by itself."""
    if getattr(loader, "auto_reload", False):
        loader.auto_reload = False
        loader.clean()


def make_batch(loader: Any, samples: list[Any]) -> Any:
    batch = loader._batchify_fn(samples)
    if loader._pin_memory:
        return MODULE._as_in_context(batch, mx.cpu_pinned(loader._pin_device_id))
    return batch


def only_looks_up(samples: Any) -> bool:
    """Whether a data set is known to do nothing but index what is in memory."""
    kind = type(samples)
    if kind is data.ArrayDataset:
        return all(map(only_looks_up, samples._data))
    if kind is data.SimpleDataset:
        return only_looks_up(samples._data)
    if kind.__getitem__ is data.dataset._DownloadedDataset.__getitem__:
        return samples._transform is None
    return kind in (list, tuple, range, np.ndarray, NDArray, mx.np.ndarray)


def draws_once(batches: Any) -> bool:
    """Whether a batch sampler is known to settle a whole pass when that begins."""
    if type(batches) is not BatchSampler or batches._last_batch == "rollover":
        return False
    return type(batches._sampler) in (data.RandomSampler, data.SequentialSampler)
