"""Tries a range of seeds, and reports on them."""

import re
from collections import Counter

from fuzz import trials
from fuzz.shrinking import shrink

BATCH = 48
KINDS = trials.SAME, trials.ILL_CONDITIONED, trials.MXNET_REFUSED, trials.WE_REFUSED, trials.DIFFERS


def run(world, seeds, shown=3, say=print, sharded_weights=None):
    """Returns each seed's outcome, and says the first `shown` failures with short programs."""
    return run_with(trials.Trials(world, sharded_weights), seeds, shown, say)


def run_with(runner, seeds, shown, say):
    outcomes = {}
    for start in range(0, len(seeds), BATCH):
        programs = [runner.draw(seed) for seed in seeds[start:][:BATCH]]
        for program, outcome in zip(programs, runner.outcomes(programs)):
            outcomes[program.seed] = outcome
            if outcome.failed and shown:
                shown -= 1
                short, found = shrink(program, outcome, lambda one: runner.outcomes([one])[0])
                say(f"Seed {program.seed}, {found.kind}: {found.reason}\n{short}\n")
    return outcomes


def summary(outcomes):
    counts = Counter(outcome.kind for outcome in outcomes.values())
    lines = []
    for kind in KINDS:
        lines.append(f"{counts[kind]:6} {kind}")
        reasons = {}
        for seed, outcome in outcomes.items():
            if outcome.kind == kind and kind != trials.SAME:
                headline = outcome.reason.splitlines()[0]
                reasons.setdefault(re.sub(r"\d[\d.e+-]*", "N", headline)[:160], []).append(seed)
        lines += [f"{len(seeds):12} {why} (seed {seeds[0]})" for why, seeds in reasons.items()]
    if failed := [seed for seed, outcome in outcomes.items() if outcome.failed]:
        lines.append(f"Failed seeds: {' '.join(map(str, failed))}")
    return "\n".join(lines)
