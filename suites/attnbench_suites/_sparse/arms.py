"""Turns a sparse case and kernel functions into checked arms."""

import functools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import attnbench
import attnbench_kernels
from attnbench_kernels.sparse import sparse_attention
from attnbench_suites._sparse.case import Inputs, SparseCase
from attnbench_suites._sparse.chase import Chase, plant

# The float64 reference is dense, so it checks this many runs of rows, each in one sequence.
_SAMPLES, _SAMPLE_ROWS = 8, 32


class SparseArms:
    """Arms that share one set of inputs, which is built when the first of them is."""

    def __init__(self, case: SparseCase, device: str, seed: int | None = None) -> None:
        self.case, self.device = case, device
        self._seed = random.getrandbits(31) if seed is None else seed

    def like(self, **changes: Any) -> "SparseArms":
        """The same values in tensors of their own, such as `like(layout="NHD")`."""
        return SparseArms(replace(self.case, **changes), self.device, self._seed)

    def arm(
        self, kernel: Callable[..., Tensor] = sparse_attention, **keywords: Any
    ) -> attnbench.Lazy:
        """A kernel, ours by default, checked against the reference and the chase."""
        if self.case.layout != "HND":
            keywords["kv_layout"] = self.case.layout
        return attnbench.Lazy(lambda: self._call(functools.partial(kernel, **keywords)))

    def compare(self, arms: Mapping[str, Any], **options: Any) -> attnbench.Comparison:
        """The cell, open to `--kernel`. The options are those of `Comparison`."""
        paths = attnbench_kernels.path_counts
        return attnbench.Comparison(arms, paths=paths, adapt=self.arm, **options)

    @functools.cached_property
    def _built(self) -> tuple[Inputs, Chase]:
        attnbench.require_memory(self.case.memory, self.device)
        inputs = self.case.build(self.device, self._seed)
        return inputs, plant(self.case, inputs, self._seed)

    def _call(self, kernel: Callable[..., Tensor]) -> attnbench.Call:
        inputs, chase = self._built
        return attnbench.Call(
            kernel,
            tuple(inputs),
            flops=self.case.flops,
            reference=functools.partial(_expected, self.case, self._seed),
            ids=lambda: chase.run(kernel),
            expected_ids=chase.ids,
        )


def _expected(case: SparseCase, seed: int, *tensors: Tensor) -> attnbench.Expected:
    q, k, v, table, lengths, blocks = tensors
    draw, count = random.Random(seed), min(_SAMPLE_ROWS, case.width)
    starts = [(0, 0), (case.batch - 1, case.width - count)] + [
        (draw.randrange(case.batch), draw.randint(0, case.width - count))
        for _ in range(_SAMPLES - 2)
    ]
    samples = [(slice(n, n + 1), slice(row, row + count)) for n, row in dict.fromkeys(starts)]

    def answer(backend: str) -> Tensor:
        parts = []
        for sequence, rows in samples:
            ends = lengths[sequence] - (case.width - rows.stop)
            sample = (q[sequence, rows], k, v, table[sequence], ends, blocks[sequence, rows])
            parts.append(sparse_attention(*sample, kv_layout=case.layout, backend=backend))
        return torch.cat(parts)

    return attnbench.Expected(
        answer("reference"),
        answer("materialized"),
        lambda out: torch.cat([out[s] for s in samples]),
    )
