"""Runs a compiled function on several threads at once."""

import ctypes
import functools
import threading
from collections.abc import Callable

import torch

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calls through ctypes release the GIL


def run(function: int, argument: int, threads: int) -> None:
    """Uses torch's own OpenMP threads. They spin after each op, and would starve a second pool."""
    if threads == 1:
        _Function(function)(argument)
    elif parallel := _openmp():
        parallel(function, argument, threads, 0)
    else:
        work = functools.partial(_Function(function), argument)
        others = [threading.Thread(target=work) for _ in range(threads - 1)]
        try:
            for thread in others:
                thread.start()
            work()
        finally:  # even after Ctrl-C, the buffers must outlive the threads
            for thread in others:
                if thread.ident is not None:
                    thread.join()


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """GOMP_parallel of the runtime that torch is linked to; GNU's and LLVM's both export it."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
