"""The process that a user's kernel runs in."""

import contextlib
import faulthandler
import functools
import inspect
import multiprocessing
import os
import threading
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch

import attnbench
from attnbench_suites._verify.interpreter import Interpreter
from attnbench_suites._verify.trial import attempt
from attnbench_suites.checks._inputs import Kernel


@dataclass(frozen=True)
class Ready:
    """Sent once the kernel is imported. After it come Outcomes, and a bool around each call."""

    device: str
    conditions: str  # the device's name and the library versions


def serve(pipe: Connection, target: str, device: str | None, log: str | None) -> None:
    """Answers each Trial with an Outcome. An exception that is sent is for the parent to raise."""
    if log:
        sink = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(sink, 1)
        os.dup2(sink, 2)
    faulthandler.enable(2)
    with contextlib.suppress(ImportError):  # shrinking a crash would leave dozens of core files
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        device = _choose(device)
        interpreter = Interpreter() if device == "cpu" else None
        kernel = _announcing(_load(target), pipe, device)
        name = "cpu" if device == "cpu" else torch.cuda.get_device_name(device)
        pipe.send(Ready(device, f"{name}, torch {torch.__version__}"))
        while True:
            outcome = attempt(kernel, pipe.recv(), device)
            pipe.send(replace(outcome, interpreted=bool(interpreter and interpreter.used)))
    except (EOFError, KeyboardInterrupt):
        return
    except attnbench.InputError as error:
        pipe.send(attnbench.InputError(str(error)))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def _end_with_parent() -> None:
    """A kernel that hangs must not outlive a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _choose(device: str | None) -> str:
    if device == "cpu":
        return device
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None and not found:
        return "cpu"
    kind, colon, index = (device or "cuda").partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise attnbench.InputError(f"--device {device}: give one device, cpu, cuda or cuda:N")
    if int(index or 0) >= found:
        raise attnbench.InputError(
            f"--device {device}: torch sees {found} CUDA devices; use --device cpu"
        )
    torch.cuda.set_device(int(index or 0))
    return device or "cuda"


def _load(target: str) -> Kernel:
    kernel = attnbench.load_function(target)
    try:
        inspect.signature(kernel).bind(*range(5))
    except TypeError as error:
        raise attnbench.InputError(
            f"{target} cannot be called with (q, k, v, page_table, lengths): {error}. "
            "Wrap it in a function that can."
        ) from None
    except ValueError:  # compiled functions may have no signature
        pass
    return kernel


def _announcing(kernel: Kernel, pipe: Connection, device: str) -> Kernel:
    """Starts and stops the parent's clock, so that the timeout is for one call and nothing else."""

    @functools.wraps(kernel)
    def announced(*args: Any, **kwargs: Any) -> Any:
        pipe.send(True)
        try:
            output = kernel(*args, **kwargs)
            if device != "cpu":
                torch.cuda.synchronize(device)
            return output
        finally:
            pipe.send(False)

    return announced
