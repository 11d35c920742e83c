import itertools
import math
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.plans import layout, stalls
from kvstore_hvd.plans.boxes import Box
from kvstore_hvd.plans.layout import consecutive_runs
from kvstore_hvd.plans.matching import Description, match
from kvstore_hvd.plans.row_shards import RowShard
from kvstore_hvd.plans.schedules import SCHEDULES, StagePass

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
sizes = st.lists(st.integers(0, 100), min_size=1, max_size=30)
shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


@given(st.lists(st.tuples(st.integers(1, 100), st.sampled_from("ab"))), st.integers(1, 200))
def test_buckets_hold_everything_once_in_order_and_within_the_limit(items, limit):
    buckets = layout.fill_buckets([size for size, _ in items], [kind for _, kind in items], limit)
    assert sorted(itertools.chain(*buckets)) == list(range(len(items)))
    for bucket in buckets:
        assert bucket == sorted(bucket)
        assert len({items[index][1] for index in bucket}) == 1
        assert len(bucket) == 1 or sum(items[index][0] for index in bucket) <= limit


@given(st.integers(0, 5000), st.integers(1, 1024))
def test_even_spans_are_numpys(total, parts):
    lengths = [stop - start for start, stop in layout.even_spans(total, parts)]
    assert lengths == [len(part) for part in np.array_split(np.arange(total), parts)]


@given(sizes, st.integers(1, 9))
def test_owners_loads_differ_by_at_most_one_tensor(tensors, ranks):
    loads = np.bincount(layout.assign_owners(tensors, [0] * ranks), tensors, ranks)
    assert loads.max() - loads.min() <= max(tensors)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(1, 4))
def test_no_cut_beats_the_balanced_one(costs, stages):
    def dearest(cuts):
        return max(map(sum, np.split(costs, cuts)))

    stages = min(stages, len(costs))
    counts = layout.balance_stages(costs, stages)
    assert (len(counts), sum(counts), min(counts) > 0) == (stages, len(costs), True)
    best = min(map(dearest, itertools.combinations(range(1, len(costs)), stages - 1)))
    assert dearest(np.cumsum(counts)[:-1]) == best


@given(shapes, st.data())
def test_boxes_spell_out_any_flat_span_of_a_slice(shape, data):
    start = tuple(data.draw(st.integers(0, 2)) for _ in shape)
    whole_shape = tuple(np.add(start, shape).astype(int))
    whole, everything = (
        np.arange(math.prod(whole_shape)).reshape(whole_shape),
        Box.whole(whole_shape),
    )
    box = Box(start, shape)
    span = sorted(data.draw(st.integers(0, box.size)) for _ in range(2))
    found = [value for part in box.cut(span) for value in whole[part.within(everything)].flat]
    assert found == whole[box.within(everything)].reshape(-1)[slice(*span)].tolist()
    assert len(box.cut(span)) <= max(2 * len(shape) - 1, 1)


def test_boxes_meet():
    assert Box((0, 2), (4, 4)).meet(Box((3, 0), (9, 3))) == Box((3, 2), (1, 1))
    assert Box((0, 2), (4, 4)).meet(Box((4, 0), (9, 3))) is None


@pytest.mark.parametrize(
    ("schedule", "stage", "expected"),
    [
        ("gpipe", 1, "F0 F1 F2 F3 B0 B1 B2 B3"),
        ("1f1b", 0, "F0 F1 F2 B0 F3 B1 B2 B3"),
        ("1f1b", 1, "F0 F1 B0 F2 B1 F3 B2 B3"),
        ("1f1b", 2, "F0 B0 F1 B1 F2 B2 F3 B3"),
    ],
)
def test_schedules_of_three_stages(schedule, stage, expected):
    actions = SCHEDULES[schedule](3).actions(stage, 4)
    found = [f"{action.kind[0].upper()}{action.microbatch}" for action in actions]
    assert " ".join(found) == expected


def test_the_interleaved_schedule_of_two_ranks():
    found = [
        " ".join(f"{a.kind[0].upper()}{a.stage}.{a.microbatch}" for a in actions)
        for actions in (SCHEDULES["interleaved"](2, 2).actions(rank, 3) for rank in (0, 1))
    ]
    assert found == [
        "F0.0 F0.1 F0.2 F2.0 F2.1 F2.2 B2.0 B2.1 B2.2 B0.0 B0.1 B0.2",
        "F1.0 F1.1 F1.2 F3.0 B3.0 F3.1 B3.1 F3.2 B3.2 B1.0 B1.1 B1.2",
    ]


def duration(schedule, microbatches, forward=1, backward=2):
    """Of one batch, given that of each pass. Fails if the ranks deadlock, or leave a pass out."""
    queues = [deque(schedule.actions(rank, microbatches)) for rank in range(schedule.ranks)]
    assert sum(map(len, queues)) == 2 * schedule.stages * microbatches
    ends, clocks = {}, [0] * schedule.ranks

    def needs(stage, kind, microbatch):
        source = stage - 1 if kind == "forward" else stage + 1
        own = [] if kind == "forward" else [StagePass(stage, "forward", microbatch)]
        return own + [StagePass(source, kind, microbatch)] * (0 <= source < schedule.stages)

    while any(queues):
        before = len(ends)
        for rank, queue in enumerate(queues):
            while queue and all(one in ends for one in needs(*queue[0])):
                action = queue.popleft()
                assert schedule.rank_of(action.stage) == rank
                assert action not in ends
                assert action.microbatch in range(microbatches)
                start = max([clocks[rank], *(ends[one] for one in needs(*action))])
                clocks[rank] = ends[action] = start + (
                    forward if action.kind == "forward" else backward
                )
        assert len(ends) > before, f"deadlock at {[queue[0] for queue in queues if queue]}"
    return max(clocks)


