"""gate --previous"""

import pytest

ELSEWHERE = {"device": "another gpu"}


def test_a_renamed_cell_cannot_hide_a_slowdown(gate, record):
    before = record({"a": 100}, [{"context": 2048}])
    result = gate(record({"a": 1000}, [{"length": 2048}]), "--previous", before)
    assert result.exit == 1 and "missing now" in result.text


def test_a_dropped_arm_fails_and_a_new_or_slow_one_does_not(gate, record):
    before = record({"a": 100, "slow": 300})
    assert gate(record({"a": 100, "slow": 300, "new": 900}), "--previous", before).exit == 0
    assert gate(record({"a": 100}), "--previous", before).exit == 1
    assert (
        gate(record({"a": 100, "slow": {"status": "unsupported"}}), "--previous", before).exit == 1
    )


def test_axes_may_change_their_order(gate, record):
    before = record({"a": 100}, [{"x": 1, "y": 2}])
    assert gate(record({"a": 100}, [{"y": 2, "x": 1}]), "--previous", before).exit == 0


def test_times_are_compared_on_one_device_with_a_warning(gate, record):
    result = gate(record({"a": 120, "b": 60}), "--previous", record({"a": 100, "b": 50}))
    assert result.exit == 1 and "not interleaved" in result.warnings[0]


@pytest.mark.parametrize("change", [ELSEWHERE, {"timer": "clock"}, {"cache": "warm"}])
def test_elsewhere_only_speedups_carry(gate, record, change):
    before = record({"a": 100, "b": 50})
    slower_machine = record({"a": {"time": 300, **change}, "b": {"time": 150, **change}})
    result = gate(slower_machine, "--previous", before)
    assert result.exit == 0 and not result.warnings
    assert result.lines["No arm is 2% slower than before"]["state"] == "not measured"
    shrunk = record({"a": {"time": 30, **change}, "b": {"time": 20, **change}})
    assert gate(shrunk, "--previous", before).exit == 1


def test_with_nothing_that_carries_it_does_not_pass(gate, record):
    now = record({"a": {"time": 100, **ELSEWHERE}})
    assert gate(now, "--previous", record({"a": 100})).exit == 4


def test_a_baseline_that_improves_is_no_regression(gate, record):
    assert gate(record({"a": 70, "b": 50}), "--previous", record({"a": 100, "b": 50})).exit == 0


def test_a_record_passes_against_itself_however_noisy(gate, record):
    folder = record({"a": {"time": 100, "noise": 0.2}, "b": 50})
    assert gate(folder, "--previous", folder).exit == 0


def test_ids_carry_across_machines(gate, record):
    def now(ids):
        return gate(record({"a": {"time": 7, "ids": ids, **ELSEWHERE}}), "--previous", before)

    before = record({"a": {"time": 100, "ids": (5, 6, 7)}})
    assert now((5, 6, 7)).exit == 0
    assert now((5, 9, 7)).exit == 1 and "token 1 is 9, not 6" in now((5, 9, 7)).text
    assert now((5, 6)).exit == now(None).exit == 1


def test_ids_that_follow_the_seed_need_the_same_seed(gate, record):
    seeded = {"a": lambda cell, run: {"time": 100, "ids": (run, 1)}}
    before = record(seeded)
    assert gate(record(seeded), "--previous", before).exit == 0
    assert gate(record(seeded, seed=1), "--previous", before).exit == 4
    late = {"a": lambda cell, run: {"time": 100, "ids": (run, 1 + (run == 4))}}
    assert gate(record(late), "--previous", before).exit == 1


@pytest.mark.parametrize(
    ("was", "now", "status"), [(0, 0, 0), (0, 1, 1), (3, 4, 1), (3, 1, 0), (1000, 1010, 0)]
)
def test_a_counter_may_not_grow(gate, record, was, now, status):
    before = record({"a": {"time": 100, "counters": {"plan_builds": was}}})
    after = record({"a": {"time": 900, "counters": {"plan_builds": now}}})
    assert gate(after, "--previous", before, "--untimed").exit == status


def test_a_counter_may_not_vanish_unless_ignored(gate, record):
    before = record({"a": {"time": 100, "counters": {"hits": 3}}})
    after = record({"a": 100})
    assert gate(after, "--previous", before).exit == 1
    assert gate(after, "--previous", before, "--ignore", "hits").exit == 0


def test_times_are_compared_however_the_sweeps_were_split(gate, record):
    before = record({"a": {"time": 100, "device": "gpu #0"}})
    result = gate(record({"a": {"time": 120, "device": "gpu #1.2"}}), "--previous", before)
    assert result.lines["No arm is 2% slower than before"]["state"] == "unmet"
