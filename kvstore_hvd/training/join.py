"""Lets ranks have different numbers of batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mxnet.gluon import Trainer

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.frontends import module
from kvstore_hvd.frontends.horovod_trainer import replica_of
from kvstore_hvd.mxcompat import modules
from kvstore_hvd.plans.stalls import Ranks

if TYPE_CHECKING:
    from mxnet.module import Module

_open: dict[Ranks, dict[str, Replica]] = {}  # the replicas of each group's outermost block


@contextlib.contextmanager
def join(trainer: Trainer | Module, *others: Trainer | Module) -> Iterator[None]:
    """A rank that leaves the block takes part in the others' steps, with no samples of its own,
    until all have left. Name every Trainer or Module that steps inside the block."""
    replicas = {replica.name: replica for one in (trainer, *others) for replica in _replicas(one)}
    groups = {replica.group.ranks: replica.group for replica in replicas.values()}
    if len(groups) > 1:
        raise ValueError("The Trainers in one join() must have stores over the same ranks.")
    (group,) = groups.values()
    with contextlib.ExitStack() as joined:
        for replica in replicas.values():
            joined.enter_context(replica.joined())
        if _open.setdefault(group.ranks, replicas) is replicas:
            joined.callback(_open.pop, group.ranks)
        yield
        leader = _follow(group, replicas)
    _catch_up(replicas, leader)
    for one in (trainer, *others):
        if not isinstance(one, Trainer):
            for part in (one, *modules.parts(one)):
                modules.mark_weights_changed(part)


def wait_for_others(group: Group) -> None:
    """Inside a block, takes part in the others' steps until all ranks are here."""
    replicas = _open[group.ranks]
    _catch_up(replicas, _follow(group, replicas))


def _follow(group: Group, replicas: dict[str, Replica]) -> int | None:
    """Returns a rank that had data to the last, or None if all had."""
    followed = 0
    while outcome := handshake.follow(group):
        if outcome.note.order.replica not in replicas:
            raise RuntimeError(
                f"Another rank is in {outcome.note.what}, but that Trainer was not given to join()."
            )
        replicas[outcome.note.order.replica].shadow(outcome)
        followed += 1
    counts = group.gather_counts(followed)
    return counts.index(0) if any(counts) else None


def _catch_up(replicas: dict[str, Replica], leader: int | None) -> None:
    for name in sorted(replicas):
        replicas[name].catch_up(leader)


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
