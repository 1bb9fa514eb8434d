"""What the markdown pages and the technical report say."""

import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from attnbench import InputError
from attnbench._model.cell import Cell
from attnbench._model.metric import TIME, Metric
from attnbench._model.outcome import Identity, Peers, Status
from attnbench._model.profile import ArmProfile, KernelTime
from attnbench._model.record import Table
from attnbench._model.warnings import RunWarning, WarningKind
from attnbench._record.read import read_record
from attnbench._report import summary
from attnbench._report.markdown import escape
from attnbench._report.save import save_record

CRITERIA = """
[[criterion]]
says = "Twice as fast"
speedup = 1.9
[[criterion]]
says = "Fast on the host too"
device = "host"
faster = true
[[criterion]]
says = "Fast on a phone"
not_measured = "No phone was at hand."
"""


def test_the_front_page_opens_with_the_newest_finding_and_its_figure(record, report, page):
    record("z-old", {"old": 100, "new": 50}, day=1)
    record("a-new", {"old": 100, "new": 25}, day=2, question="Is it quick?")
    record("cpu", {"old": 100, "new": 200}, day=3, device="host", gpu=False)
    report("results", figures=True)
    _, question, found, figure, _, records, *_ = page("README.md").split("\n\n")
    assert (question, found) == ("Is it quick?", "**new is 4.00× faster than old.**")
    assert figure.endswith("(figures/a-new.arms.svg)")
    assert records.splitlines() == [
        "- [a-new](demo.md) · card · identity: close · runs: 5",
        "- [cpu](demo.md) · host · identity: close · runs: 5",
    ]
    assert "| z-old | card |  | new is 2.00× faster than old. |" in page("demo.md")
    for name in ("demo.md", "report.en.md", "report.ko.md", "index.html"):
        before = re.split(r"!\[|<img", page(name))[0]
        assert before.count("4.00×") == 1 and not re.search(r"<table|\|---", before)


def test_a_race_leads_unless_another_record_is_named(record, report, page):
    record("race", {"ours": 100, "peer": 300}, suite="race", peers=Peers(("peer",)))
    record("newer", {"old": 100, "new": 25}, day=2)
    report("results")
    assert page("README.md").startswith("# Reports\n\n**ours has 3.00×")
    report("results", "--lead=newer")
    assert page("README.md").startswith("# Reports\n\n**new is 4.00×")
    with pytest.raises(InputError, match="unknown current record 'never'"):
        report("results", "--lead=never")


def test_the_front_page_tells_of_a_fault_in_any_current_record(record, report, page):
    record("gpu", {"old": 100, "new": 50})
    record("cpu", {"old": 100, "new": {"status": Status.FAILED}}, device="host", gpu=False)
    report("results")
    assert re.search(r"^- \[cpu\].* · new failed\.$", page("README.md"), re.M)


def test_a_narrower_or_unfinished_record_hides_no_earlier_one(record, report, page):
    arms, cells = {"old": 100, "new": 50}, [{"context": 1}, {"context": 2}]
    record("whole", arms, cells, day=1)
    record("narrow", arms, cells[:1], day=2)
    record("stopped", arms, cells, day=3, complete=False)
    report("results")
    assert re.findall(r"^## (\w+),", page("demo.md"), re.M) == ["whole", "narrow", "stopped"]


def test_a_page_carries_figures_conditions_and_warnings(record, report, page):
    warning = RunWarning(WarningKind.THROTTLED, "the card was hot")
    record("r", {"old": 1000, "new": 500}, warnings=(warning,), command="attnbench run demo")
    report("results")
    row = (
        r"\| new \| 500 \(499 to 501\) \| 2.00× \[1.99, 2.01\] \| faster \| close \| new.kernel \|"
    )
    assert re.search(row, page("demo.md"))
    for text in (str(warning), "Device: card", "```sh\nattnbench run demo\n```"):
        assert text in page("demo.md")
    assert "throttled" in page("README.md")


