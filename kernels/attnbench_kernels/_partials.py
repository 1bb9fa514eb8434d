"""Softmaxes over parts of a row's keys, and their merge, for the sparse and mixed GPU kernels."""

import math

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
TILE_VALUES = 16384  # partial values per program, 128 a thread


@triton.jit
def begin(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """An online softmax over no keys: each row's peak score, total weight and weighted values."""
    peak = tl.full([ROWS], -1e38, tl.float32)  # finite, since it is subtracted from itself
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Adds a tile of keys, whose scores are in base 2."""
    peak, total, sums = state
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), sums


@triton.jit
def conclude(state: tl.tuple, gain: tl.tensor) -> tl.tuple:
    """The part's mean value times `gain`, and its log-sum-exp: 0 and -inf where it saw no key."""
    peak, total, sums = state
    divisor = tl.where(total == 0, 1.0, total)
    lse = tl.where(total == 0, float("-inf"), peak + tl.log2(divisor))
    return sums * (gain / divisor)[:, None], lse


@triton.jit
def _merge(
    parts: tl.tensor, lse: tl.tensor, sinks: tl.tensor, out: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PART_TILE: tl.constexpr, HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None, None]
    dim = tl.program_id(2) * DIM_TILE + tl.arange(0, DIM_TILE)[None, None, :]
    part = tl.arange(0, PART_TILE)[None, :, None]
    row = (item * count + part) * HEADS + head
    weight = tl.load(lse + row, (part < count) & (head < HEADS), other=float("-inf"))
    values = tl.load(parts + row * DIM + dim, (weight != float("-inf")) & (dim < DIM), other=0.0)
    peak = tl.max(weight, 1, keep_dims=True)
    peak = tl.where(peak == float("-inf"), 0.0, peak)
    weight = tl.exp2(weight - peak)
    total = tl.sum(weight, 1, keep_dims=True)
    if sinks is not None:
        sink = tl.load(sinks + head, head < HEADS).to(tl.float32)
        total += tl.exp2(sink * LOG2_E - peak)
    weight /= tl.where(total == 0, 1.0, total)
    merged = tl.sum(values.to(tl.float32) * weight, 1, keep_dims=True)
    tl.store(out + (item * HEADS + head) * DIM + dim, merged, (head < HEADS) & (dim < DIM))


def merge(parts: Tensor, lse: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
    """Write out [items, heads, dim] from normalised parts [items, parts, heads, dim].

    `lse` [items, parts, heads] is in base 2; a part where it is -inf is not read. All are
    contiguous.
    """
    items, count, heads, dim = parts.shape
    part_tile = triton.next_power_of_2(count)
    dim_tile = min(128, triton.next_power_of_2(dim))
    # Few items: spread them over the multiprocessors. Many: keep many loads in flight.
    head_tile = 1 if items * heads <= 512 else max(1, TILE_VALUES // (part_tile * dim_tile))
    head_tile = min(head_tile, triton.next_power_of_2(heads))
    _merge[items, triton.cdiv(heads, head_tile), triton.cdiv(dim, dim_tile)](
        parts, lse, sinks, out, count,
        HEADS=heads, DIM=dim, PART_TILE=part_tile, HEAD_TILE=head_tile, DIM_TILE=dim_tile,
    )  # fmt: skip
