"""The order of an epoch, and its division among ranks."""

import itertools
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.plans import epochs
from kvstore_hvd.plans.epochs import EpochOrder, EpochSplit

quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quickly
@given(st.integers(2, 3000), st.integers(0, 2**70))
def test_a_computed_order_has_every_sample_once(length, seed):
    with mock.patch.object(epochs, "LARGEST_TABLE", 0):
        assert sorted(EpochOrder(length, (seed, 1)).at(range(length))) == list(range(length))


def test_the_orders_never_change():
    table = np.arange(1000)
    np.random.default_rng([7, 2]).shuffle(table)
    assert list(EpochOrder(1000, (7, 2)).at(range(1000))) == table.tolist()
    assert list(EpochOrder(10**7, (7, 2)).at(range(3))) == [3864964, 8329966, 2620111]


def test_a_computed_order_is_well_mixed_and_new_in_each_epoch():
    first, second = (
        np.fromiter(EpochOrder(10**7, (0, n)).at(range(20_000)), int) for n in range(2)
    )
    assert abs(np.bincount(first // 10**6) - 2000).max() < 200
    correlations = np.corrcoef([first[1:], first[:-1], second[1:], np.arange(19_999)])
    assert abs(correlations - np.eye(4)).max() < 0.03


@quickly
@given(st.integers(5, 40), st.integers(1, 5), st.sets(st.integers(0, 40)), st.data())
def test_the_shares_make_up_the_rest(length, ranks, skipped, data):
    order, start = EpochOrder(length, (0, 0)), data.draw(st.integers(0, length))
    rest = [sample for sample in order.at(range(start, length)) if sample not in skipped]
    for drop_last, pad in itertools.product((False, True), repeat=2):
        division = EpochSplit(ranks, drop_last, pad)
        shares = [list(division.share(order, start, skipped, rank)) for rank in range(ranks)]
        turns = itertools.chain(*itertools.zip_longest(*shares))
        found = [sample for sample in turns if sample is not None]
        odd = len(rest) % ranks
        assert len(found) == len(rest) + (-odd if drop_last else -odd % ranks * pad)
        assert found[: len(rest)] == rest[: len(found)]