def test_many_warnings_of_one_kind_are_counted_and_hide_no_other_kind(record, report, page):
    many = [RunWarning(WarningKind.HOST_BOUND, f"peer{n} is slow to launch") for n in range(5)]
    hot = RunWarning(WarningKind.THROTTLED, "the card was hot")
    folder = record("r", {"old": 1000, "new": 500}, warnings=(*many, hot))
    report("results")
    for text in map(page, ("demo.md", "report.en.md", "index.html")):
        assert re.findall(r"peer\d", text) == ["peer0", "peer1"]
        assert "record.md has 3 more of this kind" in text and "the card was hot" in text
    assert (folder / "record.md").read_text(encoding="utf-8").count("slow to launch") == 5


def test_the_best_width_is_named_with_its_ties_and_arms_meet_each_other(record, report, page):
    times = {2: 80, 4: 50.5, 8: 50, 16: 70}
    arms = {"plain": 100, "ops": 80, "fused": lambda width: times[width]}
    record("r", arms, [{"width": width} for width in times])
    report("results")
    assert "| fused | 8 | 4 | 50 (49.9 to 50.1) µs | 2.00×" in page("demo.md")
    assert re.search(r"\| 8 \| fused \| 1.60× \[.*\], faster \|  \|", page("demo.md"))


def test_the_best_width_keeps_a_users_unit(record, report, page):
    rate = Metric("rate", "flushes/s", "higher")
    record("r", {"old": {rate: 10}, "new": {rate: 20}}, [{"width": 1}, {"width": 2}])
    report("results")
    assert ") flushes/s | 2.00×" in page("demo.md")


def test_a_wrong_arm_wins_nothing(record, report, page):
    wrong = {TIME: 1, "identity": Identity.WRONG}
    record("r", {"plain": 100, "ops": 80, "cheat": wrong}, [{"width": 1}, {"width": 2}])
    report("results")
    assert re.search(
        r"\*\*cheat gives a wrong output in both cells\..*identity: wrong", page("README.md"), re.S
    )
    assert not [line for line in page("demo.md").splitlines() if re.search(r"\| cheat.*×", line)]


def test_a_long_table_keeps_its_slowdowns(record, report, page, monkeypatch):
    monkeypatch.setattr(summary, "MOST_ROWS", 4)
    arms = {"old": 100, "new": lambda n: 300 if n == 7 else 50}
    record("r", arms, [{"n": n} for n in range(9)])
    report("results")
    assert re.findall(r"^\| (\d) \| new", page("demo.md"), re.M) == ["0", "7"]
    assert "left out of these tables: 7." in page("demo.md")
    assert "n=8" in page("index.html")


def test_both_languages_give_one_set_of_numbers(record, report, page, tmp_path):
    absent = {"status": Status.UNSUPPORTED, "reason": "needs a library"}
    record("gpu", {"old": 100, "new": 50}, question="Is it quick?", command="attnbench run demo")
    record("cpu", {"old": 100, "new": 125, "peer": absent}, device="host", gpu=False)
    (tmp_path / "c.toml").write_text(CRITERIA)
    (tmp_path / "n.md").write_bytes("\ufeff**Mine** {{ 1 }}\r\n".encode())
    (tmp_path / "n.ko.md").write_text("**메모** {{ 1 }}", encoding="utf-8")
    report("results", "--notes=n.md", "--notes=n.ko.md", "--criteria=c.toml")
    english, korean = page("report.en.md"), page("report.ko.md")
    assert re.findall("^## (.*)", english, re.M) == [
        *("Question", "Author's notes", "Method", "Results", "Identity", "Criteria"),
        *("What was not measured", "How to repeat it"),
    ]
    figures = [re.findall(r"\d[\d.,]*\d", text.rsplit("<!--")[0]) for text in (english, korean)]
    assert figures[0] == figures[1]
    assert "gpu: new is 2.00× faster than old." in english
    assert "gpu: new: old보다 2.00× 빠릅니다." in korean
    assert "\n**Mine** {{ 1 }}\n" in english
    assert "**메모**" in korean and "Mine" not in korean
    assert "model-translated" in korean and "model-translated" not in english
    assert "| met | Twice as fast |" in english and "| 충족 | Twice as fast |" in korean
    assert "| unmet | Fast on the host too |" in english
    missing = english.split("## What was not measured")[1]
    assert "needs a library" in missing and "No phone was at hand." in missing


