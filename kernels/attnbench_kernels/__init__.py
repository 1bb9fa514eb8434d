"""Attention kernels and KV caches."""

from attnbench_kernels._counters import path_counts
from attnbench_kernels._paged.entry import paged_attention

__all__ = ["paged_attention", "path_counts"]
