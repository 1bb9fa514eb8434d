"""One suite in two trees."""

import shutil
import subprocess

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

SUITE = """
import os
from engine import cost

@attnbench.suite(n=[1, 2])
def decode(n):
    with open(os.environ["PIDS"], "a") as log:
        print(os.getpid(), file=log)
    return {"native": taking(cost.MS, ids=cost.IDS)}
"""


def git(user, *words):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    return subprocess.check_output(["git", *identity, *words], cwd=user.folder, text=True)


def engine(user, ms, ids="[1, 2]", root="src"):
    user.write(f"{root}/engine/__init__.py", "", prelude="")
    user.write(f"{root}/engine/cost.py", f"MS, IDS = {ms}, {ids}", prelude="")


@pytest.fixture
def repository(user, tmp_path_factory):
    user.environment["PIDS"] = str(tmp_path_factory.mktemp("log") / "pids")
    user.write("bench.py", SUITE)
    user.write(".gitignore", "record\n*.built", prelude="")
    engine(user, 1.0)
    git(user, "init", "-qb", "main")
    git(user, "add", ".")
    git(user, "commit", "-qm", "Start")
    return user


def compare(user, *words):
    return user.type("compare", "bench.py", "--runs", "3", "--out", "record", *words)


def test_uncommitted_changes_meet_their_twin_in_fresh_processes(repository, tmp_path_factory):
    installed = tmp_path_factory.mktemp("installed")
    engine(repository, 99.0, root=installed)
    repository.environment["PYTHONPATH"] = str(installed)
    engine(repository, 2.0)
    before = git(repository, "status", "--porcelain", "--ignored")
    ran = compare(repository, "--rev", "main")
    assert ran.status == 0
    assert ran.column("median") == {
        (n, arm): ms for n in "12" for arm, ms in (("native@main", "1"), ("native", "2"))
    }
    assert ran.column("verdict")["1", "native"] == "slower"
    assert ran.meta["imported"]["engine"] != ran.meta["imported"]["engine@main"]
    with open(repository.environment["PIDS"]) as log:
        assert (
            len(set(log)) == 2 * 3 + 2
        )  # a pair to each run, and one that profiles the slower cell
    shutil.rmtree(ran.folder)
    assert git(repository, "status", "--porcelain", "--ignored") == before


def test_changed_ids_differ_across_trees(repository, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    engine(repository, 1.0, "[1, 3]", root=other / "src")
    ran = compare(repository, "--tree", str(other), "--gate")
    assert (ran.status, ran.column("identity")["1", "native"]) == (1, "differs")


def test_each_tree_is_built_in_a_copy_and_shares_what_it_is_given(repository):
    repository.write("ids.built", "[7]", prelude="")
    reading = "MS, IDS = float(open('ms.built').read()), eval(open('ids.built').read())"
    repository.write("src/engine/cost.py", reading, prelude="")
    repository.write("ms", "4", prelude="")
    git(repository, "add", ".")
    git(repository, "commit", "-qm", "Read what is built")
    repository.write("ms", "2", prelude="")
    ran = compare(repository, "--rev", "HEAD", "--build", "cp ms ms.built", "--share", "*.built")
    assert (ran.column("speedup")["1", "native"], ran.status) == ("2", 0)
    assert not (repository.folder / "ms.built").exists()


def test_a_suite_that_takes_nothing_from_the_other_tree_is_refused(repository):
    repository.write("bench.py", "@attnbench.suite\ndef alone():\n    return {'a': taking(1.0)}")
    ran = compare(repository, "--rev", "main")
    assert ran.status == 2
    assert "imported nothing from main" in ran.err


INLINE = """
import functools
from engine import cost
SCALE = 1.0

@functools.cache
def kernel():
    return SCALE * cost.MS

def answer():
    return 1.0

@attnbench.suite(n=[1])
def inline(n):
    return attnbench.Comparison({"a": lambda: kernel() * n}, reference=answer)
"""


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("SCALE * cost.MS", "cost.MS * SCALE", "@functools.cache"),
        ("SCALE = 1.0", "SCALE = 1", "SCALE = 1"),
        ("kernel() * n", "n * kernel()", "n * kernel()"),
        ("n=[1]", "n=[1.0]", None),
        ("return 1.0", "return 2 / 2", None),
        ("def kernel():", "def kernel():  # the code under test", None),
    ],
)
def test_timed_code_that_changed_in_the_suites_own_file_is_refused(repository, old, new, line):
    repository.write("bench.py", INLINE)
    git(repository, "commit", "-qam", "Put the kernel in the suite")
    repository.write("bench.py", INLINE.replace(old, new))
    ran = compare(repository, "--rev", "main", "--no-explain")
    assert (ran.status == 2) == bool(line)
    if line:
        lines = (repository.folder / "bench.py").read_text().splitlines()
        number = next(n for n, text in enumerate(lines, 1) if line in text)
        assert f"the change at bench.py:{number} is in the suite's own file" in ran.err


