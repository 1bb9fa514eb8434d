"""The attention function that transformers calls: it sends each call down the right path."""

from dataclasses import dataclass
from typing import Any

import torch

from .._paged.entry import paged_attention
from .._paged.validate import takes_dim
from ..plans import PlanCache
from . import _any_mask, _batching, _flash, _token_pages
from ._masks import Band, SeenKeys, if_it_hides, note_on, shows_all

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Products of q and k from which the CPU kernel repays its Python, measured on an AMD EPYC.
_CPU_GROUPED_PRODUCTS = 2**20
_CPU_LONE_16_BIT_PRODUCTS = 2**17
_SPECIAL_OPTIONS = frozenset({"position_bias", "block_indices", "sinks", "write_index", "indices"})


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
        # The usual eager step comes first, since every microsecond of Python shows in it.
        if (
            query.is_cuda
            and shows_all(mask, query.shape[2], key.shape[2])
            and self.native
            and not (beyond_sdpa or dropout)
            and _SPECIAL_OPTIONS.isdisjoint(options)
        ):
            out = _flash.attend_all(query, key, value, scaling)
            if out is not None:
                return out, None

        needs_sdpa = dropout > 0 or options.get("position_bias") is not None
        if options.get("block_indices") is not None:
            raise _refusal(module, "block-sparse attention")
        if options.get("sinks") is not None:  # unlike `s_aux`, these differ from token to token
            raise _refusal(module, "a sink per token")
        if beyond_sdpa and needs_sdpa:
            raise _refusal(module, "dropout or a position bias beside sinks or a soft cap")
        if "write_index" in options:  # a step of continuous batching, whose mask means nothing
            if needs_sdpa or options.get("indices") is not None:
                raise _refusal(module, "dropout, a position bias or an indexer in a packed batch")
            return _batching.attend(
                module, query, key, value, options, scale=scaling, sinks=sinks, softcap=softcap,
                backend=self.backend if self.native else "fallback",
            ), None  # fmt: skip
        if mask is not None and options.get("indices") is not None:
            mask = _any_mask.only_keys(mask, options["indices"])

        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if mask is None and causal and beyond_sdpa and query.shape[2] > 1:
            # A first prefill, which leaves the rest of a static cache unused.
            key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]

        if not (needs_sdpa or _needs_gradients(query, key, value, sinks)):
            layer = getattr(module, "layer_idx", None)
            out = self._by_kernel(layer, query, key, value, mask, causal, scaling, sinks, softcap)
            if out is not None:
                return out, None
        if not beyond_sdpa:
            # Under any mask, transformers copies K and V for each query head.
            mask = if_it_hides(mask, query.shape[2], key.shape[2])
            options.update(dropout=dropout, scaling=scaling)
            return _any_mask.sdpa(module, query, key, value, mask, **options), None
        q = query.transpose(1, 2)
        scale = q.shape[3] ** -0.5 if scaling is None else scaling
        return _any_mask.ops(q, key, value, mask, causal, scale, sinks, softcap), None

    def _by_kernel(
        self,
        layer: int | None,
        query: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        causal: bool,
        scale: float | None,
        sinks: torch.Tensor | None,
        softcap: float | None,
    ) -> torch.Tensor | None:
        """The output of a kernel or of a plan, or None where none suits the call."""
        (batch, _, width, _), keys = query.shape, k.shape[2]
        if not query.dtype == k.dtype == v.dtype or k.dtype not in _KERNEL_DTYPES:
            return None  # autocast leaves mixed types for SDPA to settle
        if not (takes_dim(k.shape[3]) and takes_dim(v.shape[3])):
            return None
        if mask is not None and mask.shape != (batch, 1, width, keys):
            return None
        compiling, plain = torch.compiler.is_compiling(), sinks is None and softcap is None
        note = Band(keys, None) if mask is None and causal and not plain else note_on(mask)
        if plain and self.native and k.is_cpu and _cpu_sdpa_wins(query, k):
            if width > 1:
                return None
            return _any_mask.one_token(query, k, v, if_it_hides(mask, width, keys), scale)
        if isinstance(note, SeenKeys) and self.native and mask is not None:
            tables = (x.to(k.device) for x in note.tables(mask, layer))
            attend: Any = _token_pages.attend_op if compiling else _token_pages.attend
            return attend(query.transpose(1, 2), k, v, *tables, scale, sinks, softcap, self.backend)
        if compiling or not isinstance(note, Band):
            return None

        q, window = query.transpose(1, 2), note.window
        options: dict[str, Any] = {"scale": scale, "sinks": sinks, "softcap": softcap}
        if self.native:
            table, lengths = note.tables(k)
            return paged_attention(
                q, k, v, table, lengths, window=window, backend=self.backend, **options
            )
        if plain and width > _any_mask.DECODE_WIDTH:
            return None
        return self.plans.attend(q, k, v, note.length, window=window, **options)


def _cpu_sdpa_wins(query: torch.Tensor, k: torch.Tensor) -> bool:
    """SDPA is at its best on one f32 row for each KV head, and at its worst on one 16-bit row."""
    products = query.numel() * k.shape[2]
    if query.shape[1] > k.shape[1]:
        return products < _CPU_GROUPED_PRODUCTS
    return k.element_size() == 4 or products < _CPU_LONE_16_BIT_PRODUCTS


def _refusal(module: torch.nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(module).__name__} asks for {feature}; load it with attn_implementation='eager'"
    )


def _needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
