"""When `launch` moves a job onto more hosts, and what it makes of a bad discovery script."""

import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore_hvd.cli.launch import discovery
from kvstore_hvd.cli.launch.flags import CommandLine
from kvstore_hvd.cli.launch.growth import Growth
from kvstore_hvd.cli.launch.output import JobState
from kvstore_hvd.plans.growth import RETRY_SECONDS, GrowthPlan, gained

pytestmark = pytest.mark.once
quick = settings(derandomize=True, deadline=None, max_examples=100)
lists = st.dictionaries(st.sampled_from("bcde"), st.integers(1, 3))
STEADY = 60


def simulate(looks, most, broken=()):
    """The job begins on host a. Yields the time and the slots before and after each growth."""
    plan, running = GrowthPlan(1, most, STEADY), {"a": 1}
    for now, listed in looks:
        if wanted := plan.see(now, {**listed, "a": 1}, running):
            yield now, running, wanted
            plan.begin()
            if wanted.keys() & set(broken):
                plan.failed(running, wanted)
            else:
                plan.worked(running, wanted)
                running = wanted


@quick
@given(st.lists(st.tuples(lists, st.integers(1, 6)), max_size=12), st.integers(1, 9))
def test_a_job_only_gains_slots_that_have_been_steady_since_its_start(periods, most):
    each = [listed for listed, length in periods for _ in range(length)]
    looks, started = [(20 * look, listed) for look, listed in enumerate(each)], 0
    for now, before, after in simulate(looks, most):
        assert sum(before.values()) < sum(after.values()) <= most
        assert not gained(after, before)
        assert [*after][: len(before)] == [*before]
        assert now - started >= STEADY
        for listed in (listed for then, listed in looks if now - STEADY <= then <= now):
            assert all(listed.get(host, 0) >= after[host] for host in gained(before, after))
        started = now


@quick
@given(lists, st.integers(1, 14))
def test_a_steady_list_is_taken_in_one_restart(listed, most):
    growths = simulate([(now, listed) for now in range(0, 300, 20)], most)
    room = min(most, 1 + sum(listed.values()))
    assert [(now, sum(after.values())) for now, _, after in growths] == [(60, room)] * (room > 1)


@quick
@given(lists, st.sets(st.sampled_from("bcde")), st.integers(2, 14))
def test_in_a_day_good_hosts_get_in_and_bad_ones_are_seldom_tried(listed, broken, most):
    growths = [*simulate([(now, listed) for now in range(0, 86400, 300)], most, broken)]
    good = [sum(after.values()) for _, _, after in growths if not after.keys() & broken]
    room = 1 + sum(slots for host, slots in listed.items() if host not in broken)
    assert max(good, default=1) == min(room, most)
    for host in broken:
        assert sum(host in after for _, _, after in growths) <= 5


def test_a_job_does_not_restart_on_a_host_that_has_left_the_list():
    plan = GrowthPlan(1, 9, 0)
    assert plan.see(0, {"a": 2, "c": 4}, {"a": 2, "b": 1}) is None
    assert plan.see(1, {"c": 4, "a": 2, "b": 1}, {"a": 2, "b": 1}) == {"a": 2, "b": 1, "c": 4}


def test_a_restart_after_a_failure_takes_a_suspect_only_if_it_must():
    plan = GrowthPlan(2, 8, 0)
    plan.failed({"a": 2}, {"a": 3, "b": 2})
    assert plan.start_on({"b": 2, "a": 3}) == {"a": 2}
    assert plan.start_on({"b": 2, "c": 1}) == {"b": 2, "c": 1}
    assert plan.see(0, {"a": 2, "b": 2}, {"a": 2}) is None
    assert plan.see(RETRY_SECONDS, {"a": 2, "b": 2}, {"a": 2}) == {"a": 2, "b": 2}
    plan.worked({"a": 2}, {"a": 2, "b": 2})
    assert plan.start_on({"b": 2, "a": 3}) == {"b": 2, "a": 2}


def growth_under(script, *flags, listening=(1,)):
    words = ["--host-discovery-script", script, "--grow-after", "0", *(flags or ["--min-np", "1"])]
    growth, state = Growth(CommandLine.read([*words, "true"])), JobState("mark")
    growth.begin({"a": 1})
    state.listening_sizes.update(listening)
    return growth, state


