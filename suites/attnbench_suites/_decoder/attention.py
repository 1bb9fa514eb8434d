"""The ways to do a layer's attention. They are what the arms of a suite differ in."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnbench import InputError
from attnbench_kernels import paged_attention
from attnbench_kernels.plans import PlanCache, PlanStats
from attnbench_suites._decoder.sequence import CachedSequence, rounded_capacity
from attnbench_suites._decoder.weights import Heads

_FLASH_MAX_DIM = 256


class Paged:
    """A function called as `paged_attention` is, which reads the pages and the length itself."""

    def __init__(self, kernel: Callable[..., Tensor], capturable: bool = True) -> None:
        self.kernel, self.capturable = kernel, capturable

    def __call__(self, sequence: CachedSequence, layer: int, heads: Heads, q: Tensor) -> Tensor:
        """[1, width, q_heads, qk_dim] to [1, width, q_heads, v_dim]."""
        # A graph keeps the table that it was captured with, so that must cover every later step.
        reach = sequence.capacity if self.capturable else sequence.length
        arguments, keywords = sequence.paged(layer, rounded_capacity(reach))
        return self.kernel(q, *arguments, **_given(keywords), **_options(heads)).to(q.dtype)

    def reset(self) -> None:
        """Forgets what earlier generations left behind."""

    def plan_stats(self) -> PlanStats | None:
        return None


class Planned(Paged):
    """A plan cache over contiguous keys. The host picks the plan, so no graph can hold the call."""

    def __init__(self, force_fused: bool = False, **settings: int) -> None:
        super().__init__(self._over_pages, capturable=False)
        self._force_fused, self._settings = force_fused, settings
        self.reset()

    def __call__(self, sequence: CachedSequence, layer: int, heads: Heads, q: Tensor) -> Tensor:
        return self._attend(q, *sequence.contiguous(layer, q.shape[1], q.dtype), **_options(heads))

    def reset(self) -> None:
        self._plans = PlanCache(**self._settings)  # type: ignore[arg-type]

    def plan_stats(self) -> PlanStats:
        return self._plans.stats()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return self._plans.attend(q, k, v, force_fused=self._force_fused, **options)

    def _over_pages(
        self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **options: Any
    ) -> Tensor:
        """The same attention in the form that the chase calls."""
        if options.pop("kv_layout", "HND") == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        outs = []
        for row, length in enumerate(lengths.tolist()):
            pages = table[row, : -(-length // k.shape[1])].clamp(0, len(k) - 1)
            keys, values = (pool[pages].flatten(0, 1)[None, :length] for pool in (k, v))
            outs.append(self._attend(q[row, None], keys, values, **options))
        return torch.cat(outs)


def prefill_attention(
    sequence: CachedSequence, layer: int, heads: Heads, q: Tensor
) -> tuple[str, Tensor]:
    """Attention for a chunk of the prompt, the same in every arm, and the name of its path."""
    shape = heads.shape
    if _flash_serves(heads, q):
        # By name: SDPA aligns causality top-left, and would pick cuDNN and build a plan per chunk.
        k, v = sequence.contiguous(layer, q.shape[1], q.dtype)
        left = shape.window - 1 if shape.window else None
        return "flash", torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False,
            scale=shape.score_scale, window_size_left=left, window_size_right=0,
        )[0]  # fmt: skip
    # Heads too wide for flash are wide enough for plain products to keep the matrix units busy.
    backend = "materialized" if q.is_cuda and shape.qk_dim > _FLASH_MAX_DIM else "fallback"
    (k, v, table, lengths), keywords = sequence.paged(layer, sequence.length)
    keywords |= _options(heads)
    return "gather", paged_attention(q, k, v, table, lengths, **keywords, backend=backend)


def _flash_serves(heads: Heads, q: Tensor) -> bool:
    shape = heads.shape
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and shape.qk_dim == shape.value_dim <= _FLASH_MAX_DIM
        and not (shape.sinks or shape.softcap)
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def _options(heads: Heads) -> dict[str, Any]:
    shape = heads.shape
    return _given(
        {
            "scale": shape.scale,
            "window": shape.window,
            "softcap": shape.softcap,
            "sinks": heads.sinks,
        }
    )


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    """A user's kernel is passed only the keywords that the layer needs."""
    return {name: value for name, value in keywords.items() if value is not None}


def _backend(name: str) -> Callable[[], Paged]:
    return partial(Paged, partial(paged_attention, backend=name), capturable=name != "reference")


# "paged" and "planned" obey the environment's switches; the others set their keyword twins.
_BY_NAME: dict[str, Callable[[], Paged]] = {
    "paged": partial(Paged, paged_attention),
    "planned": Planned,
    **{name: _backend(name) for name in ("native", "fallback", "materialized", "reference")},
    "exact": partial(Planned, force_fused=True, bucket=0),
    "bucketed": partial(Planned, force_fused=True, bucket=256),
    "ops": partial(Planned, ops_max_queries=sys.maxsize),
}


def open_attention(attention: str | Callable[..., Tensor]) -> Paged:
    """One of ours by name, or a user's kernel, which may synchronise and so is not captured."""
    if callable(attention):
        return Paged(attention, capturable=False)
    if attention not in _BY_NAME:
        raise InputError(f"attention {attention!r} is not valid; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[attention]()
