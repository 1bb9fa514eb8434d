"""Which implementation serves a call of the sparse or mixed functions."""

from torch import Tensor

from attnbench_kernels import _switches
from attnbench_kernels._counters import taken

BACKENDS = ("native", "fallback", "materialized", "reference")
NATIVE = {"cuda": "triton", "cpu": "cpu"}  # by device type


def route(operation: str, backend: str | None, q: Tensor) -> str:
    """The backend, with "native" narrowed to "triton" or "cpu". It is counted as taken."""
    if backend is None:
        backend = "native" if _switches.native() and q.device.type in NATIVE else "fallback"
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} is not valid; use None or {', '.join(BACKENDS)}")
    if backend == "native":
        if q.device.type not in NATIVE:
            raise NotImplementedError(f"{q.device} has no native kernel; use backend='fallback'")
        backend = NATIVE[q.device.type]
    taken[f"{operation}.{backend}"] += 1
    return backend
