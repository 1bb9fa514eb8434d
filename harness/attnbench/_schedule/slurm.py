"""Send a sweep's cells to a Slurm cluster. The jobs share its journal, as all nodes see it."""

import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from attnbench._arms.protocol import BudgetSpent, Source
from attnbench._model.cell import Cell
from attnbench._model.errors import InputError
from attnbench._model.outcome import Outcome
from attnbench._schedule.order import runs_due
from attnbench._schedule.shift import Sweep, work
from attnbench._watch.device import Device, choose

_MOST_JOBS = 64  # further cells share jobs, as clusters limit how many one user may queue
_ATTEMPTS = 3  # in a row that journal nothing
_POLL_SECONDS = 2.0
_KILLING_SECONDS = 5.0  # for Slurm to end all of a job's processes


def node_device(typed: str | None) -> Device:
    """Stands for the device that each job will be given; a login node need not have one."""
    if typed not in (None, "cpu", "cuda"):
        raise InputError("with --slurm, --device is cpu or cuda: the cluster picks the GPU")
    return Device("", None if typed == "cpu" else 0)


@dataclass
class _Batch:
    cells: Sequence[Cell]
    job: Any = None
    fruitless: int = 0
    journalled: int = -1


def run_on_cluster(
    sweep: Sweep, source: Source, partition: str, kind: str, done: Callable[[Outcome], None]
) -> None:
    executor = _executor(sweep, partition, kind)
    history, cells = sweep.history(), sweep.plan.own_cells
    count = min(len(cells), _MOST_JOBS)
    batches = [_Batch(cells[index::count]) for index in range(count)]
    follow = sweep.journal.follower()
    follow()

    def attend(batch: _Batch, number: int) -> bool:
        """Submit a batch that has no job; whether it needs watching further."""
        if not any(runs_due(sweep.plan, history[cell]) for cell in batch.cells):
            return False
        journalled = sum(len(history[cell]) for cell in batch.cells)
        batch.fruitless = batch.fruitless + 1 if journalled == batch.journalled else 0
        batch.journalled = journalled
        if batch.job:
            _raise_usage_error(batch.job)
            again = batch.fruitless < _ATTEMPTS
            fate = "sending it again" if again else f"giving up; see {batch.job.paths.stderr}"
            print(f"Slurm job {batch.job.job_id} was lost; {fate}", file=sys.stderr)
            if not again:
                return False
        batch.job = _submit(executor, sweep, source, kind, batch.cells, number)
        return True

    waiting = dict(enumerate(batches, 1))
    try:
        with suppress(BudgetSpent):
            while waiting:
                sweep.limits.seconds()
                queued = _queued()  # first, so that a job seen to be gone has been read to its end
                for entry in follow():
                    if entry.outcome.run > len(history[entry.outcome.cell]):
                        history[entry.outcome.cell].append(entry.outcome)
                        done(entry.outcome)
                for number, batch in list(waiting.items()):
                    gone = batch.job is None or (
                        queued is not None and batch.job.job_id not in queued
                    )
                    if gone and not attend(batch, number):
                        del waiting[number]
                time.sleep(_POLL_SECONDS * bool(waiting))
    finally:
        if jobs := [batch.job.job_id for batch in waiting.values() if batch.job]:
            subprocess.run(["scancel", *jobs], capture_output=True)


def _executor(sweep: Sweep, partition: str, kind: str) -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit: install attnbench's [slurm] extra") from None
    if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
        raise InputError("--slurm needs Slurm's sbatch, srun, squeue and scancel on the PATH")
    executor = submitit.SlurmExecutor(sweep.journal.folder.resolve() / "slurm", max_num_timeout=0)
    left = sweep.limits.deadline - time.time()
    executor.update_parameters(
        job_name="attnbench",
        partition=partition,
        # A job that runs out of time is sent again, and goes on from the journal.
        time=math.ceil(left / 60) + 1 if math.isfinite(left) else 60,
        additional_parameters={"no_requeue": True},
        # Slurm gives a whole GPU to one job alone; for a CPU that takes the whole node.
        **({"gres": "gpu:1", "cpus_per_task": 4} if kind == "cuda" else {"exclusive": True}),
    )
    return executor


def _submit(executor: Any, *arguments: Any) -> Any:
    from submitit.core.utils import FailedJobError

    try:
        return executor.submit(_on_node, os.getcwd(), *arguments)
    except FailedJobError as error:
        raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}") from None


def _on_node(
    folder: str, sweep: Sweep, source: Source, kind: str, cells: Sequence[Cell], number: int
) -> str | None:
    """What a job does. It gives back the message of a user's mistake."""
    os.chdir(folder)
    # submitit ignores it, and this process would live to blame an arm for the worker's end.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sweep = replace(sweep, blame_after=_KILLING_SECONDS)
    try:
        device = choose(kind)[0]
        with closing(source.start(device, sweep.limits)) as stage:
            work(sweep, stage, device, f"{device.name} #{number}", cells, threading.Event())
    except InputError as error:
        return str(error)
    return None


def _raise_usage_error(job: Any) -> None:
    from submitit.core.utils import pickle_load

    if job.paths.result_pickle.exists():
        state, message = pickle_load(job.paths.result_pickle)
        if state == "success" and message:
            raise InputError(message)


def _queued() -> set[str] | None:
    """This user's jobs, or None where the controller did not answer.

    submitit would ask sacct, which needs an accounting database that not every cluster has.
    """
    listed = subprocess.run(["squeue", "--me", "-h", "-o", "%i"], capture_output=True, text=True)
    return None if listed.returncode else set(listed.stdout.split())
