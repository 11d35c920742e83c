import numpy as np
import pytest
from fuzz import campaign, comparison, programs, trials
from harness.table import JOBS

SEEDS = 48


@pytest.mark.ranks(1, 2, 3, 8)
def test_random_programs_equal_one_process(kv, job):
    """Each job has seeds of its own."""
    count = SEEDS if kv.num_workers in (2, 3) and job.controller != "gloo" else SEEDS // 4
    first = SEEDS * JOBS.index(job) if job in JOBS else 0
    outcomes = campaign.run(kv, range(first, first + count), shown=1)
    assert not any(outcome.failed for outcome in outcomes.values()), campaign.summary(outcomes)
    same = [outcome for outcome in outcomes.values() if outcome.kind == trials.SAME]
    assert len(same) >= 0.7 * count, campaign.summary(outcomes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", programs.stored())
def test_a_program_that_takes_thousands_of_seeds_to_find(kv, name):
    assert trials.Trials(kv).outcomes([programs.stored()[name]]) == [trials.Outcome(trials.SAME)]


@pytest.mark.ranks(1)
def test_the_comparison_sees_small_gaps_nan_and_a_replicas_last_bit():
    ones = {"weight": np.ones(3, "float32")}
    nan = {"weight": np.full(3, np.nan, "float32")}
    gaps = comparison.gaps({"weight": ones["weight"] + 1e-4}, ones)
    assert comparison.beyond_rounding(gaps, ones, [ones])
    assert comparison.beyond_rounding(comparison.gaps(nan, nan), nan, [nan])
    next_bit = {"weight": np.nextafter(ones["weight"], 2)}
    assert not comparison.gaps(next_bit, ones)
    assert comparison.replica_fault([ones, next_bit], ones, staged=False)
