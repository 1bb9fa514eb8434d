"""Attention kernels and KV caches."""

from attnbench_kernels._counters import path_counts
from attnbench_kernels._paged.entry import paged_attention
from attnbench_kernels._paged.plan import PagedPlan, paged_plan

__all__ = ["PagedPlan", "paged_attention", "paged_plan", "path_counts"]