def most_in_flight(actions):
    return max(np.cumsum([1 if action.kind == "forward" else -1 for action in actions]))


@given(st.sampled_from(["gpipe", "1f1b"]), st.integers(1, 12), st.integers(1, 20))
def test_schedules_never_stall_and_have_the_least_idle_time(name, ranks, microbatches):
    schedule = SCHEDULES[name](ranks)
    assert duration(schedule, microbatches) == 3 * (microbatches + ranks - 1)
    for rank in range(ranks) if name == "1f1b" else ():
        assert most_in_flight(schedule.actions(rank, microbatches)) <= ranks - rank


@given(st.integers(1, 16), st.integers(1, 5), st.integers(1, 50))
def test_the_interleaved_schedule_never_stalls_and_holds_few_activations(
    ranks, chunks, microbatches
):
    schedule = SCHEDULES["interleaved"](ranks, chunks)
    duration(schedule, microbatches)
    longest_round = ranks + math.ceil(microbatches % ranks / max(microbatches // ranks, 1))
    assert (
        most_in_flight(schedule.actions(0, microbatches))
        <= (chunks - 1) * longest_round + 2 * ranks - 1
    )


@given(st.integers(2, 12), st.integers(1, 5), st.integers(0, 30), st.integers(1, 3))
def test_interleaving_divides_the_idle_share_by_the_chunks(ranks, chunks, more, backward):
    def idle_share(name, chunks):
        busy = (ranks + more) * chunks * (1 + backward)
        return Fraction(
            duration(SCHEDULES[name](ranks, chunks), ranks + more, 1, backward) - busy, busy
        )

    assert idle_share("interleaved", chunks) == idle_share("1f1b", 1) / chunks > 0


@given(st.integers(0, 120), st.permutations(range(12)))
def test_parameters_pair_up_whatever_their_automatic_prefixes(offset, order):
    first = [Description(f"dense{index}_weight", index, (2, 2), "float32") for index in range(12)]
    own = [Description(f"dense{i + offset}_weight", i + 7, (2, 2), "float32") for i in order]
    assert [order[index] for index in match(first, own, 1, listed=False)] == list(range(12))


@given(st.lists(st.integers(0, 3), min_size=2, max_size=40))
def test_exactly_the_ranks_behind_are_late(counts):
    ranks = tuple(range(len(counts)))
    statuses = {rank: stalls.Status({(ranks, "sum"): count}) for rank, count in enumerate(counts)}
    late = {lag.rank for lag in stalls.find_lags(statuses)}
    assert late == {rank for rank in ranks if counts[rank] < max(counts)}


@given(st.sets(st.integers(0, 12), min_size=1).map(sorted).map(tuple))
def test_a_compact_group_has_the_same_ranks(ranks):
    assert tuple(stalls.compact(ranks)) == ranks


def test_neither_a_status_nor_a_report_grows_with_the_ranks():
    group = stalls.compact(tuple(range(4096)))
    assert group == range(4096)
    statuses = {rank: stalls.Status({(group, "sum"): rank == 7}) for rank in group}
    lags = stalls.find_lags(statuses)
    assert len(lags) == 4095
    report = stalls.explain(lags, statuses, 60)
    assert "Rank 0 has not reached sum after 60 s; rank 7 is waiting" in report
    assert len(report) < 1000


@pytest.mark.parametrize("parts", [1, 2, 3, 8])
def test_a_deal_gives_each_row_one_place(parts):
    row_shards = [RowShard((1001, 2), part, parts) for part in range(parts)]
    held = [row_shard.rows(np.arange(row_shard.shape[0])) for row_shard in row_shards]
    assert sorted(np.concatenate(held)) == list(range(1001))
    for row_shard, rows in zip(row_shards, held):
        owners, places = row_shard.locate(rows)
        assert set(owners) == {row_shard.part}
        assert list(places) == list(range(len(rows)))


@pytest.mark.parametrize("stride", [1, 2, 4, 1000, 1024])
def test_a_deal_spreads_ids_of_any_stride(stride):
    owners, _ = RowShard((10**9, 1), 0, 4).locate(np.arange(2000) * stride)
    assert np.bincount(owners).max() < 600


def test_a_deal_stays_as_checkpoints_hold_it():
    rows = [0, 1, 5, 6, 7, 2**33]
    expected = [(row + (row // 3 * 0x9E3779B97F4A7C15 % 2**64 >> 32)) % 3 for row in rows]
    assert list(RowShard((2**34, 1), 0, 3).locate(np.array(rows))[0]) == expected


@given(st.lists(st.integers(0, 3000)), st.integers(1, 1000))
def test_runs_cover_the_items_in_order_and_stay_near_the_limit(sizes, limit):
    runs = consecutive_runs(sizes, limit)
    assert [index for span in runs for index in range(*span)] == list(range(len(sizes)))
    for start, stop in runs:
        assert sum(sizes[start:stop]) <= max(limit, 2 * sizes[start] + limit / 64)


def test_a_bias_travels_with_its_weight():
    assert consecutive_runs([1700, 1, 1700, 1, 300, 300, 300], 800) == [
        (0, 2),
        (2, 4),
        (4, 6),
        (6, 7),
    ]


def test_regions_keep_the_text_that_checkpoints_have_digests_of():
    assert repr(RowShard((9, 2), 1, 3)) == "Deal(whole=(9, 2), part=1, parts=3)"
    assert repr(Box((0, 1), (2, 3))) == "Box(start=(0, 1), shape=(2, 3))"
