"""Records as pandas frames."""

import subprocess
import sys

import pytest

import attnbench
from attnbench._model.metric import HOST_TIME, TIME
from attnbench._model.outcome import Status


def test_frames_hold_what_the_record_does(record, summary):
    arms = {"NA": 100, "=1+1": {TIME: 50, HOST_TIME: 7}, "peer": {"status": Status.UNSUPPORTED}}
    folder = record("r", arms, [{"context": 2048, "model": "007"}], command="attnbench run demo")
    frames = attnbench.load(str(folder))
    assert list(frames.summary["arm"]) == ["NA", "=1+1", "=1+1", "peer"]
    assert set(summary(folder)[0]) <= set(frames.summary.columns)
    assert frames.summary["speedup"][1] == float(summary(folder)[1]["speedup"])
    assert frames.summary["speedup"].dtype == float
    host = frames.runs.query("metric == 'host_time' and `axis.context` == 2048")
    assert list(host["run"]) == [1, 2, 3, 4, 5]
    assert set(zip(host["axis.model"], host["path"], strict=True)) == {("007", "=1+1.kernel")}
    assert frames.runs["value"].isna().sum() == 5
    assert list(frames.records["command"]) == ["attnbench run demo"]


def test_a_folder_gives_all_its_records_with_all_their_axes(record, tmp_path):
    record("a", {"x": 1}, [{"context": 8}], day=2)
    record("b", {"x": 2}, [{"width": 4}], day=1)
    frames = attnbench.load(tmp_path / "results")
    assert list(frames.records["record"]) == ["b", "a"]
    assert list(frames.summary["axis.width"].isna()) == [False, True]
    with pytest.raises(attnbench.InputError, match="does not exist"):
        attnbench.load(tmp_path / "typo")


def test_importing_attnbench_imports_no_pandas():
    code = "import attnbench, sys; assert not {'pandas', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