def test_every_metric_that_gates_can_be_found_among_all_results(record, report, page):
    ttft = Metric("ttft", "ms", "lower", gates=True)
    record("r", {"old": {TIME: 9, ttft: 1}, "new": {TIME: 3, ttft: 2}})
    report("results")
    assert re.search(r'<td>ttft \(ms\)<td>0.50× [^<]*<td class="slower">', page("index.html"))


def test_a_limit_that_did_not_run_gets_no_columns(record, report, page):
    record("r", {"ours": 4, "peer": 8}, peers=Peers(("peer",), "floor"))
    report("results")
    assert "| arm | best peer | vs best peer |\n" in page("demo.md")
    assert "| 비교 대상 | 가장 빠른 경쟁 대상 | 그 대상 대비 |\n" in page("report.ko.md")


def test_lang_picks_the_reports(record, report, tmp_path):
    record("r", {"old": 100, "new": 50})
    report("results", "--lang", " KO ,")
    assert [path.name for path in (tmp_path / "reports").glob("report.*")] == ["report.ko.md"]
    with pytest.raises(InputError, match=r"unknown language 'fr'\. Known: en, ko"):
        report("results", "--lang=en,fr")


@pytest.mark.parametrize(
    "name",
    ["<img src=x>|*a* `b` [c](d) $e$ {{ 1 }} {t}", "[a]", r"a\](b)", "# x\n- y", "../readme"],
)
def test_names_stay_text_in_markdown(record, report, tmp_path, name):
    facts = {"suite": name, "question": name, "device": name, "commit": name}
    arms = {"old": 100, name: {TIME: 50, "reason": name}, "third": 70}
    cells = [{"width": 1, name: name}, {"width": 2, name: name}]
    record("[r]", arms, cells, tables=(Table(name, (name,), ((name,),), name),), **facts)
    report("results")
    pages = list((tmp_path / "reports").glob("*.md"))
    assert len(pages) == 4
    for path in pages:
        found = {}
        tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"), found)
        inline = [child for token in tokens for child in token.children or ()]
        assert not found.get("references")
        assert not {"html_inline", "em_open", "image"} & {child.type for child in inline}
        links = [child.attrs["href"] for child in inline if child.type == "link_open"]
        assert all((path.parent / link).is_file() for link in links)
        assert " ".join(name.split()) in "".join(child.content for child in inline)


def test_an_arm_of_a_branch_does_not_become_an_address():
    assert escape("k@release-1.x, k@main.") == "k@&#8203;release-1.x, k@main."
    for text in ("owner/repo#3", "GH-4", "a :tada:"):
        assert escape(text).count("&#8203;") == 1 and escape(text).replace("&#8203;", "") == text
    assert escape("aten::mm at 21:10:46, high-4") == "aten::mm at 21:10:46, high-4"


def test_an_unchecked_arm_does_not_hide_that_the_others_agree(record, report, page):
    record("r", {"old": 9, "new": 3, "read": {TIME: 2, "identity": Identity.UNCHECKED}})
    report("results")
    assert "identity: close, partly unchecked" in page("README.md")


def test_an_arm_names_each_of_its_paths_once(record, report, tmp_path):
    def mixed(n):
        return {TIME: 50, "path": "copy | direct" if n == 1 else "direct"}

    report(record("one", {"old": 100, "new": mixed}, [{"n": 1}, {"n": 2}]), "--out", "technical")
    (english,) = (tmp_path / "technical").glob("*.en.md")
    assert "| new | close (2) | copy \\| direct |" in english.read_text(encoding="utf-8")


def test_a_profiled_record_shows_where_its_time_went(record, report, page):
    profiles = tuple(ArmProfile(Cell(), arm, copies=n) for arm, n in (("old", 2), ("new", 0)))
    folder = record("r", {"old": 9, "new": 3}, profiles=profiles)
    kernels = (KernelTime(Cell(), "old", "gather", 2, 6), KernelTime(Cell(), "new", "fused", 1, 3))
    save_record(folder, replace(read_record(folder), kernels=kernels))
    report("results")
    assert "Where the time went: new against old\n\nPer call: copies 2 → 0." in page("demo.md")
    assert "| gather | 2 → 0 | 6 → 0 |" in page("demo.md")
