"""An arm against the best of its rivals and against a limit, and the words for many arms."""

import attnbench
from attnbench._record.read import read_record
from attnbench._report.words import ratio

SUITE = """
def absent():
    raise attnbench.Unsupported("not installed")

@attnbench.suite(n=[1, 2])
def race(n):
    times = {"ours": 4.0, "a": 2.0 if n == 1 else 64.0, "b": 32.0, "read": 1.0}
    arms = {name: taking(ms, ids=[1]) for name, ms in times.items()}
    arms["cheat"] = taking(0.5, ids=[2])
    arms |= {name: attnbench.Lazy(absent) for name in "xyz"}
    return attnbench.Comparison(arms, rivals=["a", "b", "cheat", *"xyz"], limit="read")
"""
MEANS = "over 2 cells, ours has 2.00× [2.00, 2.00] the speed of the best peer, and 0.25× the speed"


def test_the_best_sound_rival_counts_in_each_cell(user):
    ran = user.run(SUITE)
    page = (ran.folder / "record.md").read_text(encoding="utf-8")
    assert MEANS in page
    assert "| 1 | ours | a | 0.50× [0.50, 0.50] | 0.25× [0.25, 0.25] |" in page
    assert "| 2 | ours | b | 8.00× [8.00, 8.00] | 0.25× [0.25, 0.25] |" in page
    assert "3 arms are unsupported." in ran.out
    assert "x, y, z at n=1 and 1 more cell, unsupported: not installed" in ran.out
    assert read_record(ran.folder).meta.peers.limit == "read"


def test_the_summary_has_the_ratio_to_the_best_peer_and_its_mean(user):
    ran = user.run(SUITE)
    columns = ("best_peer", "peer_speedup", "peer_speedup_low", "peer_verdict", "peer_geomean")
    found = [tuple(ran.column(name)[n, "ours"] for name in columns) for n in "12"]
    assert found == [("a", "0.5", "0.5", "slower", "2"), ("b", "8", "8", "faster", "2")]
    assert not any(ran.column("peer_speedup")["1", arm] for arm in ("a", "cheat", "read"))
    assert [ran.column("limit_speedup")["1", arm] for arm in ("ours", "a")] == ["0.25", "0.5"]
    assert attnbench.load(ran.folder).summary["peer_geomean_high"].max() == 2


def test_the_gap_closed_has_a_mean_only_if_no_cell_is_lost(user):
    page = (user.run(SUITE).folder / "record.md").read_text(encoding="utf-8")
    assert "-200% |" in page and "0.25] | 90% |" in page
    assert "of the gap" not in page
    user.write("ahead.py", SUITE.replace("2.0 if", "5.0 if"))  # 1 of 4, and 28 of 31
    user.type("run", "ahead.py", "--runs", "3", "--out", "ahead")
    assert "closes 48% of the gap" in (user.folder / "ahead/record.md").read_text(encoding="utf-8")


def test_the_ratio_to_the_best_peer_leads_unless_an_arm_is_at_fault(user):
    assert "cheat gives a different output" in user.run(SUITE).out.split("Against the best")[0]
    user.write("fair.py", SUITE.replace("ids=[2]", "ids=[1]"))
    out = user.type("run", "fair.py", "--runs", "3", "--out", "fair").out
    assert out.startswith("As a geometric mean over 2 cells, ours") and out.count("geometric") == 1


def test_a_limit_is_no_contender_in_a_suite_without_rivals(user):
    ran = user.run("""
        @attnbench.suite(n=[1, 2])
        def bounded(n):
            arms = {"old": taking(8.0, ids=[1]), "new": taking(4.0, ids=[1])}
            arms["read"] = taking(0.25 if n == 1 else 16.0)
            return attnbench.Comparison(arms, limit="read")
    """)
    assert ran.out.splitlines()[0] == (
        "new is 2.00× faster than old in both cells. "
        "As a geometric mean over 2 cells, new has 0.50× the speed of read."
    )


def test_merged_shards_keep_the_rivals(user):
    user.write("suite.py", SUITE)
    for index in "12":
        user.type("run", "suite.py", "--runs", "3", "--shard", f"{index}/2", "--out", index)
    assert MEANS in user.type("merge", "1", "2", "--out", "record").out


def test_a_rival_that_is_no_arm_is_named(user):
    ran = user.run(SUITE.replace('limit="read"', 'limit="raed"'))
    assert (ran.status, "raed" in ran.err) == (2, True)


def test_a_small_ratio_keeps_its_digits():
    assert [ratio(x) for x in (0.0312, 0.25, 1.004, 250)] == ["0.0312", "0.25", "1.004", "250"]
