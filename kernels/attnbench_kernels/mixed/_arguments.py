"""Checks that the entry points of mixed attention share, and the chunks they work in."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnbench_kernels._arguments import FLOATS, expect
from attnbench_kernels._paged.call import SCALE_BLOCK
from attnbench_kernels.cache import Rows, Storage

# Scores and gathered values held at once, so that memory does not grow with width × context.
_CPU_ENTRIES = 2**24
_GPU_ENTRIES = 2**28


def check_query(q: Tensor, lengths: Tensor, max_dim: int) -> None:
    expect("q", q, q, "batch, width, heads, dim", (None,) * 4, FLOATS)
    expect("lengths", lengths, q, "batch", (len(q),), (torch.int32,))
    if q.shape[3] % 8 or not 0 < q.shape[3] <= max_dim:
        raise ValueError(f"q has head dim {q.shape[3]}; use a multiple of 8 up to {max_dim}")


def check_rows(name: str, rows: Rows, q: Tensor) -> None:
    if not isinstance(rows, Rows):
        raise ValueError(
            f"{name} is a {type(rows).__name__}; pass Rows, from a MixedCache or Storage.quantize"
        )
    shape = (len(q), None, q.shape[3])
    expect(name, rows.values, q, "batch, rows, dim", shape, (rows.storage.dtype,))
    if rows.values.stride(2) != 1:
        raise ValueError(f"{name} has a last stride of {rows.values.stride(2)}; rows must be dense")
    if rows.storage is Storage.FP8_B64:
        blocks = (*rows.values.shape[:2], -(-q.shape[3] // SCALE_BLOCK))
        expect(f"{name}.scales", rows.scales, q, "batch, rows, blocks", blocks, (torch.float16,))


def check_count(name: str, value: object, most: int = 2**31 - 1) -> None:
    if type(value) is not int or not 0 < value <= most:
        raise ValueError(f"{name}={value!r} is not valid; use a whole number from 1 to {most:,}")


def chunks(q: Tensor, lengths: Tensor, entries_per_token: int) -> Iterator[tuple[slice, Tensor]]:
    """Pieces of the width, each with the lengths that its last row stands at."""
    batch, width = q.shape[:2]
    step = max(1, (_CPU_ENTRIES if q.is_cpu else _GPU_ENTRIES) // (batch * entries_per_token))
    for start in range(0, width, step):
        later = width - start - step
        yield slice(start, start + step), lengths - later if later > 0 else lengths.contiguous()
