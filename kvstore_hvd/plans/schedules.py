"""Which rank of a pipeline holds which stages, and the order in which it works through them.

GPipe   stage 0: F0 F1 F2 F3 .. .. B0 B1 B2 B3      holds every microbatch's activations
        stage 1: .. F0 F1 F2 F3 B0 B1 B2 B3
1F1B    stage 0: F0 F1 .. B0 F2 B1 F3 B2 .. B3      holds at most one for each later stage,
        stage 1: .. F0 B0 F1 B1 F2 B2 F3 B3         and its own

Interleaved 1F1B cuts the model into `chunks` times as many stages, so a rank waits for passes that
are as many times shorter. In small letters are those through a rank's second stage:

        rank 0:  F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 .. b2 .. b3 B2 B3
        rank 1:  .. F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3
"""

from __future__ import annotations

import abc
from typing import Literal, NamedTuple

from kvstore_hvd.plans.layout import even_spans


class StagePass(NamedTuple):
    """One pass of one microbatch through one stage."""

    stage: int
    kind: Literal["forward", "backward"]
    microbatch: int


class Schedule(abc.ABC):
    """Deals the stages out to the ranks in turn. Only a lone rank holds neighbours."""

    def __init__(self, ranks: int, chunks: int = 1) -> None:
        self.ranks, self.stages = ranks, ranks * chunks

    def rank_of(self, stage: int) -> int:
        return stage % self.ranks

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage in range(self.stages) if self.rank_of(stage) == rank]

    @abc.abstractmethod
    def actions(self, rank: int, microbatches: int) -> list[StagePass]:
        """All that the rank does for one batch."""


class GPipe(Schedule):
    """All forward passes, and then all backward passes."""

    def actions(self, rank: int, microbatches: int) -> list[StagePass]:
        return _alternating(self.stages_of(rank), [range(microbatches)], warm_up=microbatches)


class OneForwardOneBackward(Schedule):
    """Forward passes until the first gradient is back, and then the two kinds in turn.

    With several stages, a rank takes a round of microbatches through one before it turns to the
    next. A round is at least as long as the way round the ranks, so that its first microbatch is
    back in time. Microbatches that are left over lengthen the rounds, and make no short one.
    """

    def actions(self, rank: int, microbatches: int) -> list[StagePass]:
        own = self.stages_of(rank)
        spans = even_spans(microbatches, max(microbatches // self.ranks, 1))
        rounds = [range(*span) for span in spans]
        least = (len(own) - 1) * len(rounds[0]) + self.ranks - rank
        # With the least, every message would be needed the moment that it is sent.
        slack = self.ranks - 1 - rank if len(own) > 1 else 0
        return _alternating(own, rounds, least + slack)


SCHEDULES: dict[str, type[Schedule]] = {
    "1f1b": OneForwardOneBackward,
    "gpipe": GPipe,
    "interleaved": OneForwardOneBackward,
}


def _alternating(stages: list[int], rounds: list[range], warm_up: int) -> list[StagePass]:
    forward = [StagePass(s, "forward", m) for one in rounds for s in stages for m in one]
    backward = [StagePass(s, "backward", m) for one in rounds for s in stages[::-1] for m in one]
    actions = forward[:warm_up]
    for following, action in enumerate(backward, warm_up):
        actions += [action, *forward[following : following + 1]]
    return actions
