"""`attnbench run`, as a user types it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from attnbench._model.errors import InputError
from attnbench._model.plan import Plan
from attnbench._model.record import Meta, Record
from attnbench._record.merge import merge_shards
from attnbench._record.read import read_record

TWO_ARMS = """
@attnbench.suite(context=[2048, 8192])
def pair(context):
    "Is b faster?"
    return {"a": taking(2.0, ids=[1, 2]), "b": taking(1.0, ids=[1, 2])}
"""


def test_the_readmes_suite_gives_a_whole_and_private_record(user):
    suite = Path(__file__).parents[3] / "examples" / "softmax.py"
    ran = user.type(
        "run", str(suite), "--context", "2k", "--width", "4", "--runs", "3", "--samples"
    )
    (ran.folder,) = (user.folder / "results").iterdir()
    assert ran.status == 0
    assert ran.folder.name.endswith("-softmax-cpu")
    names = {"runs.csv", "summary.csv", "meta.json", "record.md", "samples.csv"}
    assert {file.name for file in ran.folder.iterdir()} == names
    assert list(ran.column("path").values()) == ["exp+sum+div", "softmax"]
    assert ran.column("identity")["2048", "4", "fused"] in ("close", "bitwise")
    times = [row for row in ran.table("runs.csv") if row["metric"] == "time"]
    assert {(row["timer"], row["cache"]) for row in times} == {("clock/flushed", "cold")}
    assert (ran.meta["format"], ran.meta["complete"]) == (1, True)
    assert "softmax.py" in ran.meta["imported"]
    for file in ran.folder.iterdir():
        assert str(user.folder) not in file.read_text()
        assert str(suite.parent) not in file.read_text()


def test_json_holds_the_verdicts_whatever_the_suite_prints(user):
    ran = user.run("print('hello')" + TWO_ARMS, "--json")
    rows = [row for row in json.loads(ran.out)["summary"] if row["metric"] == "step"]
    assert [(r["axis.context"], r["arm"], r["speedup"], r["verdict"]) for r in rows[:2]] == [
        (2048, "a", None, None),
        (2048, "b", pytest.approx(2), "faster"),
    ]
    assert "hello" in ran.err


def test_a_workload_is_measured_from_a_reset_state(user):
    ran = user.run("""
        @attnbench.suite
        def plans():
            cache = set()
            def generate():
                builds = len({1, 2, 3} - cache)
                cache.update({1, 2, 3})
                return attnbench.Result(metrics={"plan_builds": builds})
            return {"cold": attnbench.Workload(generate, cache.clear)}
    """)
    rows = {row["metric"]: row for row in ran.table("summary.csv")}
    assert list(rows) == ["time", "plan_builds"]
    assert rows["plan_builds"]["min"] == "3"


def test_wrong_outputs_get_no_verdict_and_a_stale_output_is_wrong(user):
    ran = user.run("""
        import numpy as np
        @attnbench.suite
        def double():
            x, last = np.random.rand(1 << 20), []
            def stale(x):
                last[:] = last or [x * 2]
                return last[0]
            arms = {"a": lambda x: x * 2, "b": lambda x: x + x, "off": lambda x: x * 2.01}
            calls = {name: attnbench.Call(f, [x]) for name, f in {**arms, "stale": stale}.items()}
            return attnbench.Comparison(calls, bytes=x.nbytes)
    """)
    assert ran.status == 1
    assert list(ran.column("identity").values())[1:] == ["bitwise", "differs", "wrong"]
    assert [bool(verdict) for verdict in ran.column("verdict").values()] == [
        False,
        True,
        False,
        False,
    ]
    assert ran.table("runs.csv")[0]["timer"] == "clock/rotated"
    assert {"bandwidth", "of_read_rate"} <= {row["metric"] for row in ran.table("summary.csv")}
    assert "above-hardware" in ran.concerns


def test_an_arm_gets_no_credit_for_what_another_left_in_their_buffer(user):
    ran = user.run("""
        import numpy as np
        @attnbench.suite
        def shared():
            x, out = np.random.rand(64), np.empty(64)
            def doubling(count):
                out[:count] = 2 * x[:count]
                return out
            return {name: lambda n=n: doubling(n) for name, n in dict(a=64, b=64, short=63).items()}
    """)
    assert ran.column("identity") == {"a": "unchecked", "b": "bitwise", "short": "differs"}


def test_two_arms_on_one_path_are_a_warning(user):
    ran = user.run("""
        counts = {"slow": 0}
        def call():
            counts["slow"] += 1
        @attnbench.suite
        def switch():
            return attnbench.Comparison({"off": call, "on": call}, paths=lambda: counts)
    """)
    assert ran.column("path") == {"off": "slow", "on": "slow"}
    assert "off and on both ran slow" in ran.out
    assert "same-path" in ran.concerns


def test_two_settings_of_one_kernel_far_apart_in_time_are_no_warning(user):
    ran = user.run("""
        import itertools
        calls = itertools.count()
        @attnbench.suite
        def tiles():
            arms = {"small": taking(4.0), "large": taking(1.0), "unreached": taking(1.1)}
            return attnbench.Comparison(arms, paths=lambda: {"kernel": next(calls)})
    """)
    details = [w["detail"] for w in ran.meta["warnings"] if w["concern"] == "same-path"]
    assert details == ["large and unreached both ran kernel"]


def test_one_noisy_run_of_two_settings_far_apart_is_no_warning(user):
    ran = user.run("""
        import itertools
        calls, times = itertools.count(), iter([1.0, 4.0, 1.0])
        @attnbench.suite
        def tiles():
            arms = {"small": taking(4.0), "large": taking(next(times))}
            return attnbench.Comparison(arms, paths=lambda: {"kernel": next(calls)})
    """)
    assert "same-path" not in ran.concerns


@pytest.mark.parametrize(
    ("arms", "question"),
    [
        ("x,y", "How do x and y compare on the cells of suite?"),
        ("a", "How do a, x and y compare on the cells of suite?"),
        ("a,b", "Does b beat a?"),
    ],
)
def test_the_question_is_about_arms_that_ran(user, arms, question):
    user.write("mine.py", "def f(): return 2.0")
    suite = """
        @attnbench.suite
        def race():
            "Does b beat a?"
            arms = {"a": taking(1.0), "b": taking(1.0)}
            return attnbench.Comparison(arms, adapt=lambda kernel: taking(kernel()))
    """
    ran = user.run(suite, "--kernel=x=mine.py:f", "--kernel=y=mine.py:f", "--arms", arms)
    assert ran.meta["question"] == question


def test_control_characters_in_any_text_leave_the_record_readable(user):
    ran = user.run(r"""
        TEXT = "".join(map(chr, range(32))) + "\x7f\x85\udcff."

        def broken():
            raise RuntimeError("bad\0byte" + TEXT)

        @attnbench.suite(name=["a\0b"])
        def odd(name):
            metrics = {attnbench.Metric("st\0ep", "ms", "lower"): 1.0}
            work = attnbench.Workload(lambda: attnbench.Result(metrics=metrics))
            return {"a\0": work, "b": broken}
    """)
    assert b"\0" not in b"".join(file.read_bytes() for file in ran.folder.iterdir())
    first, second = read_record(ran.folder).runs[:2]
    assert (first.arm, first.readings[0].value) == (r"a\x00", 1.0)
    assert r"bad\x00byte" in second.reason


def test_a_broken_arm_costs_its_own_cell_and_not_the_sweep(user):
    ran = user.run(
        """
        import os, time
        def unsupported():
            raise attnbench.Unsupported("needs a GPU")
        FAULTS = {
            "raises": lambda: 1 / 0,
            "crashes": os.abort,
            "exits": lambda: os._exit(0),
            "hangs": lambda: time.sleep(600),
            "too big": lambda: attnbench.require_memory(2**60, "cpu"),
            "unsupported": unsupported,
            "fine": lambda: None,
        }
        @attnbench.suite(fault=[*FAULTS, "suite"])
        def faults(fault):
            return {"a": taking(1.0), "b": attnbench.Workload(FAULTS[fault])}
        """,
        *("--timeout", "4s"),
    )
    statuses = ran.column("status")
    assert ran.status == 4
    assert [s for (_, arm), s in statuses.items() if arm != "a"] == [
        *("failed", "failed", "failed", "failed", "oom", "unsupported", "ok", "failed")
    ]
    assert {runs for (_, arm), runs in ran.column("runs").items() if arm == "a"} == {"3"}
    assert "ZeroDivisionError: division by zero (suite.py, line" in ran.out


def test_a_users_kernel_joins_as_an_arm(user):
    user.write("mine.py", "def kernel():\n    return 0.5", prelude="")
    ran = user.run(
        """
        @attnbench.suite
        def open_to_all():
            return attnbench.Comparison({"a": taking(1.0)}, adapt=lambda f: taking(f()))
        """,
        *("--kernel", "mine=mine.py:kernel", "--arms", "a"),
    )
    assert ran.column("speedup")["mine"] == "2"


@pytest.mark.parametrize(
    ("suite", "words", "message"),
    [
        (TWO_ARMS, ["--runs", "2"], "Fewer than 3 runs"),
        (TWO_ARMS, ["--arms", "c"], "unknown arm 'c'"),
        (TWO_ARMS, ["--width", "4"], "unknown axis 'width'"),
        (TWO_ARMS, ["--device", "cuda"], "no NVIDIA GPU"),
        ("import nothing_like_it", [], "line 7: ModuleNotFoundError"),
        ("", [], "no function decorated"),
        ("@attnbench.suite\ndef s():\n    return {'a': 3}", [], "Return something to call"),
        (TWO_ARMS, ["--out", ""], "--out is empty"),
        ("never loaded", ["--out", "suite.py/record"], "suite.py is a file"),
        (
            "@attnbench.suite\ndef s():\n    return attnbench.Comparison({'a': int}, require='x')",
            [],
            "write 'bitwise' or 'ids'",
        ),
    ],
)
def test_a_mistake_gets_a_line_and_leaves_nothing(user, suite, words, message):
    ran = user.run(suite, *words)
    assert (ran.status, ran.folder.exists()) == (2, False)
    assert message in ran.err
    assert "Traceback" not in ran.err


def test_a_record_is_never_overwritten(user):
    user.write("record/keep.txt", "mine", prelude="")
    ran = user.run("never loaded")
    assert ran.status == 2
    assert "record is not empty" in ran.err
    assert [file.name for file in (user.folder / "record").iterdir()] == ["keep.txt"]


def test_a_closed_pipe_and_an_endless_timeout_change_nothing(user):
    user.write("suite.py", TWO_ARMS)
    process = user.start("run", "suite.py", "--runs", "3", "--timeout", "9999h", "--json")
    process.stdout.close()
    assert user.finish(process).status == 0
    process = user.start("gate", "results", "--markdown", "-", "--junit", "gate.xml")
    process.stdout.close()
    assert user.finish(process).status == 0
    assert (user.folder / "gate.xml").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("stream", "status"), [("2", 0), ("1", 2)])
def test_a_log_on_a_full_disk_loses_no_record(user, stream, status):
    user.program = ["sh", "-c", f'"$@" {stream}>/dev/full', "sh", *user.program]
    ran = user.type("exec", "true", "--runs", "3", "--out", "record")
    assert (ran.status, ran.meta["complete"]) == (status, True)


def test_dry_run_lists_the_work_and_writes_nothing(user):
    ran = user.run(TWO_ARMS, "--dry-run")
    assert (ran.status, ran.folder.exists()) == (0, False)
    assert "2 cells, 3 runs each" in ran.out
    assert "context=8k" in ran.out


def test_shards_merge_into_the_record_of_the_whole_sweep(user):
    whole = user.run(TWO_ARMS)
    for index in "12":
        user.type("run", "suite.py", "--runs", "3", "--shard", f"{index}/2", "--out", index)
    assert "shards are missing: 2/2" in user.type("merge", "1", "--out", "merged").err
    merged = user.type("merge", "2", "1", "--out", "merged", record="merged")
    assert merged.status == 0
    for name in ("speedup_low", "verdict", "identity"):
        assert merged.column(name) == whole.column(name)


def test_shards_may_differ_in_a_library_but_not_in_the_other_tree():
    def merged(name, *versions):
        plans = (Plan("s", (), shard=(index, 2)) for index in (1, 2))
        metas = (Meta(plan, versions={name: v}) for plan, v in zip(plans, versions, strict=True))
        return merge_shards({str(meta.plan.shard): Record(meta, ()) for meta in metas})

    assert merged("torch", "2.11", "2.13").meta.versions == {"torch": "2.11 | 2.13"}
    with pytest.raises(InputError, match="differ in their commits"):
        merged("tree main", "abc", "def")


def test_doctor_says_which_arms_can_run(user):
    user.write(
        "suite.py",
        """
        def absent():
            raise attnbench.Unsupported("install the peer")
        @attnbench.suite
        def peers():
            return {"ours": lambda: 1, "peer": attnbench.Lazy(absent)}
    """,
    )
    found = json.loads(user.type("doctor", "suite.py", "--json").out)
    assert found["arms"] == {"suite": "ours can run; peer is unsupported: install the peer"}
    assert "torch" in found["versions"]


def test_the_parent_never_imports_torch(user):
    user.write("suite.py", TWO_ARMS)
    for words in (["--help"], ["run", "suite.py", "--runs", "3"]):
        command = [sys.executable, "-X", "importtime", "-m", "attnbench", *words]
        ran = subprocess.run(command, cwd=user.folder, capture_output=True, text=True, check=True)
        assert "cannot be loaded" not in ran.stderr
        assert "torch" not in {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}


def test_a_reference_binds_an_arm_that_returns_nothing_in_any_locale(user):
    user.environment["PYTHONIOENCODING"] = "ascii"
    ran = user.run("""
        @attnbench.suite
        def forgetful():
            arms = {"right": lambda: 2.0, "empty": lambda: None}
            return attnbench.Comparison(arms, reference=lambda: 2.0)
    """)
    assert (ran.status, ran.column("identity")) == (1, {"right": "close", "empty": "wrong"})


@pytest.mark.parametrize(
    ("arms", "status", "said"),
    [
        ('{"a": giving([1.0, 2.0]), "b": giving(None)}', 4, "could not be checked"),
        ('{"a": giving([1.0, 2.0]), "b": giving(object())}', 4, "could not be checked"),
        ('{"a": giving(None), "b": giving(None)}', 0, "unchecked: there is no output"),
        ('Comparison({"a": giving([1.0]), "b": giving(None)}, limit="b")', 0, "unchecked: there"),
    ],
)
def test_an_arm_with_nothing_to_check_passes_only_where_that_is_natural(user, arms, status, said):
    ran = user.run(f"""
        from attnbench import Comparison
        @attnbench.suite
        def outputs():
            times = iter([2.0, 1.0])
            giving = lambda output: taking(next(times), output=output)
            return {arms}
    """)
    speed = "a has 0.50× the speed of b" if "limit" in arms else "2.00× faster"
    assert (speed in ran.out.partition("\n")[0]) is not bool(status)
    for options in ([], ["--untimed"]) if status else ([],):
        gate = user.type("gate", "record", "--markdown", "-", *options)
        assert (gate.status, said in gate.out) == (status, True)
