"""The attention function that transformers calls: it sends each call down the right path."""

from dataclasses import dataclass
from typing import Any

import torch

from .._paged.entry import paged_attention
from .._paged.validate import takes_dim
from ..plans import PlanCache
from . import _any_mask, _flash, _token_pages
from ._masks import step_of

_DECODE_WIDTH = 16  # the widest step that counts as decoding rather than prefill
_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Attention:
    native: bool
    plans: PlanCache
    backend: str | None  # of the paged kernel; None lets it fall back on a GPU that is too old

    def __call__(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,  # [batch, q_heads, width, qk_dim]
        key: torch.Tensor,  # [batch, kv_heads, keys, qk_dim]
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,  # transformers' name for the sinks
        **options: Any,
    ) -> tuple[torch.Tensor, None]:  # [batch, width, q_heads, v_dim], and no weights
        mask, sinks, softcap = attention_mask, s_aux, softcap or None
        beyond_sdpa = sinks is not None or softcap is not None
        needs_sdpa = dropout > 0 or options.get("position_bias") is not None
        if options.get("block_indices") is not None:
            raise _refusal(module, "block-sparse attention")
        if options.get("sinks") is not None:  # unlike `s_aux`, these differ from token to token
            raise _refusal(module, "a sink per token")
        if beyond_sdpa and needs_sdpa:
            raise _refusal(module, "dropout or a position bias beside sinks or a soft cap")
        if mask is not None and options.get("indices") is not None:
            mask = _any_mask.only_keys(mask, options["indices"])

        compiling = torch.compiler.is_compiling()
        if not (needs_sdpa or compiling or _needs_gradients(query, key, value, sinks)):
            out = self._by_kernel(query, key, value, mask, scaling, sinks, softcap)
            if out is not None:
                return out, None
        if not beyond_sdpa:
            options.update(dropout=dropout, scaling=scaling)
            return _any_mask.sdpa(module, query, key, value, mask, **options), None
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        q = query.transpose(1, 2)
        scale = q.shape[3] ** -0.5 if scaling is None else scaling
        return _any_mask.ops(q, key, value, mask, causal, scale, sinks, softcap), None

    def _by_kernel(
        self,
        query: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
        sinks: torch.Tensor | None,
        softcap: float | None,
    ) -> torch.Tensor | None:
        """The output of a kernel or of a plan, or None where none suits the call."""
        step = step_of(mask)
        (batch, _, width, _), keys = query.shape, k.shape[2]
        if mask is None or step is None or mask.shape != (batch, 1, width, keys):
            return None
        if not query.dtype == k.dtype == v.dtype or k.dtype not in _KERNEL_DTYPES:
            return None  # autocast leaves mixed types for SDPA to settle
        if not (takes_dim(k.shape[3]) and takes_dim(v.shape[3])):
            return None
        band, decoding = step.band, width <= _DECODE_WIDTH
        plain = sinks is None and softcap is None
        if self.native and plain and k.is_cuda and band and band.shows_all(width, keys):
            out = _flash.attend_all(query, k, v, scale)
            if out is not None:
                return out
        q, window = query.transpose(1, 2), band.window if band else None
        if self.native and decoding and (band or width == 1):
            k, v = _token_pages.alike(k, v)
            return paged_attention(
                q, _token_pages.pool(k), _token_pages.pool(v), *_token_pages.tables(step, mask, k),
                scale=scale, window=window, sinks=sinks, softcap=softcap, backend=self.backend,
            )  # fmt: skip
        if band and (decoding or not plain):
            return self.plans.attend(
                q, k, v, band.length, scale=scale, window=window, sinks=sinks, softcap=softcap
            )
        return None


def _refusal(module: torch.nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(module).__name__} asks for {feature}; load it with attn_implementation='eager'"
    )


def _needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
