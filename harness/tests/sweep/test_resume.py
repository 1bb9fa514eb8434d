"""Interrupting a sweep, and finishing it."""

import signal
import threading
import time

import psutil
import pytest

from attnbench._arms.protocol import BudgetSpent, Limits
from attnbench._model.cell import Cell
from attnbench._model.plan import Plan
from attnbench._record.journal import Journal
from attnbench._schedule.local import run_locally
from attnbench._schedule.shift import Sweep
from attnbench._watch.device import cpu

# The third job waits for as long as the file `hold` exists.
SUITE = """
import os, pathlib, time

@attnbench.suite(n=[1, 2])
def held(n):
    with open("jobs", "a") as log:
        log.write("x")
    if os.path.getsize("jobs") == 3:
        pathlib.Path("pid").write_text(f"{os.getpid()}\\n")
        while os.path.exists("hold"):
            time.sleep(0.01)
    return {"a": taking(2.0), "b": taking(1.0)}
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_held(user, *words):
    user.write("suite.py", SUITE)
    (user.folder / "hold").touch()
    process = user.start("run", "suite.py", "--runs", "3", "--out", "record", *words)
    pid = user.folder / "pid"
    eventually(lambda: pid.exists() and pid.read_text().endswith("\n"))
    return process, psutil.Process(int(pid.read_text()))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_resuming_loses_only_the_job_in_progress(user, how):
    process, worker = start_held(user)
    process.send_signal(how)
    stopped = user.finish(process)
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    if how == signal.SIGINT:
        assert (stopped.status, stopped.meta["complete"]) == (130, False)
        assert "attnbench run --resume record" in stopped.err
    else:
        with next((user.folder / "record" / ".journal").glob("*.jsonl")).open("a") as journal:
            journal.write('{"torn": ')
    ran = user.type("run", "--resume", "record")
    assert (ran.status, ran.meta["complete"]) == (0, True)
    assert set(ran.column("runs").values()) == {"3"}
    assert (user.folder / "jobs").read_text() == "x" * 7
    assert not (ran.folder / ".journal").exists()


def test_resume_refuses_a_second_sweep_other_arguments_and_changed_sources(user):
    process, _ = start_held(user)
    assert "another sweep" in user.type("run", "--resume", "record").err
    process.kill()
    user.finish(process)
    assert "another runs" in user.type("run", "suite.py", "--runs", "4", "--resume", "record").err
    user.write("suite.py", SUITE + "# edited")
    refused = user.type("run", "suite.py", "--resume", "record")
    assert refused.status == 2
    assert "suite.py has changed" in refused.err


def test_a_spent_budget_keeps_what_was_measured_and_blames_no_arm(user):
    process, _ = start_held(user, "--budget", "8s")
    ran = user.finish(process)
    assert set(ran.column("status").values()) == {"ok"}
    assert (ran.meta["complete"], "incomplete" in ran.concerns) == (False, True)


def test_ctrl_c_is_heard_whichever_thread_it_lands_on(tmp_path):
    class Stuck:
        closed = threading.Event()

        def lineup(self, job):
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            self.closed.wait(120)
            raise BudgetSpent

        def close(self):
            self.closed.set()

    sweep = Sweep(Plan("stuck", (Cell(),)), Journal(tmp_path), Limits(120))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_locally(sweep, {cpu(): Stuck()}, print)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 120  # it did not wait for the arm to give up
