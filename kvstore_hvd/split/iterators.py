"""Makes the iterators that work in threads give the same batches on all ranks.

Most iterators need no help, since all ranks run them from the same seeds. But what a thread draws
depends on when it runs. So an iterator with threads or processes that we cannot reach runs on the
first rank alone, which hands out each batch. A PrefetchingIter does its work without a thread.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Callable

import mxnet as mx
import wrapt

from kvstore_hvd.comm.group import Group
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.split import lockstep, parcels

_HANDED = "horovod_batch"  # the attribute of a reader of images that holds its latest batch
_GETTERS: dict[str, Callable[[Any], object]] = {
    "getdata": lambda batch: batch.data[0],
    "getlabel": lambda batch: batch.label[0],
    "getpad": lambda batch: batch.pad,
    "getindex": lambda batch: batch.index,
}


def install(group: Group) -> None:
    _hook_image_readers(group)
    _hook_prefetching()
    for kind in filter(None, (loaders.NativeLoader, loaders.MODULE.DataLoaderV1)):
        _hook_loader(group, kind)
    wrapt.register_post_import_hook(
        lambda module: _hook_loader(group, module.DatasetLoader), "gluonnlp.data.datasetloader"
    )


def _hook_loader(group: Group, kind: type) -> None:
    @wrap(kind, "__iter__")
    def iterate(original: Method, loader: object) -> Iterator[object]:
        """Hands the first rank's batches to all."""
        return handed(original, loader) if lockstep.in_step() else original(loader)

    def handed(original: Method, loader: object) -> Iterator[object]:
        def wrapped() -> Iterator[list[object]]:
            yield from ([batch] for batch in original(loader))

        advance = functools.partial(next, wrapped(), None)
        while found := _from_first_rank(group, loader, advance):
            yield found[0]


def _hook_image_readers(group: Group) -> None:
    reader = mx.io.MXDataIter

    @wrap(reader, "__init__")
    def construct(original: Method, self: object, *args: Any, **kwargs: Any) -> None:
        """Marks the native iterators that augment images in several threads."""
        original(self, *args, **kwargs)
        if "path_imgrec" in kwargs and lockstep.in_step():
            vars(self)[_HANDED] = None

    @wrap(reader, "next")
    def next_batch(original: Method, self: Any) -> object:
        """Hands the first rank's batch of images to all."""
        if not is_handed(self):
            return original(self)
        vars(self)[_HANDED] = _from_first_rank(group, self, lambda: original(self))
        return vars(self)[_HANDED]

    @wrap(reader, "iter_next")
    def advance(original: Method, self: Any) -> bool:
        """Hands the first rank's batch of images to all."""

        def load() -> object:
            if not original(self):
                return None
            parts = [self.getdata()], [self.getlabel()], self.getpad(), self.getindex()
            return mx.io.DataBatch(*parts)

        if not is_handed(self):
            return original(self)
        vars(self)[_HANDED] = _from_first_rank(group, self, load)
        return vars(self)[_HANDED] is not None

    def is_handed(self: object) -> bool:
        """Once it has been handed a batch, another rank's own iterator is behind."""
        is_behind = group.rank > 0 and vars(self).get(_HANDED) is not None
        return is_behind or (_HANDED in vars(self) and lockstep.in_step())

    def hook_getter(name: str) -> None:
        @wrap(reader, name)
        def get(original: Method, self: object) -> object:
            """Reads the batch that the first rank has handed out."""
            batch = vars(self).get(_HANDED)
            return _GETTERS[name](batch) if batch and is_handed(self) else original(self)

    for name in _GETTERS:
        hook_getter(name)


def _from_first_rank(group: Group, source: object, load: Callable[[], object]) -> Any:
    name = type(source).__name__
    if not lockstep.in_step():
        raise RuntimeError(
            f"The main thread has begun to read this {name}, and another goes on. Under --split "
            "the ranks share its batches, so read it in the main thread, or by PrefetchingIter."
        )
    return parcels.from_first_rank(group, f"the next batch of a {name}", load)


def _hook_prefetching() -> None:
    @wrap(mx.io.PrefetchingIter, "__init__")
    def construct(original: Method, self: Any, iters: Any, *args: Any, **kwargs: Any) -> None:
        """Fetches in the main thread, where all ranks draw alike."""
        if not lockstep.in_step():
            return original(self, iters, *args, **kwargs)
        iters = iters if isinstance(iters, list) else [iters]
        original(self, [_Empty(one) for one in iters], *args, **kwargs)
        for ready in self.data_ready:
            ready.wait()
            ready.clear()
        mx.io.PrefetchingIter.__del__(self)  # which only ends the threads
        self.iters, self.started = iters, True
        self.data_taken = [_Fetch(vars(self), number) for number in range(len(iters))]
        for fetch in self.data_taken:
            fetch.set()


class _Empty:
    """Describes an iterator's batches, and has none."""

    def __init__(self, described: Any) -> None:
        self.provide_data = described.provide_data

    def next(self) -> None:
        raise StopIteration


class _Fetch:
    """Stands in for the event that tells a PrefetchingIter's thread to fetch, and does so."""

    def __init__(self, attributes: dict[str, Any], number: int) -> None:
        self._attributes, self._number = attributes, number

    def set(self) -> None:
        own, number = self._attributes, self._number
        if not own["started"]:
            return
        try:
            own["next_batch"][number] = own["iters"][number].next()
        except StopIteration:
            own["next_batch"][number] = None
        own["data_ready"][number].set()