def free_start(growth, state, status):
    return growth.next_hosts(state, status, []) if growth.is_new_start_free(state, status) else None


def asks(growth, state, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if growth.should_ask(state):
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize(
    ("flags", "ranks"), [("--min-np 1", 5), ("-np 1 --max-np 3", 3), ("-np 4 --min-np 1", 4)]
)
def test_a_job_grows_up_to_its_bound(flags, ranks):
    growth, state = growth_under("echo a:5", *flags.split())
    assert asks(growth, state)
    state.has_stopped_to_grow = True
    assert free_start(growth, state, 0) == {"a": ranks}


@pytest.mark.parametrize(
    ("flags", "listening"),
    [("-np 1", [1]), ("--min-np 1 --grow-after inf", [1]), ("--min-np 1", [])],
)
def test_a_job_that_cannot_grow_is_not_asked(flags, listening):
    assert not asks(*growth_under("echo a:5", *flags.split(), listening=listening), 0.2)


@pytest.mark.parametrize("has_settled", [False, True])
def test_only_an_early_failure_is_blamed_on_new_hosts(has_settled):
    growth, state = growth_under("echo a:2")
    assert asks(growth, state)
    state.has_stopped_to_grow = True
    growth.begin(free_start(growth, state, 143))
    state = JobState("mark")
    state.has_settled = has_settled
    assert free_start(growth, state, 1) == (None if has_settled else {"a": 1})
    growth.begin({"a": 1})
    assert free_start(growth, JobState("mark"), 1) is None


@pytest.mark.parametrize(
    ("during_save", "on_trial", "hosts"),
    [("b:1", None, {"b": 1}), ("a:1", None, {"a": 1}), ("a:1\nb:1", "b:1", {"b": 1})],
)
def test_a_new_start_takes_only_hosts_that_are_still_listed(tmp_path, during_save, on_trial, hosts):
    listed = tmp_path / "hosts"
    listed.write_text("a:1\nb:1")
    growth, state = growth_under(f"cat {listed}")
    assert asks(growth, state)
    listed.write_text("")  # A gap, as when the file is being written, changes nothing.
    assert not asks(growth, state, 0.5)
    growth.discovery.cancel()
    listed.write_text(during_save)
    state.has_stopped_to_grow = True
    found = free_start(growth, state, 0)
    if on_trial:
        assert found == {"a": 1, "b": 1}
        growth.begin(found)
        listed.write_text(on_trial)
        found = free_start(growth, JobState("mark"), 1)
    assert found == hosts


def test_a_restart_outlasts_nonsense_from_a_script_that_has_worked(tmp_path):
    script = f"cd {tmp_path}; echo >> runs; [ $(wc -l < runs) = 2 ] && echo no route || echo a:1"
    growth, _ = growth_under(script)
    assert [growth.await_hosts([]) for _ in range(2)] == [{"a": 1}] * 2


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("exit 3", "has failed with status 3"),
        ("echo a b", "cannot read line 1"),
        ("echo a:1000000000000000", "at most 65,536 slots"),
        ("exit 127", "cannot run"),
        ("sleep 600 & echo $! > {pid}; wait", "has not ended"),
    ],
)
def test_a_running_job_outlasts_a_bad_script(tmp_path, monkeypatch, capsys, trouble, words):
    if "sleep" in trouble:
        monkeypatch.setattr(discovery, "_MOST_SECONDS", 1)
    ran, pid = tmp_path / "ran", tmp_path / "pid"
    script = f"if [ -e {ran} ]; then echo a:2; else touch {ran}; {trouble.format(pid=pid)}; fi"
    assert asks(*growth_under(script))
    assert words in capsys.readouterr().err
    if pid.exists() and psutil.pid_exists(sleeper := int(pid.read_text())):
        assert psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "flags",
    ["--grow-after 5", *(f"--host-discovery-script x --grow-after={n}" for n in ("-1", "nan"))],
)
def test_a_wrong_wait_is_refused(flags):
    with pytest.raises(SystemExit, match="--grow-after"):
        CommandLine.read(["-np", "2", *flags.split(), "true"])
