import csv
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

PROGRAM = [sys.executable, "-m", "attnbench"]

# Arms that report their own time, so that no verdict in these tests depends on a clock.
PRELUDE = """
import attnbench

def taking(ms, **result):
    metrics = {attnbench.Metric("step", "ms", "lower"): ms}
    return attnbench.Workload(lambda: attnbench.Result(metrics=metrics, **result), laps=2)
"""


@dataclass
class Ran:
    status: int
    out: str
    err: str
    folder: Path

    def table(self, name):
        with (self.folder / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    @property
    def meta(self):
        return json.loads((self.folder / "meta.json").read_text())

    def column(self, name):
        """Of each arm's main row, by cell and arm; by arm alone where there are no axes."""
        found = {}
        for row in self.table("summary.csv"):
            axes = tuple(value for key, value in row.items() if key.startswith("axis."))
            found.setdefault((*axes, row["arm"]) if axes else row["arm"], row[name])
        return found

    @property
    def concerns(self):
        return {warning["concern"] for warning in self.meta["warnings"]}


class User:
    """Types commands in a folder of their own."""

    def __init__(self, folder):
        self.folder, self.program = folder, PROGRAM
        self.environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def write(self, name, text, prelude=PRELUDE):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(prelude + textwrap.dedent(text))

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*self.program, *words]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **pipes)

    def finish(self, process, record="record"):
        out, err = process.communicate(timeout=240)
        assert process.returncode != 70, err
        return Ran(process.returncode, out, err, self.folder / record)

    def type(self, *words, record="record"):
        return self.finish(self.start(*words), record)

    def run(self, suite, *words):
        self.write("suite.py", suite)
        return self.type("run", "suite.py", "--out", "record", "--runs", "3", *words)


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)
