"""Keeps MXNet from computing on the empty part that a rank gets of a very small batch.

Its operators would fail with errors that name no cause, or crash.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat, nested
from kvstore_hvd.hooks import Method, wrap

# The arrays of each loader's latest empty part by their ids, with the size of that batch.
_latest: dict[int, tuple[NDArray, int]] = {}
_forgetters = weakref.WeakKeyDictionary[object, Callable[[], object]]()


def note(loader: object, part: Any, size: int) -> None:
    _install()
    if loader in _forgetters:
        _forgetters[loader]()
    found = {id(array): (array, size) for array in _arrays(part)}
    _latest.update(found)
    _forgetters[loader] = weakref.finalize(loader, _forget, list(found))


def is_empty(part: Any) -> bool:
    return bool(_latest) and any(id(array) in _latest for array in _arrays(part))


def _forget(keys: list[int]) -> None:
    for key in keys:
        _latest.pop(key, None)


def _arrays(part: Any) -> list[NDArray]:
    leaves = nested.leaves(part.data if isinstance(part, mx.io.DataBatch) else part)
    return [leaf for leaf in leaves if isinstance(leaf, NDArray) and not leaf.size]


@hooks.feature("for a DistributedLoader's first empty part")
def _install() -> None:
    def call(original: Method, block: Block, *args: Any, **kwargs: Any) -> Any:
        """Refuses the part of a rank that has no samples."""
        for argument in args:
            if id(argument) in _latest:
                raise ValueError(
                    f"This batch has {_latest[id(argument)][1]} samples, which leaves none for "
                    "this rank, and MXNet cannot compute on empty arrays. Put the forward and "
                    "backward pass under `if len(x):`, and call trainer.step(loader.batch_size) on "
                    'all ranks. Or leave out the last batch, by last_batch="discard".'
                )
        return original(block, *args, **kwargs)

    def forward(
        original: Method, module: object, data_batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Refuses the part of a rank that has no samples."""
        if is_empty(data_batch):
            raise ValueError(
                "This batch has fewer samples than ranks, which leaves none for this rank, and "
                "MXNet cannot compute on empty arrays. Put the pass under `if batch.data[0].size:`"
                ', and update on all ranks. Or leave it out, as by last_batch_handle="discard".'
            )
        return original(module, data_batch, *args, **kwargs)

    for kind in (Block, HybridBlock):
        if "__call__" in vars(kind):
            wrap(kind, "__call__")(call)
    if mxcompat.Module:
        wrap(mxcompat.Module, "forward")(forward)
