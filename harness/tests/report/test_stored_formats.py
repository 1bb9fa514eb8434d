"""A record of each released format, as the harness wrote it. These files never change."""

from pathlib import Path

import pytest

import attnbench
from attnbench._record.read import read_record

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"


def test_format_1_opens_whole(summary):
    frames, stored = attnbench.load(FORMAT_1), summary(FORMAT_1)
    assert len(frames.runs) == 30
    for column in ("arm", "metric", "identity", "path", "status"):
        assert list(frames.summary[column]) == [row[column] for row in stored]
    for column in ("axis.context", "median", "min", "max", "speedup"):
        figures = [float(row[column] or "nan") for row in stored]
        assert list(frames.summary[column]) == pytest.approx(figures, nan_ok=True)
    record = read_record(FORMAT_1)
    assert {len(run.ids) for run in record.runs if run.run == 1} == {128}
    assert record.meta.devices[0].name == "NVIDIA H100 80GB HBM3"
    assert record.meta.command.startswith("attnbench run examples/serve/native.toml")


def test_format_1_can_be_reported(report, page):
    assert report(FORMAT_1).exit_code == 0
    assert "native is 2.94× faster than fallback." in page("README.md")