def test_a_suite_may_change_with_its_engine_or_when_it_is_shared(repository):
    repository.write("bench.py", INLINE)
    git(repository, "commit", "-qam", "Put the kernel in the suite")
    repository.write("bench.py", INLINE.replace("SCALE = 1.0", "SCALE = 1"))
    assert compare(repository, "--rev", "main", "--no-explain", "--share", "bench.py").status == 0
    shutil.rmtree(repository.folder / "record")
    engine(repository, "2 / 2")
    assert compare(repository, "--rev", "main", "--no-explain").status == 0


def test_an_unknown_revision_is_named(repository):
    assert "--rev mian: no such commit" in compare(repository, "--rev", "mian").err


def test_a_folder_of_any_name_is_redirected_and_extensions_are_built_apart(repository):
    code = "import os\nMS = {}\nIDS = [len(os.environ.get('TORCH_EXTENSIONS_DIR', '')) > 0]"
    repository.environment.pop("TORCH_EXTENSIONS_DIR", None)
    engine(repository, 1.0, root="ml-packages")
    repository.write("ml-packages/engine/cost.py", code.format(4.0), prelude="")
    git(repository, "add", ".")
    git(repository, "commit", "-qm", "Move")
    repository.write("ml-packages/engine/cost.py", code.format(8.0), prelude="")
    ran = compare(repository, "--rev", "HEAD", "--path", "ml-packages", "--set", "n=1")
    assert ran.column("median") == {("1", "native@HEAD"): "4", ("1", "native"): "8"}
    assert "token 0 is 0, not 1" in ran.column("reason")["1", "native"]


def test_what_this_tree_no_longer_runs_fails_the_gate(repository):
    repository.write(
        "bench.py",
        """
        from engine import cost
        @attnbench.suite(dim=cost.DIMS)
        def backends(dim):
            if dim not in cost.DIMS:
                raise NotImplementedError(f"no kernel for {dim}")
            return {name: taking(1.0) for name in cost.BACKENDS}
        """,
    )
    repository.write("src/engine/cost.py", "DIMS, BACKENDS = [64, 96], ['a', 'b']", prelude="")
    git(repository, "commit", "-qam", "Offer more")
    repository.write("src/engine/cost.py", "DIMS, BACKENDS = [64, 128], ['a']", prelude="")
    ran = compare(repository, "--rev", "main", "--gate")
    assert ran.status == 1
    assert {key: why for key, why in ran.column("reason").items() if why} == {
        ("64", "b"): "this tree has no such arm",
        ("96", "a"): "in this tree: no kernel for 96",
        ("96", "b"): "in this tree: no kernel for 96",
        ("128", "a@main"): "in main: no kernel for 128",
    }
    assert ran.column("status")["128", "a"] == "ok"


def test_on_a_cpu_one_tree_stands_still_while_the_other_is_timed(repository):
    repository.write(
        "bench.py",
        """
        import os, time, psutil, engine
        def rival_rests():
            (rival,) = (p for p in psutil.Process().parent().children() if p.pid != os.getpid())
            for _ in range(500):  # a signal takes a moment to arrive
                if rival.status() == psutil.STATUS_STOPPED:
                    return None
                time.sleep(0.01)
            return "the other worker is running"
        @attnbench.suite
        def alone():
            return {"a": attnbench.Workload(taking(1.0).run, check=rival_rests)}
        """,
    )
    ran = compare(repository, "--rev", "main")
    assert (ran.status, ran.column("reason")) == (0, {"a@main": "", "a": ""})


