"""The fused forms of `operators`, with the same signatures. Arithmetic is in f32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    hidden: int,
    epsilon: float,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    used = column < hidden
    at = tl.program_id(0).to(tl.int64) * hidden + column
    gain = tl.load(weight + column, used).to(tl.float32)
    x = tl.load(stream + at, used, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, used, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(stream + at, x, used)
    wide = x.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / hidden + epsilon) * gain, used)


def add_norm(stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    tokens, hidden = stream.shape
    out = torch.empty_like(stream)
    block = triton.next_power_of_2(hidden)
    warps = max(1, min(16, block // 256))  # one 16-byte load a thread
    _add_norm[(tokens,)](stream, update, weight, out, hidden, epsilon, block, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["q_heads", "kv_heads"])
def _rotate(
    merged: tl.tensor,
    row_stride: int,
    turns: tl.tensor,
    norm: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_heads: int,
    kv_heads: int,
    epsilon: float,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    used = column < HALF
    source = merged + token * row_stride + head * 2 * HALF + column
    low = tl.load(source, used, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, used, other=0.0).to(tl.float32)
    cos = tl.load(turns + token * 2 * HALF + column, used)
    sin = tl.load(turns + token * 2 * HALF + HALF + column, used)
    is_key = head >= q_heads
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high) / (2 * HALF) + epsilon)
        gain = norm + is_key.to(tl.int32) * 2 * HALF + column
        low *= inverse * tl.load(gain, used).to(tl.float32)
        high *= inverse * tl.load(gain + HALF, used).to(tl.float32)
    if is_key:
        out = k + (token * kv_heads + head - q_heads) * 2 * HALF
    else:
        out = q + (token * q_heads + head) * 2 * HALF
    tl.store(out + column, low * cos - high * sin, used)
    tl.store(out + HALF + column, high * cos + low * sin, used)


def rotate(
    q: Tensor, k: Tensor, turns: Tensor, norm: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    tokens, q_heads, dim = q.shape
    kv_heads = k.shape[1]
    assert k.storage_offset() == q.storage_offset() + q_heads * dim, "K must follow Q in its row"
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    _rotate[tokens, q_heads + kv_heads](
        q, q.stride(0), turns, norm, q_out, k_out, q_heads, kv_heads, epsilon,
        dim // 2, triton.next_power_of_2(dim // 2), num_warps=1,
    )  # fmt: skip
    return q_out, k_out


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, mlp: int, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used = column < mlp
    gates = tl.load(gate_up + token * 2 * mlp + column, used).to(tl.float32)
    ups = tl.load(gate_up + token * 2 * mlp + mlp + column, used).to(tl.float32)
    tl.store(out + token * mlp + column, gates * tl.sigmoid(gates) * ups, used)


def gate(gate_up: Tensor) -> Tensor:
    tokens, mlp = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, mlp)
    _gate[tokens, triton.cdiv(mlp, _GATE_BLOCK)](gate_up, out, mlp, _GATE_BLOCK)
    return out
