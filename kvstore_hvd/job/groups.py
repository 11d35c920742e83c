"""The job's groups of ranks: all of them, and the subsets that scripts and meshes ask for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Callable

from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.group import Group
from kvstore_hvd.comm.library import mpi
from kvstore_hvd.comm.messenger import Messenger
from kvstore_hvd.job.runtime import Runtime, first_of_each_host
from kvstore_hvd.plans.stalls import Ranks

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Groups:
    """Makes one Group for each set of ranks. Horovod needs every rank of the job to add a set,
    even those that are not in it."""

    def __init__(
        self,
        runtime: Runtime,
        collective_log: CollectiveLog,
        hosts: Sequence[str],
        mpi_ranks: Ranks,
        messenger_for: Callable[[Ranks], Messenger | None],
    ) -> None:
        self._runtime, self._log = runtime, collective_log
        self._hosts, self._mpi_ranks = hosts, mpi_ranks
        self._messenger_for = messenger_for
        self._made: dict[Ranks, Group] = {}
        self.world = self.get(tuple(range(len(hosts))))

    def __contains__(self, ranks: Ranks) -> bool:
        return ranks in self._made

    def get(self, ranks: Ranks) -> Group:
        """A group that this rank is in, and whose ranks have been given to `add`."""
        if ranks not in self._made:
            hosts = tuple(self._hosts[rank] for rank in ranks)
            back_ends = self._runtime.process_set(ranks), self._messenger_for(ranks)
            self._made[ranks] = Group(ranks, hosts, self._log, *back_ends)
        return self._made[ranks]

    def add(self, what: str, wanted: Iterable[Ranks]) -> None:
        handshake.meet(self.world, what)
        self._add(wanted)

    def leaders(self, group: Group) -> Group | None:
        """The first of the group's ranks on each host; None on the others. A collective call."""
        ranks = first_of_each_host(group.ranks, group.hosts)
        # Only the world's can be missing, and then all ranks are here.
        if len(ranks) > 1 and not self._runtime.process_set(ranks):
            self._add([ranks])
        return self.get(ranks) if self._log.rank in ranks else None

    def split(self, parent: Group, color: Hashable) -> Group | None:
        handshake.meet(self.world, "kv.split()")
        choices = self.world.gather_objects((parent.ranks, color))
        same = [rank for rank, choice in enumerate(choices) if choice == (parent.ranks, color)]
        self._add([] if color is None else [tuple(same)])
        return None if color is None else self.get(tuple(same))

    def of_communicator(self, comm: Intracomm) -> Group:
        members = mpi().Group.Translate_ranks(comm.group, None, mpi().COMM_WORLD.group)
        if tuple(members) == self._mpi_ranks:
            return self.world
        ranks = tuple(self._mpi_ranks.index(m) for m in members if m in self._mpi_ranks)
        if len(ranks) != len(members) or list(ranks) != sorted(ranks):
            raise ValueError(
                "Horovod is running already, so comm must hold a subset of its ranks, in order. "
                "Make create(comm=...) the first use of Horovod in the process."
            )
        self.add("create(comm=...)", [ranks])
        return self.get(ranks)

    def _add(self, wanted: Iterable[Ranks]) -> None:
        sets = {ranks for own in self.world.gather_objects(list(wanted)) for ranks in own}
        leaders = {first_of_each_host(ranks, [self._hosts[r] for r in ranks]) for ranks in sets}
        self._runtime.add_process_sets(self.world, sets | leaders)
