"""A script for `run --split`: runs the one process's form of each program, split and not.

Its arguments are the first seed, the number of seeds, and how many failures to shorten.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import mxnet as mx
import numpy as np

from fuzz import campaign, comparison, programs, trials
from fuzz.trials import Outcome, Raised
from kvstore_hvd import job
from kvstore_hvd.split import batch_norm, lockstep
from kvstore_hvd.split.tally import tally

# A batch has the samples that so many ranks would have, which is from 1 to 25.
SOURCES = 5


class SplitTrials:
    """Like Trials. BatchNorm has an oracle here, so only dropout is left to the ranks'
    agreement."""

    def __init__(self):
        self.world = job.current().world

    def draw(self, seed):
        drawing = programs.Drawing(seed, SOURCES, sharded_weights=False)
        # The other blocks of the tester count, toss coins and leave arrays by side doors.
        extras = random.Random(seed).sample(sorted(programs.EXTRAS), seed % 3)
        branch = drawing.model["branch"] or "routed" in extras
        drawing.model.update(extras=extras, branch=branch, contexts=1)
        program = drawing.program()
        first = ("train", drawing.kinds()["train"]())  # in which deferred layers run whole
        return program._replace(actions=[first, *program.actions], twin="")

    def outcomes(self, drawn):
        mine = range(self.world.rank, len(drawn), self.world.size)
        expected = {index: self.alone(drawn[index]) for index in mine}
        decided = self.merge({index: trials.unusable(seen) for index, seen in expected.items()})
        found = {index: self.split(one) for index, one in enumerate(drawn) if not decided[index]}
        judged = {
            index: decided[index] or self.judge(drawn[index], found[index], expected[index])
            for index in mine
        }
        return [outcome for _, outcome in sorted(self.merge(judged).items())]

    def attempt(self, program, shuffle=None):
        with tempfile.TemporaryDirectory() as folder:
            seen = trials.attempt(program, SOURCES, Path(folder), alone=True, shuffle=shuffle)
        trials.drain()
        return seen

    def alone(self, program, shuffle=None):
        with lockstep.alone(), batch_norm.local():
            seed_all(program.seed)
            return self.attempt(program, shuffle)

    def split(self, program):
        seed_all(program.seed)
        return self.world.gather_objects(self.attempt(program))

    def merge(self, own):
        return {key: one for part in self.world.gather_objects(own) for key, one in part.items()}

    def judge(self, program, seen_by_rank, expected):
        if any(isinstance(seen, Raised) for seen in seen_by_rank):
            return trials.refusal(seen_by_rank)
        if fault := comparison.replica_fault(seen_by_rank, expected, staged=False):
            return Outcome(trials.DIFFERS, fault)
        is_random = "dropout" in program.model["noise"]
        if is_random or not (gaps := comparison.gaps(seen_by_rank[0], expected)):
            return Outcome(trials.SAME)
        perturbed = [self.alone(program, shuffle) for shuffle in (1, 2, 3)]
        if not (gaps := comparison.beyond_rounding(gaps, expected, perturbed)):
            return Outcome(trials.ILL_CONDITIONED, "rounding moves the one process as far")
        name, gap = next(iter(gaps.items()))
        return Outcome(trials.DIFFERS, f"{name} is off by {gap:.1e}")


def seed_all(seed):
    for function in (random.seed, np.random.seed, mx.random.seed):
        function(seed)


def main():
    first, count, shown = map(int, sys.argv[1:])
    runner, start = SplitTrials(), time.monotonic()

    def say(text):
        if runner.world.rank == 0:
            print(text, flush=True)

    outcomes = campaign.run_with(runner, range(first, first + count), shown, say)
    say(f"{count} programs on {runner.world.size} ranks in {time.monotonic() - start:.0f} s")
    say(f"{tally.split} calls were split, and {tally.whole} ran whole")
    say(campaign.summary(outcomes))
    return int(any(outcome.failed for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
