"""Block-sparse attention over a paged cache, and the selector that picks its blocks."""

from attnbench_kernels.sparse._attention import sparse_attention
from attnbench_kernels.sparse._selector import select_blocks

__all__ = ["select_blocks", "sparse_attention"]
