"""Makes every BatchNorm of the process cover all ranks' samples while it trains.

No graph is changed, so what the script saves holds MXNet's plain BatchNorm. Where a call runs whole
on every rank, all have the same batch, and so get the statistics of that batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import mxnet as mx

from kvstore_hvd import devices
from kvstore_hvd.comm.group import Group
from kvstore_hvd.events import job_ending
from kvstore_hvd.model_parallel import batch_exchange
from kvstore_hvd.native import batch_norm


def install(group: Group) -> None:
    """A collective call, before any graph is bound."""
    if not all(group.gather_counts(batch_norm.replace_kernels())):
        return
    exchange = batch_exchange.of(group)
    exchange.connect()
    batch_norm.cover_unmarked(exchange.number)
    job_ending.listen(lambda _world: batch_norm.cover_unmarked(0))


def covers(context: mx.Context) -> bool:
    """If not, a BatchNorm there sees only this rank's samples."""
    return not devices.is_gpu(context) and batch_norm.replace_kernels()


@contextlib.contextmanager
def local() -> Iterator[None]:
    """Inside, BatchNorm is MXNet's own, on all threads. It waits for the engine at both ends."""
    mx.nd.waitall()
    before = batch_norm.keep_local(True)
    try:
        yield
    finally:
        try:
            mx.nd.waitall()
        finally:
            batch_norm.keep_local(before)
