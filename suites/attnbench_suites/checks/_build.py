"""Makes a case's tensors: seeded values first, then their storage type and place in memory."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnbench_kernels.cache import Rows, Storage
from attnbench_suites.checks._case import Case
from attnbench_suites.checks._inputs import Inputs
from attnbench_suites.checks._pages import Pages, allot, count_columns, count_pages, page_table
from attnbench_suites.checks._reference import workspace_bytes

# Unequal and no powers of two, so that a swapped or a rounded scale shows. Both hold the chase.
_K_SCALE, _V_SCALE = 0.03, 0.02


@dataclass(frozen=True)
class Values:
    """A case in f32, before it has a layout."""

    q: Tensor  # [batch, width, q_heads, qk_dim]
    k: Tensor  # [pages, page, kv_heads, qk_dim]
    v: Tensor  # a view of k where they share a row
    sinks: Tensor | None
    pages: Pages


def build(case: Case, device: str | torch.device = "cpu") -> Inputs:
    """Random inputs for the case, the same for the same seed and kind of device."""
    return store(case, draw(case, device))


def memory_needed(case: Case, device: str | torch.device = "cpu") -> int:
    """An upper estimate of the bytes needed to build the case, chase it and check it."""
    storage = Storage(case.storage or case.dtype)
    page_values = case.page * case.kv_heads * sum(case.row_dims)
    stored = storage.dtype.itemsize * (1 if case.view == "whole" else 3)
    drafts = 16 if storage.dtype.itemsize == 1 else 4 + storage.dtype.itemsize
    pool = count_pages(case) * (page_values * (2 * stored + drafts) + 24 * case.page)
    if torch.device(device).type != "cpu":  # on the host, pages never touched take no memory
        pool += 2 * case.first_page * page_values * stored
    queries = 48 * case.batch * case.width * case.q_heads * (case.qk_dim + case.value_dim)
    table = 32 * case.batch * count_columns(case)
    longest = min(max(case.lengths), (case.window or 2**31) + case.width)
    # The chase folds its steps into query heads, to about 16 for each KV head.
    rows = case.width * (2 * case.q_heads + 16 * case.kv_heads)
    keys = case._visible_keys * case.kv_heads * max(case.qk_dim, case.value_dim)
    return pool + queries + table + workspace_bytes(rows * longest, keys, torch.device(device))


def draw(case: Case, device: str | torch.device) -> Values:
    generator = torch.Generator(device).manual_seed(case.seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    pages = allot(case)
    k = normal(*pages.visible.shape, case.kv_heads, case.qk_dim)
    v = k[..., : case.value_dim] if case.shared_kv else normal(*k.shape[:-1], case.value_dim)
    q = normal(case.batch, case.width, case.q_heads, case.qk_dim)
    q *= _spread(case) / (case.score_scale * math.sqrt(case.qk_dim))
    if case.offset:  # in equal parts over the dims, so that no order of summing is favoured
        part = math.sqrt(abs(case.offset) / (case.score_scale * case.qk_dim))
        k += part
        q += math.copysign(part, case.offset)
    if case.stale:
        unseen = torch.from_numpy(~pages.visible).to(device)[..., None, None]
        k.masked_fill_(unseen, math.nan)
        v.masked_fill_(unseen, math.nan)
    sinks = _typical_lse(case).to(device) + 0.5 * normal(case.q_heads) if case.sinks else None
    return Values(q, k, v, sinks, pages)


def store(case: Case, values: Values) -> Inputs:
    device = values.q.device
    k_rows = _quantize(case, values.k, _K_SCALE)
    v_rows = (
        k_rows.prefix(case.value_dim) if case.shared_kv else _quantize(case, values.v, _V_SCALE)
    )
    if case.shared_kv:
        (k,) = _place(case, k_rows.values)
        v = k[..., : case.value_dim]
    else:
        k, v = _place(case, k_rows.values, v_rows.values)

    keywords: dict[str, Any] = {
        "kv_layout": "NHD" if case.layout == "NHD" else None,
        "scale": case.scale,
        "window": case.window,
        "sinks": values.sinks,
        "softcap": case.softcap,
        "return_lse": case.return_lse or None,
    }
    if case.storage == Storage.FP8:
        keywords |= {"k_scale": _K_SCALE, "v_scale": _K_SCALE if case.shared_kv else _V_SCALE}
    elif k_rows.scales is not None and v_rows.scales is not None:
        keywords["k_scale"] = _after_unused_pages(case, k_rows.scales)
        keywords["v_scale"] = _after_unused_pages(case, v_rows.scales)
    if case.query_lengths:
        keywords["query_lengths"] = torch.tensor(
            case.query_lengths, dtype=torch.int32, device=device
        )
    return Inputs(
        place_queries(case, values.q),
        k,
        v,
        torch.from_numpy(page_table(case, values.pages)).to(device),
        torch.tensor(case.lengths, dtype=torch.int32, device=device),
        {name: value for name, value in keywords.items() if value is not None},
    )


def place_queries(case: Case, q: Tensor) -> Tensor:
    q = q.to(Storage(case.dtype).dtype)
    if case.view == "fused":
        return torch.cat([q, torch.full_like(q, math.nan)], dim=2)[:, :, : case.q_heads]
    return _with_gaps(case, q)


def _spread(case: Case) -> float:
    """Scores must come near the cap, or a kernel that ignores it passes."""
    return case.spread or max(1.0, (case.softcap or 0.0) / 2)


def _typical_lse(case: Case) -> Tensor:
    """Per head, from the shortest sequence's log-sum-exp to the longest's: where a sink matters."""
    seen = [min(length, case.window or length) for length in case.lengths if length] or [1]

    def lse(keys: int) -> float:
        samples = min(keys, 4096)
        scores = _spread(case) * torch.special.ndtri((torch.arange(samples) + 0.5) / samples)
        scores += case.offset
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        return scores.logsumexp(0).item() + math.log(keys / samples)

    return torch.linspace(lse(max(seen)), lse(min(seen)), case.q_heads, dtype=torch.float32)


def _quantize(case: Case, x: Tensor, scale: float) -> Rows:
    storage = Storage(case.storage or case.dtype)
    x = x.transpose(1, 2) if case.layout == "HND" else x
    rows = storage.quantize(x, scale if storage is Storage.FP8 else None)
    if storage is Storage.FP8_B64 and rows.scales is not None:
        rows.scales.masked_fill_(x[..., :1].isnan(), math.nan)
        return rows
    return Rows(storage, rows.values.contiguous(), rows.scales)


def _place(case: Case, *pools: Tensor) -> list[Tensor]:
    """The pools as the case's kind of view."""
    if case.view != "fused" or len(pools) == 1:
        return [_after_unused_pages(case, _with_gaps(case, pool)) for pool in pools]
    pages = torch.cat([pool.flatten(1) for pool in pools], dim=1)  # a page of K, then one of V
    halves = _after_unused_pages(case, pages).split([pool[0].numel() for pool in pools], dim=1)
    return [half.unflatten(1, pool.shape[1:]) for half, pool in zip(halves, pools, strict=True)]


def _with_gaps(case: Case, x: Tensor) -> Tensor:
    dim = x.shape[-1]
    gaps = {"padded": (dim + 1, slice(1, None)), "strided": (2 * dim, slice(None, None, 2))}
    if case.view not in gaps:
        return x
    row, used = gaps[case.view]
    return x.new_full((*x.shape[:-1], row), math.nan)[..., used].copy_(x)


def _after_unused_pages(case: Case, pool: Tensor) -> Tensor:
    if not case.first_page:
        return pool
    longer = pool.new_empty_strided((case.first_page + len(pool), *pool.shape[1:]), pool.stride())
    longer[case.first_page :] = pool
    return longer
