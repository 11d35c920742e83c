"""Lets ranks have different numbers of batches.

A rank that has left the block *follows*: it answers each of the others' headers, learns from it
which step they are in, and adds zeros to that step's sums. It no longer runs the script, which may
clip the sums, edit the weights or change the optimizer's settings. So it copies all those from
the *leader*, which is the first rank that still has data.

With grad_req="add", one rank usually carries the last sum into the next one. Here any rank may
leave, so each sets a copy aside, and whichever rank leads at the next step adds its copy.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import facts
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import history
from kvstore_hvd.plans.stalls import Ranks

_open: dict[Ranks, Sequence[Replica]] = {}  # the replicas of each group's outermost block


def is_open(group: Group) -> bool:
    return group.ranks in _open


@contextlib.contextmanager
def block(replicas: Sequence[Replica]) -> Iterator[None]:
    group = replicas[-1].group
    if any(replica.group.ranks != group.ranks for replica in replicas):
        raise ValueError("The Trainers in one join() must have stores over the same ranks.")
    is_outermost = not is_open(group)
    if is_outermost:
        _open[group.ranks] = replicas
        history.setting_aside.add(group.ranks)
    try:
        yield
        leader = _follow(group, replicas)
    finally:
        if is_outermost:
            del _open[group.ranks]
            history.setting_aside.remove(group.ranks)
    _catch_up(replicas, leader)


def wait_for_others(group: Group) -> None:
    """Inside a block, takes part in the others' steps until all ranks are here."""
    replicas = _open[group.ranks]
    _catch_up(replicas, _follow(group, replicas))


# What a step does inside a block, in the order in which it does so.


def take_order(replica: Replica, outcome: handshake.Outcome) -> None:
    replica.weights.unchecked = False
    vars(replica.optimizer).update(outcome.note.order.settings)


def check_facts(replica: Replica, outcome: handshake.Outcome, own: handshake.Facts) -> None:
    """A follower's header has no facts, so it compares them by itself."""
    group, what = replica.group, f"{outcome.note.what}, inside join()"
    leader = group.ranks[outcome.leader or 0]
    handshake.check_same(what, leader, outcome.note.facts, group.ranks[group.rank], own)


def check_possible(replica: Replica, updates: bool) -> None:
    """A rank that has left still owns rows or shards, of which the leader has no copy."""
    if replica.group.size == 1:
        return
    for param in replica.gradients.self_summed:
        if param.state.gradients[0].adds or not updates:
            raise ValueError(
                "Inside join(), a rank without data could not zero or edit its part of the "
                f"gradient of '{param.label}'. Train a ShardedEmbedding or sharded weights there "
                'by step() alone, with grad_req="write", or even out the batches by '
                "DistributedSampler."
            )


def before_sum(replica: Replica, new: Sequence[Param], leader: int | None, following: bool) -> None:
    _add_set_aside(replica, new, leader or 0)
    if following:
        replica.gradients.tables.drop_unsent()  # they belong to a batch that had no step


def after_sum(replica: Replica, summed: Sequence[Param], leader: int, updates: bool) -> None:
    """`summed` had their sums before this step, so the script may have clipped them."""
    _copy_gradients(replica, summed, leader)
    if updates:
        due = replica.gradients.due
        replica.weights.copy_from(due, [leader] * len(due))


def _follow(group: Group, replicas: Sequence[Replica]) -> int | None:
    """Returns a rank that had data to the last, or None if all had."""
    by_name, followed = {replica.name: replica for replica in replicas}, 0
    while outcome := handshake.follow(group):
        if outcome.note.order.replica not in by_name:
            raise RuntimeError(
                f"Another rank is in {outcome.note.what}, but that Trainer was not given to join()."
            )
        by_name[outcome.note.order.replica].follow(outcome)
        followed += 1
    counts = group.gather_counts(followed)
    return counts.index(0) if any(counts) else None


@mxcompat.untracked()
def _catch_up(replicas: Sequence[Replica], leader: int | None) -> None:
    """Whatever the last rank with data did after its last step holds for all."""
    for replica in sorted(set(replicas), key=lambda replica: replica.name):
        replica.gradients.refresh()
        trainable = replica.gradients.trainable
        _add_set_aside(replica, trainable, leader or 0)
        if leader is not None:
            settings = facts.settings_to_follow(replica.optimizer)
            vars(replica.optimizer).update(replica.group.broadcast_object(settings, leader))
            replica.weights.copy_from(trainable, [leader] * len(trainable))
            _copy_running_sums(replica, leader)


def _add_set_aside(replica: Replica, params: Sequence[Param], leader: int) -> None:
    factor = replica.group.size if replica.setup.options.average else 1
    for param in params:
        first = param.state.gradients[0]
        if first.set_aside is not None and replica.group.rank == leader:
            first.array += first.set_aside * factor
        for gradient in param.state.gradients:
            gradient.set_aside = None


def _copy_running_sums(replica: Replica, leader: int) -> None:
    """Only the leader knows what the script did to the sums that it goes on adding to."""
    adding = [param for param in replica.gradients.trainable if param.state.gradients[0].adds]
    is_sum = [param.state.gradients[0].summed_over is not None for param in adding]
    summed = list(itertools.compress(adding, replica.group.broadcast_object(is_sum, leader)))
    _copy_gradients(replica, summed, leader)
    for gradient in (g for p in adding if p not in summed for g in p.state.gradients):
        gradient.keeps_sum = False  # the leader has added it already
        history.localise([gradient])


def _copy_gradients(replica: Replica, params: Sequence[Param], leader: int) -> None:
    group, name = replica.group, f"{replica.name}.edited_gradients"
    dense = [param.grads()[0] for param in params if not param.sparse_grad]
    broadcast_arrays(group, name, dense, [leader] * len(dense))
    for param in params:
        first, *others = param.grads()
        if param.sparse_grad:
            group.broadcast_object(first, leader).copyto(first)
        for other in others:
            first.copyto(other)