def test_outside_a_repository_the_way_out_is_named(user):
    user.environment["GIT_CEILING_DIRECTORIES"] = str(user.folder.parent)
    user.write("bench.py", SUITE)
    ran = compare(user, "--rev", "main")
    assert ran.status == 2
    assert "--rev needs a git repository; else use --tree DIR" in ran.err


def test_a_counter_that_grew_fails_the_gate(repository):
    repository.write(
        "bench.py",
        """
        from engine import cost
        @attnbench.suite
        def plans():
            counters = lambda: {"plan_builds": cost.MS}
            return {"a": attnbench.Workload(taking(1.0).run, counters=counters)}
        """,
    )
    engine(repository, 500)
    ran = compare(repository, "--rev", "main", "--gate")
    assert ran.status == 1 and "plan_builds was 1, and is 500" in ran.out
    shutil.rmtree(ran.folder)
    assert compare(repository, "--rev", "main", "--gate", "--ignore", "plan_builds").status == 0


def test_a_reference_that_changes_with_its_kernel_settles_nothing(repository):
    suite = """
        import torch
        from engine import cost

        @attnbench.suite
        def scaled():
            x = torch.rand(64)
            exact = lambda: x.double() * cost.MS
            return {"native": attnbench.Workload(lambda: x * cost.MS, reference=exact, laps=1)}
    """
    repository.write("bench.py", suite)
    engine(repository, 0.5)
    git(repository, "commit", "-qam", "Scale")
    engine(repository, 0.25)
    assert compare(repository, "--rev", "main").column("identity")["native"] == "differs"


def test_in_a_hook_a_submodule_and_a_build_find_their_own_repository(repository):
    git(repository, "rm", "-rq", "--cached", "src")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(repository, "-C", "src", *words)
    git(repository, "add", "--no-warn-embedded-repo", "src")
    git(repository, "commit", "-qm", "Make the engine a submodule")
    engine(repository, 2.0)
    repository.environment["GIT_DIR"] = str(repository.folder / ".git")
    ran = compare(repository, "--rev", "main", "--set", "n=1", "--build", 'test -z "$GIT_DIR"')
    assert ran.column("speedup")["1", "native"] == "0.5"

    shutil.rmtree(repository.folder / "src/.git")
    git(repository, "-C", "src", "init", "-q")
    ran = repository.type("compare", "bench.py", "--rev", "main")
    assert "--rev main, submodule src at " in ran.err


def test_a_resume_holds_each_fresh_copy_to_the_one_that_was_measured(repository, tmp_path_factory):
    suite = """
    import os, signal

    @attnbench.suite(n=[1, 2])
    def decode(n):
        from engine import cost
        if n == 2 and os.path.exists(hold := os.environ["HOLD"]):
            os.kill(int(open(hold).read()), signal.SIGINT)
            signal.pause()
        return {"native": taking(cost.MS)}
    """
    repository.write("bench.py", suite)
    other = tmp_path_factory.mktemp("other")
    engine(repository, 2.0, root=other / "src")
    repository.environment["HOLD"] = str(hold := other / "hold")
    words = ("--tree", other, "--build", "true", "--runs", "3", "--out", "record")
    hold.write_text(str((process := repository.start("compare", "bench.py", *words)).pid))
    assert repository.finish(process).status == 130
    hold.unlink()
    for root, copy, ms in (("src", "ours", 1.0), (other / "src", "base", 2.0)):
        engine(repository, 9.0, root=root)
        refused = repository.type("compare", "--resume", "record")
        assert f"the source {copy}/src/engine/cost.py has changed" in refused.err
        engine(repository, ms, root=root)
    ran = repository.type("compare", "--resume", "record")
    assert (ran.status, ran.column("speedup")["2", "native"]) == (0, "2")
