"""The plan by which the ranks' shares of a batch follow their speeds."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.plans.layout import end_to_end, even_spans
from kvstore_hvd.plans.shares import Shares, Work, duration, spans_by_speed

pytestmark = pytest.mark.once
quick = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def speeds_of(most_ranks):
    return st.lists(st.floats(0.01, 100), min_size=1, max_size=most_ranks).map(tuple)


def counts(spans):
    return [stop - start for start, stop in spans]


def changes(shares, speeds_in_turn, total=60):
    """The numbers of the rounds after which the shares change."""
    found = []
    for number, speeds in enumerate(speeds_in_turn, 1):
        own = zip(counts(shares.spans(total)), speeds)
        if shares.note([Work(4, 4 * count, 4 * count / speed) for count, speed in own]):
            found.append(number)
    return found


@quick
@given(st.integers(0, 5000), speeds_of(40))
def test_each_sample_has_one_rank_and_no_rank_is_starved(total, speeds):
    spans = spans_by_speed(total, speeds)
    assert spans == end_to_end(counts(spans))
    assert (len(spans), spans[-1][1]) == (len(speeds), total)
    assert min(counts(spans)) >= min(2, total // len(speeds))


@quick
@given(st.integers(0, 14), speeds_of(3))
def test_no_other_division_is_faster(total, speeds):
    options = range(min(2, total // len(speeds)), total + 1)
    others = (one for one in itertools.product(options, repeat=len(speeds)) if sum(one) == total)
    best = min(duration(end_to_end(one), speeds) for one in others)
    assert duration(spans_by_speed(total, speeds), speeds) == pytest.approx(best)


@quick
@given(st.integers(0, 5000), st.integers(1, 40))
def test_the_first_shares_are_even(total, ranks):
    assert Shares(ranks).spans(total) == even_spans(total, ranks)


@quick
@given(st.integers(0, 1000))
def test_noisy_times_change_the_shares_only_if_a_rank_is_slow(seed):
    noise = random.Random(seed)

    def rounds(*speeds):
        return ([speed * noise.uniform(0.98, 1.02) for speed in speeds] for _ in range(100))

    shares = Shares(3)
    assert changes(shares, rounds(10, 10, 10)) == []
    assert len(changes(shares, rounds(10, 5, 10))) <= 2
    assert counts(shares.spans(60)) == pytest.approx([24, 12, 24], abs=1)
    assert changes(shares, rounds(10, 10, 10))
    assert counts(shares.spans(60)) == pytest.approx([20, 20, 20], abs=1)


def test_one_slow_round_changes_nothing():
    assert changes(Shares(2), [(10, 10), (10, 1), (10, 10), (10, 10)] * 5) == []


def test_speeds_that_flap_are_followed_ever_more_seldom():
    found = changes(Shares(2), ([(10, 5)] * 10 + [(5, 10)] * 10) * 50)
    assert found[0] == 2
    assert len(found) <= 4


def test_a_round_needs_enough_time_and_word_from_all_ranks():
    shares = Shares(2)
    assert changes(shares, [(6000, 3000)] * 14) == [14]
    assert not any(shares.note([Work(4, 4, 9), Work()]) for _ in range(20))
