"""This project's own kernel.

attnbench verify examples/verify/builtin.py:paged_attention --full --block-scales
"""

from attnbench_kernels import paged_attention

__all__ = ["paged_attention"]
