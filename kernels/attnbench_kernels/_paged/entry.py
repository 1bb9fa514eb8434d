"""The public function."""

from typing import Any

import torch
from torch import Tensor

from attnbench_kernels import _switches
from attnbench_kernels._counters import taken
from attnbench_kernels._paged import fallback, materialized, reference
from attnbench_kernels._paged.call import Call
from attnbench_kernels._paged.validate import check_tables, validated


@torch.no_grad()
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    kv_layout: str = "HND",
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    backend: str | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    query_lengths: Tensor | None = None,
    return_lse: bool = False,
    invariant: bool = False,
    check: bool = False,
) -> Any:
    """Causal attention of the newest tokens over a paged KV cache."""
    given = Call(
        q,
        k,
        v,
        page_table,
        lengths,
        q.shape[-1] ** -0.5 if scale is None else scale,
        window,
        sinks,
        softcap,
        1.0 if k_scale is None else k_scale,
        1.0 if v_scale is None else v_scale,
        query_lengths,
        return_lse,
        invariant,
    )
    call = validated(given, kv_layout)
    if check:
        check_tables(call)
    if backend is None:
        backend = "native" if _switches.native() and q.shape[1] <= 64 else "fallback"
    if backend == "native":
        from attnbench_kernels._paged import cpu

        backend, attend = "cpu", cpu.attend
    else:
        attend = {"fallback": fallback, "materialized": materialized, "reference": reference}[
            backend
        ].attend
    taken[f"paged.{backend}"] += 1
    out, lse = attend(call)
    return (out, lse) if return_lse else out
