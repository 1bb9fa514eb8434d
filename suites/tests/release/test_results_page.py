"""docs/results.md and the README's table follow the records."""

import csv
import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
render = runpy.run_path(ROOT / "docs/_results/render.py")["main"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "99.0"\n')
    (tmp_path / "README.md").write_text("Mine\n<!-- headline -->\n<!-- /headline -->\nMine too\n")
    for name in ("verify-h100", "verify-full-h100", "kv-dtype-h100"):
        shutil.copytree(ROOT / "results" / name, tmp_path / "results" / name)
    render(tmp_path, [])
    return tmp_path


def test_an_edited_figure_is_stale(project):
    render(project, ["--check"])
    readme = project / "README.md"
    text = readme.read_text(encoding="utf-8")
    assert text.startswith("Mine\n") and text.endswith("\nMine too\n")
    readme.write_text(text.replace(" µs", "0 µs", 1), encoding="utf-8")
    with pytest.raises(SystemExit, match=r"README\.md is stale"):
        render(project, ["--check"])


def test_a_new_record_gets_a_line_that_marks_its_older_release(project):
    shutil.copytree(ROOT / "harness/tests/report/stored/format-1", project / "results/new-h100")
    with pytest.raises(SystemExit, match=r"results\.md is stale"):
        render(project, ["--check"])
    render(project, [])
    page = (project / "docs/results.md").read_text(encoding="utf-8")
    assert "new-h100/record.md)†: native is 2.94× faster than fallback." in page
    assert "† The record was taken before version 99.0" in page


def test_the_page_gives_a_races_losses_and_a_replays_kinds_of_step(project):
    for name in ("steps-drawn-h100", "replay-whole-h100", "replay-h100"):
        shutil.copytree(ROOT / "results" / name, project / "results" / name)
    render(project, [])
    page = (project / "docs/results.md").read_text(encoding="utf-8")
    with (ROOT / "results/steps-drawn-h100/summary.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["peer_speedup"]]
    lost = [row["axis.step"] for row in rows if float(row["peer_speedup_high"]) < 1]
    assert re.findall(r"^- (\w+), .* the speed of", page, re.M) == lost
    assert "native spends 5.03 ms" in page and "mixed 98.9% at 1.22×" in page
