"""Does the GPU timer agree with the profiler's kernel time?

attnbench run benchmarks/timer.py
"""

import functools
import statistics
from collections.abc import Callable

import torch

import attnbench
from attnbench_kernels import paged_attention, path_counts
from attnbench_suites import checks

KERNEL_TIME = attnbench.Metric("profiler_time", "us")
CALLS = 10


def kernel_time(call: Callable[[], object]) -> float:
    """CUPTI's time from a call's first kernel's start to its last one's end, with a cold L2."""
    # Reading this takes long enough that the call's launches are all queued behind it.
    flush = torch.ones(1 << 28, device="cuda").sum
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            flush()
            call()
        torch.cuda.synchronize()
    ours = [event.time_range for event in profile.events() if event.name.startswith("paged_")]
    ours.sort(key=lambda span: span.start)
    each = len(ours) // CALLS
    calls = [ours[at : at + each] for at in range(0, len(ours), each)]
    return statistics.median(max(span.end for span in own) - own[0].start for own in calls)


@attnbench.suite(inputs=["exposed", "hidden"], context=[2048, 8192, 32768, 131072])
def timer(inputs: str, context: int, device: str) -> attnbench.Comparison:
    if device != "cuda":
        raise attnbench.Unsupported("it needs a GPU")
    tensors = checks.build(checks.Case.of("32/8x128", lengths=(context,)), device).tensors
    call = functools.partial(paged_attention, *tensors)
    timed = (paged_attention, tensors) if inputs == "exposed" else (call, ())
    arm = attnbench.Call(*timed, counters=lambda: {KERNEL_TIME: kernel_time(call)})
    return attnbench.Comparison({"native": arm}, paths=path_counts)
