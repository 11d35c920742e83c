"""The order in which a pipeline's stage works through its microbatches.

GPipe   stage 0: F0 F1 F2 F3 .. .. B0 B1 B2 B3      holds every microbatch's activations
        stage 1: .. F0 F1 F2 F3 B0 B1 B2 B3
1F1B    stage 0: F0 F1 .. B0 F2 B1 F3 B2 .. B3      holds at most one for each later stage,
        stage 1: .. F0 B0 F1 B1 F2 B2 F3 B3         and its own
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

SCHEDULES = ("1f1b", "gpipe")


class Action(NamedTuple):
    forward: bool
    microbatch: int


def actions(schedule: str, stage: int, stages: int, microbatches: int) -> Iterator[Action]:
    ahead = microbatches if schedule == "gpipe" else min(stages - stage, microbatches)
    for microbatch in range(ahead):
        yield Action(True, microbatch)
    for microbatch in range(microbatches):
        yield Action(False, microbatch)
        if microbatch + ahead < microbatches:
            yield Action(True, microbatch + ahead)
