"""The ranks of a group that are on this host, and the memory that they share.

Such ranks can sum by reading each other's arrays, with no message. The host's first rank allocates
the memory and tells the others where it is. It is also the host's *leader*: between hosts, only
the leaders sum by Horovod. Where memory cannot be shared, all ranks get the reason in place of a
Host, and use Horovod for everything.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import job
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.handshake import failing_together
from kvstore_hvd.job.runtime import NoProcessSetError
from kvstore_hvd.native import arena
from kvstore_hvd.native.arena import Form
from kvstore_hvd.native.passes import Team, board_row_bytes
from kvstore_hvd.options import switch_variable
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.plans.stalls import Ranks
from kvstore_hvd.process import launcher, log

_known: weakref.WeakKeyDictionary[job.Job, dict[Ranks, Host | str]] = weakref.WeakKeyDictionary()


def expects_neighbours() -> bool:
    """Whether other ranks are likely to read this one's gradients. There may be no store yet."""
    if job.running:
        hosts = job.running.world.hosts
        return job.running.shares_memory and hosts.count(hosts[job.running.world.rank]) > 1
    launched = launcher.announced_size()[1] > 1
    return launched and switch_variable("KVSTORE_HVD_SHARED_MEMORY") is not False


def connect(group: Group) -> Host | str:
    """A collective call. Gives a host on all ranks, or on all the reason why they have none."""
    if len(set(group.hosts)) == group.size:
        return "no two ranks are on one host"
    if group.channel.is_threaded:
        return _new_host(group)
    known = _known.setdefault(job.current(), {})
    if group.ranks not in known:
        known[group.ranks] = _new_host(group.with_channel(group.channel.family.own))
    return known[group.ranks]


def _new_host(group: Group) -> Host | str:
    try:
        return Host(group)
    except (OSError, NoProcessSetError) as error:
        reason = f"the ranks cannot share memory ({error})"
        if group.rank == 0:
            log.warning(
                f"Gradients go by Horovod's allreduce, which is slower: {reason}. "
                "shared_memory=False accepts that without this message."
            )
        return reason


class Host:
    """One host's part of a group. Its ranks must queue their passes in one order, so only the
    Trainers of the main thread share one. Any other Trainer has its own."""

    def __init__(self, group: Group) -> None:
        self._group, own = group, group.hosts[group.rank]
        self.is_common = group.channel is group.channel.family.own
        self.members = [rank for rank, host in enumerate(group.hosts) if host == own]
        # The first rank of each host, who sum with each other. None on the other ranks.
        self.leaders = None if group.one_host else job.current().groups.leaders(group)
        size, crowded = len(self.members), job.current().cores.crowded
        (board,) = self.joint([Form((size, board_row_bytes()), np.dtype("uint8"))])
        self.board = board
        self.team = Team(board, self.members.index(group.rank), size, crowded)

    def joint(self, forms: Sequence[Form]) -> list[NDArray]:
        """Arrays of zeros that are one memory on the host's ranks. It is a collective call of the
        whole group, and raises OSError on all ranks if it fails on one."""
        spans = end_to_end([-(-form.bytes // arena.ALIGNMENT) * arena.ALIGNMENT for form in forms])
        made = None
        with failing_together(self._group):
            if self._group.rank == self.members[0]:
                made = arena.allocate_joint(spans[-1][1])
        address: Any = self._group.gather_objects(made and made[1])[self.members[0]]
        with failing_together(self._group):
            places = [address._replace(offset=address.offset + start) for start, _ in spans]
            return list(map(arena.attach, places, forms))
