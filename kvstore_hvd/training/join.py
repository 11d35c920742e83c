"""`join` as a script calls it. data_parallel/join.py does the work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mxnet.gluon import Trainer

from kvstore_hvd import mxcompat
from kvstore_hvd.data_parallel.join import block
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.frontends import module
from kvstore_hvd.frontends.horovod_trainer import replica_of
from kvstore_hvd.mxcompat import modules

if TYPE_CHECKING:
    from mxnet.module import Module


@contextlib.contextmanager
def join(trainer: Trainer | Module, *others: Trainer | Module) -> Iterator[None]:
    """A rank that leaves the block takes part in the others' steps, with no samples of its own,
    until all have left. Name every Trainer or Module that steps inside the block."""
    with block([replica for one in (trainer, *others) for replica in _replicas(one)]):
        yield
    for one in (trainer, *others):
        if not isinstance(one, Trainer):
            for part in (one, *modules.parts(one)):
                modules.mark_weights_changed(part)


def _replicas(one: Trainer | Module) -> list[Replica]:
    found: list[Replica | None] = []
    if isinstance(one, Trainer):
        found = [replica_of(one)]
    elif mxcompat.Module:
        found = [module.replica_of(part) for part in modules.parts(one)]
    if not any(found):
        raise TypeError(
            "join() takes Trainers whose kvstore is the Horovod store, and Modules after "
            "init_optimizer with that store."
        )
    return [replica for replica in found if replica]
