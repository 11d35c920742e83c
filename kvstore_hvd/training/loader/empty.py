"""Keeps MXNet from computing on the empty part that a rank gets of a very small batch.

Its operators would fail with errors that name no cause, or crash.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, nested
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.plans.layout import Span

_latest: dict[int, tuple[object, int]] = {}  # an empty part's arrays by id, and the batch's size


class _Thread(threading.local):
    """Another thread may fetch ahead by more on one rank than on another."""

    is_short = False


_thread = _Thread()


def note_spans(spans: Sequence[Span]) -> None:
    _thread.is_short = any(start == stop for start, stop in spans)


def is_short() -> bool:
    """Whether the latest batch has left any rank without a sample. All ranks know that."""
    return _thread.is_short


def note(part: Any, size: int) -> None:
    _install()
    _latest.clear()
    _latest.update({id(array): (array, size) for array in _arrays(part)})


def is_empty(part: Any) -> bool:
    return bool(_latest) and any(id(array) in _latest for array in _arrays(part))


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

    for kind in (Block, HybridBlock):
        if "__call__" in vars(kind):
            wrap(kind, "__call__")(call)
