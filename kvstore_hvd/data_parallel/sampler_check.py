"""Finds ranks that take their shares of different orders, so that samples come twice or never.

A sampler makes no collective call, since one rank may use it alone. It only notes here each pass
that it begins, and the ranks compare their notes in the next step.
"""

from __future__ import annotations

import collections
import itertools
import weakref

from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group

# For each sampler: its rank, its number of ranks, and all that decides its latest pass's order.
_unchecked: weakref.WeakKeyDictionary[object, tuple[int, int, str]] = weakref.WeakKeyDictionary()
# For each Trainer and Module: the sum of its steps' batch sizes, and the last of those.
samples_stepped: dict[str, float] = collections.defaultdict(float)
latest_batch: dict[str, float] = {}


def note(sampler: object, rank: int, ranks: int, order: str) -> None:
    _unchecked[sampler] = rank, ranks, order


class SamplerCheck:
    """Compares the passes of the samplers that divide their data as one Trainer's ranks do."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._service = group, f"{name}.samplers"
        handshake.offer(group, self._service, self._serve)

    def before_step(self) -> None:
        if not _unchecked:
            return
        passes = {}
        for sampler, (rank, ranks, order) in list(_unchecked.items()):
            if (rank, ranks) == (self._group.rank, self._group.size):
                passes[order] = True
                del _unchecked[sampler]
        if passes:
            handshake.request(self._group, "the check of the samplers", self._service, passes)

    def count(self, samples: float) -> None:
        samples_stepped[self._service] += samples
        latest_batch[self._service] = samples

    def _serve(self, requests: dict[int, handshake.Facts]) -> None:
        distinct = {frozenset(passes): rank for rank, passes in reversed(requests.items())}
        for one, other in itertools.combinations(sorted(distinct, key=distinct.__getitem__), 2):
            if one - other and other - one:  # a rank may have one more, as for validation
                ranks = [self._group.ranks[distinct[passes]] for passes in (one, other)]
                raise ValueError(
                    f"The ranks' samplers differ, so some samples would come twice and others "
                    f"never: rank {ranks[0]} has {min(one - other)}, and rank {ranks[1]} has "
                    f"{min(other - one)}. Give DistributedSampler the whole data set and the same "
                    "arguments on all ranks, and call set_epoch alike on all."
                )
