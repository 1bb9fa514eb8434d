"""The small operators between the matrix products. On a GPU each is one Triton launch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_norm(stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds the update to the residual stream [tokens, hidden] in place; gives its RMS norm."""
    if stream.is_cuda:
        from attnbench_suites._decoder import operators_triton

        return operators_triton.add_norm(stream, update, weight, epsilon)
    if update is not None:
        stream += update
    return _norm(stream, weight, epsilon)


def rotate(
    q: Tensor,  # [tokens, q_heads, dim]
    k: Tensor,  # [tokens, kv_heads, dim], following Q within each row of the merged product
    turns: Tensor,  # [tokens, dim] f32: the cosines, then the sines
    norm: Tensor | None,  # [2, dim]: RMS weights for Q and for K, applied first
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Contiguous Q and K after RoPE, which pairs value i with value i + dim / 2."""
    if q.is_cuda:
        from attnbench_suites._decoder import operators_triton

        return operators_triton.rotate(q, k, turns, norm, epsilon)
    if norm is not None:
        q, k = _norm(q, norm[0], epsilon), _norm(k, norm[1], epsilon)
    cos, sin = turns[:, None].chunk(2, -1)

    def turned(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    return turned(q), turned(k)


def gate(gate_up: Tensor) -> Tensor:
    """SwiGLU: [tokens, 2 × mlp] to [tokens, mlp]."""
    if gate_up.is_cuda:
        from attnbench_suites._decoder import operators_triton

        return operators_triton.gate(gate_up)
    gates, ups = gate_up.chunk(2, -1)
    return F.silu(gates) * ups


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(x.dtype)
