"""Cases, the chase and checked arms for suites on block-sparse attention."""

from attnbench_suites._sparse.arms import SparseArms
from attnbench_suites._sparse.case import SparseCase, default_cells

__all__ = ["SparseArms", "SparseCase", "default_cells"]
