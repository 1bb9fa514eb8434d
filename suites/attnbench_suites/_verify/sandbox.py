"""Keeps a user's kernel in a process of its own, and replaces that when it dies or hangs."""

import contextlib
import multiprocessing
import re
import signal
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from attnbench import InputError
from attnbench_suites._verify import worker
from attnbench_suites._verify.outcome import Outcome, Status, Trial
from attnbench_suites.checks import Case

# Seconds for one call. On a GPU the first call may have to compile CUDA, which takes minutes.
_TIMEOUT_CPU, _TIMEOUT_GPU = 60.0, 300.0
_TIMEOUT_OTHERWISE = 600.0  # for the import, and for the checks between calls
_LOG_TAIL = 8192  # bytes


class _Lost(Exception):
    """The worker died or stopped answering."""

    def __init__(self, status: Status, detail: str) -> None:
        self.outcome = Outcome(status, detail)


class Sandbox:
    """`log` takes what the kernel prints; without one that goes to the terminal."""

    def __init__(
        self, target: str, device: str | None, timeout: float | None, log: Path | None
    ) -> None:
        self._target, self._device, self._timeout, self._log = target, device, timeout, log
        self._process: Any = None
        self.history: list[Case] = []  # what the present process has been given
        try:
            ready = self._start()
        except BaseException:
            self.stop()
            raise
        self.device, self.conditions = ready.device, ready.conditions

    def run(self, trial: Trial) -> Outcome:
        if self._process is None:
            self._start()
        self.history.append(trial.case)
        default = _TIMEOUT_CPU if self.device == "cpu" else _TIMEOUT_GPU
        try:
            with contextlib.suppress(BrokenPipeError):  # its death is reported just below
                self._pipe.send(trial)
            outcome = self._receive((self._timeout or default) * trial.patience)
        except _Lost as lost:
            outcome = lost.outcome
        if outcome.status in (Status.CRASHED, Status.HUNG):
            self.stop()
        return outcome

    def stop(self) -> None:
        """Ends the worker and all that it started. The next trial gets a fresh one."""
        if self._process is None:
            return
        if self._process.is_alive():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.join()
        self._pipe.close()
        self._process = None

    def _start(self) -> worker.Ready:
        context: Any = multiprocessing.get_context("spawn")
        if "forkserver" in multiprocessing.get_all_start_methods():
            # The server imports torch once and never runs it, so a restart takes a moment.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([worker.__name__])
        if self._log:
            self._log.write_bytes(b"")
        self._pipe, far_end = context.Pipe()
        arguments = far_end, self._target, self._device, self._log and str(self._log)
        process = context.Process(target=worker.serve, args=arguments)
        process.start()
        far_end.close()
        self._process, self.history = process, []
        try:
            return self._receive(_TIMEOUT_OTHERWISE)
        except _Lost as lost:
            raise InputError(f"{self._target}: on import, {lost.outcome.detail}") from None

    def _receive(self, per_call: float) -> Any:
        message = False
        while isinstance(message, bool):  # True as a call begins, False as it ends
            seconds = per_call if message else max(per_call, _TIMEOUT_OTHERWISE)
            if not wait([self._pipe, self._process.sentinel], seconds):
                raise _Lost(Status.HUNG, f"it did not return within {seconds:g} s (--timeout)")
            try:
                if not self._pipe.poll():
                    raise EOFError
                message = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise _Lost(Status.CRASHED, self._cause_of_death()) from None
        if isinstance(message, Exception):
            raise message
        return message

    def _cause_of_death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        cause = f"its process ended with status {code}"
        if code < 0:
            cause = f"its process was killed by signal {-code} ({signal.strsignal(-code)})"
        if not self._log:
            return cause
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _LOG_TAIL, 0))
            _, fatal, stack = log.read().decode(errors="replace").rpartition("Fatal Python error")
        file = Path(self._target.rpartition(":")[0]).name
        place = re.search(rf'{re.escape(file)}", line (\d+)', stack) if fatal else None
        return f"{cause} at {file}:{place[1]}" if place else cause
