"""Paged attention by its definition, in float64, and as plain PyTorch would round it.

It shares no code with `attnbench_kernels`, whose backends it judges.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnbench_suites.checks._inputs import Inputs

_SCALE_BLOCK = 64  # values that share a scale in fp8-b64
# Elements gathered at once. A CPU is quickest within its cache, a GPU with few launches.
_CHUNK_CPU, _CHUNK_GPU = 2**20, 2**27


def reference(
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
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    query_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """What `paged_attention` must return for these arguments, in float64."""
    if kv_layout not in ("HND", "NHD"):
        raise ValueError(f"kv_layout is {kv_layout!r}; use HND or NHD")
    keywords = {
        "kv_layout": kv_layout,
        "scale": scale,
        "window": window,
        "sinks": sinks,
        "softcap": softcap,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "query_lengths": query_lengths,
    }
    out, lse = attend(Inputs(q, k, v, page_table, lengths, keywords), torch.float64)
    return (out, lse) if return_lse else out


def workspace_bytes(scores: int, gathered: int, device: torch.device) -> int:
    """What `attend` holds at most, given one sequence's scores and the batch's K or V elements."""
    return 32 * (scores + min(gathered, _chunk(device)))


def attend(inputs: Inputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp, with every intermediate tensor rounded to `dtype`."""
    q, options = inputs.q, inputs.keywords
    batch, width, q_heads, _ = q.shape
    layout = options.get("kv_layout", "HND")
    k = _Pool.of(inputs.k, options.get("k_scale"), layout, dtype)
    v = _Pool.of(inputs.v, options.get("v_scale"), layout, dtype)

    row = torch.arange(width, device=q.device)
    lengths = inputs.lengths.long()[:, None]
    in_use = options.get("query_lengths")
    in_use = torch.full_like(lengths, width) if in_use is None else in_use.long()[:, None]
    last = torch.where(row < in_use, lengths - in_use + row, -1)  # [batch, width]
    first = (last - (options.get("window") or 2**32) + 1).clamp(min=0)
    spans = (last.amax(1) + 1 - first[:, 0]).clamp(min=1).tolist()

    out = q.new_empty(batch, width, q_heads, inputs.v.shape[-1], dtype=dtype)
    lse = q.new_empty(batch, width, q_heads, dtype=_working(dtype))
    per_key = max(k.per_key, v.per_key, width * q_heads)
    for members, span in _groups(spans, _chunk(q.device) // per_key):
        index = torch.tensor(members, device=q.device)
        positions = first[index, :1] + torch.arange(span, device=q.device)  # [group, span]
        visible = (positions[:, None] >= first[index, :, None]) & (
            positions[:, None] <= last[index, :, None]
        )
        seen = visible.any(1)
        columns = (positions // k.page * seen).clamp(max=inputs.page_table.shape[1] - 1)
        slots = _Slots(inputs.page_table[index].gather(1, columns) * seen, positions % k.page, seen)
        out[index], lse[index] = _attend_group(q[index], k, v, slots, visible, options)
    return out, lse


@dataclass(frozen=True)
class _Slots:
    """Where a group's keys lie; each is [group, span]."""

    pages: Tensor
    offsets: Tensor
    seen: Tensor


@dataclass(frozen=True)
class _Pool:
    values: Tensor  # [pages, page, kv_heads, dim]
    scale: float | Tensor | None
    dtype: torch.dtype

    @classmethod
    def of(cls, values: Tensor, scale: Any, layout: str, dtype: torch.dtype) -> "_Pool":
        if layout == "HND":
            values = values.transpose(1, 2)
            scale = scale.transpose(1, 2) if _per_block(scale) else scale
        return cls(values, scale, dtype)

    @property
    def page(self) -> int:
        return self.values.shape[1]

    @property
    def per_key(self) -> int:
        return self.values.shape[2] * self.values.shape[3]

    def gather(self, slots: _Slots, keys: slice) -> Tensor:
        """Dequantised rows, [group, kv_heads, keys, dim], with zeros where no query looks."""
        where = slots.pages[:, keys], slots.offsets[:, keys]
        # As bytes, since not every torch version can index into fp8.
        raw = self.values.view(torch.uint8) if self.values.itemsize == 1 else self.values
        rows = raw[where].view(self.values.dtype).to(_working(self.dtype))
        if isinstance(self.scale, Tensor) and _per_block(self.scale):
            rows *= self.scale[where].repeat_interleave(_SCALE_BLOCK, -1)[..., : rows.shape[-1]]
        elif self.scale is not None:
            rows *= self.scale
        rows.masked_fill_(~slots.seen[:, keys, None, None], 0.0)
        return (rows if self.values.dtype == self.dtype else _round(rows, self.dtype)).transpose(
            1, 2
        )


def _attend_group(
    q: Tensor, k: _Pool, v: _Pool, slots: _Slots, visible: Tensor, options: Any
) -> tuple[Tensor, Tensor]:
    group, width, q_heads, dim = q.shape
    kv_heads, span, dtype = k.values.shape[2], visible.shape[-1], k.dtype
    step = max(_chunk(q.device) // (group * max(k.per_key, v.per_key)), 1)
    chunks = [slice(start, start + step) for start in range(0, span, step)]

    rows = q.to(_working(dtype)).transpose(1, 2).reshape(group, kv_heads, -1, dim)
    scores = torch.cat([rows @ k.gather(slots, keys).mT for keys in chunks], dim=-1)
    scale = dim**-0.5 if options.get("scale") is None else options["scale"]
    scores = _round(_round(scores, dtype).mul_(scale), dtype).view(group, q_heads, width, span)
    if cap := options.get("softcap"):
        scores = _round(_round(scores.div_(cap).tanh_(), dtype).mul_(cap), dtype)
    scores.masked_fill_(~visible[:, None], -math.inf)

    top = scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0.0)
    sink: Tensor | float = 0.0
    if (sinks := options.get("sinks")) is not None:
        sinks = sinks.to(scores.dtype).view(q_heads, 1, 1)
        top = torch.maximum(top, sinks)
        sink = (_round(sinks, dtype) - top).exp()
    total = scores.sub_(top).exp_().sum(-1, keepdim=True) + sink
    weights = _round(scores.div_(torch.where(total > 0, total, 1.0)), dtype)
    weights = weights.view(group, kv_heads, -1, span)

    out = weights[..., chunks[0]] @ v.gather(slots, chunks[0])
    for keys in chunks[1:]:
        out += weights[..., keys] @ v.gather(slots, keys)
    lse = (top + total.log()).squeeze(-1)
    return out.view(group, q_heads, width, -1).transpose(1, 2).to(dtype), lse.transpose(1, 2)


def _groups(spans: list[int], most_keys: int) -> Iterator[tuple[list[int], int]]:
    """Sequences of like length together, so that padding neither wastes time nor fills memory."""
    order = sorted(range(len(spans)), key=spans.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        longest = spans[order[start]]
        members = order[start : start + max(most_keys // longest, 1)]
        members = [member for member in members if 2 * spans[member] + 256 > longest]
        yield members, longest
        start += len(members)


def _chunk(device: torch.device) -> int:
    return _CHUNK_CPU if device.type == "cpu" else _CHUNK_GPU


def _per_block(scale: Any) -> bool:
    return isinstance(scale, Tensor) and scale.ndim == 4


def _working(dtype: torch.dtype) -> torch.dtype:
    """PyTorch sums products of 16-bit floats in f32, and rounds the result."""
    return torch.promote_types(dtype, torch.float32)


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)
