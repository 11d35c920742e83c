import contextlib
import itertools

import numpy as np
import pytest
from fuzz import campaign, comparison, programs, trials
from harness.table import JOBS

from kvstore_hvd.model_parallel.pipeline.executor import Executor

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo, pytest.mark.splits]

SEEDS = 32  # set aside for each job


@pytest.mark.ranks(1, 2, 3, 8)
def test_random_programs_equal_one_process(kv, job):
    """Each job has seeds of its own."""
    count = 20 if kv.num_workers in (2, 3) and job.controller != "gloo" else 5
    first = SEEDS * JOBS.index(job) if job in JOBS else 0
    outcomes = campaign.run(kv, range(first, first + count), shown=1)
    assert not any(outcome.failed for outcome in outcomes.values()), campaign.summary(outcomes)
    same = [outcome for outcome in outcomes.values() if outcome.kind == trials.SAME]
    assert len(same) >= 0.7 * count, campaign.summary(outcomes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", programs.stored())
@pytest.mark.under_gloo(False)
def test_a_program_that_takes_thousands_of_seeds_to_find(kv, name):
    assert trials.Trials(kv).outcomes([programs.stored()[name]]) == [trials.Outcome(trials.SAME)]


def resumes_with_dropout(program):
    return program.twin == "unstopped" and "dropout" in program.model["noise"]


def recomputes_dropout(program):
    return program.twin == "recompute" and "dropout" in program.model["noise"]


def clips_before_the_step(program):
    plain = program.model["contexts"] == 1 and not (program.model["noise"] or program.mesh)
    return plain and not program.trainer["subclass"] and "clip" in program.actions[-1][1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "needs_it"),
    [
        ("randomness.restore", resumes_with_dropout),
        ("randomness.Snapshot.again", recomputes_dropout),
        ("model_parallel.clipping.sum_before_step", clips_before_the_step),
    ],
)
@pytest.mark.under_gloo(False)
def test_the_tester_sees_a_part_of_the_plugin_left_out(kv, monkeypatch, function, needs_it):
    drawn = (programs.draw(seed, 2, sharded_weights=False) for seed in itertools.count())
    chosen = list(itertools.islice(filter(needs_it, drawn), 3))
    monkeypatch.setattr(f"kvstore_hvd.{function}", lambda *_: contextlib.nullcontext())
    # A Pipeline would notice other masks by itself, before the tester could.
    monkeypatch.setattr(Executor, "_check_repeated", lambda _: None)
    outcomes = trials.Trials(kv).outcomes(chosen)
    differences = [outcome.reason for outcome in outcomes if outcome.kind == trials.DIFFERS]
    assert any(" raised " not in reason for reason in differences), outcomes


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
