"""A pickle holds only the name of a Group, and the process that loads it finds its own."""

from __future__ import annotations

import copyreg
import pickle
from typing import Callable

from kvstore_hvd import hooks, job
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.stalls import Ranks, name_ranks
from kvstore_hvd.process import launcher


class RankGuard:
    """Kept by an object that holds one rank's part of a model, so that no other can unpickle it."""

    def __init__(self, group: Group, what: str) -> None:
        self._group, self._what, self._place = group, what, (group.rank, group.size)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        rank, size = self._place
        if (rank, size) != (self._group.rank, self._group.size):
            raise pickle.UnpicklingError(
                f"This pickle holds only {self._what}, which belongs to rank {rank} of {size}. "
                "Load it on that rank, after creating the store. To move the whole model, use "
                "save_parameters and load_parameters."
            )


def _reduce(group: Group) -> tuple[Callable[..., Group], tuple[Ranks, bool]]:
    world = job.running and job.running.world
    is_world = bool(
        world and group.collective_log is world.collective_log and group.size == world.size
    )
    return _find, (group.ranks, is_world)


def _find(ranks: Ranks, is_world: bool) -> Group:
    running = job.running
    if running and is_world:
        return running.world
    if len(ranks) == 1:
        return Group.alone()
    if not running and launcher.announced_size()[1] > 1:
        raise pickle.UnpicklingError(
            f"This model spans {name_ranks(ranks)}, but each rank would now run it alone. Create "
            "the store before loading it."
        )
    if not running or running.world.size == 1:
        return Group.alone()
    if ranks not in running.groups:
        raise pickle.UnpicklingError(
            f"This model spans {name_ranks(ranks)}, and this rank is in no such store. Make the "
            "same Mesh or split first, or use save_parameters and load_parameters."
        )
    return running.groups.get(ranks)


def register() -> None:
    copyreg.pickle(Group, _reduce)
    hooks.note("copyreg", "Pickles a group of ranks by its name.")
