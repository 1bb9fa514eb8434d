"""An adapter for the calling convention of vLLM and FlashAttention.

    attnbench verify examples/verify/vllm_adapter.py:flash_attention

That convention packs the queries of all sequences into [tokens, heads, dim], keeps pages as NHD,
and counts a window as the keys to the left of the query, so that N keys are N - 1. For another
kernel of this kind, pass it to `adapt`, and change the limits to its own.
"""

import torch


def adapt(varlen):
    """Makes a function like `flash_attn_varlen_func` callable like `paged_attention`."""

    def attend(
        q, k, v, page_table, lengths, *,
        kv_layout="HND", scale=None, window=None, softcap=None, sinks=None,
        query_lengths=None, return_lse=False,
    ):  # fmt: skip
        if kv_layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        batch, width, q_heads, _ = q.shape
        if query_lengths is None:  # nothing here waits for the GPU, so the call can be captured
            counts, in_use, packed = torch.full_like(lengths, width), None, q.flatten(0, 1)
        else:
            counts = query_lengths
            in_use = torch.arange(width, device=q.device) < counts[:, None]
            packed = q[in_use]

        def unpack(rows):
            if in_use is None:
                return rows.unflatten(0, (batch, width))
            return rows.new_zeros(batch, width, *rows.shape[1:]).index_put_((in_use,), rows)

        out, lse = varlen(
            q=packed,
            k=k,
            v=v,
            cu_seqlens_q=torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=width,
            seqused_k=lengths,
            max_seqlen_k=page_table.shape[1] * k.shape[1],
            block_table=page_table,
            causal=True,
            softmax_scale=scale,
            window_size=(window - 1, 0) if window else (-1, -1),
            softcap=softcap or 0.0,
            s_aux=None if sinks is None else sinks.to(q.dtype),
            return_softmax_lse=True,
        )
        if not return_lse:
            return unpack(out)
        # It comes as [heads, tokens], and may be +inf for a row that sees no key.
        lse = lse.view(q_heads, -1).T
        return unpack(out), unpack(lse.masked_fill(lse == torch.inf, -torch.inf))

    return attend


def flash_attention(q, k, v, page_table, lengths, **keywords):
    """The FlashAttention that vLLM ships, within the limits of version 2."""
    try:
        from vllm.vllm_flash_attn import flash_attn_varlen_func
    except ImportError:
        raise NotImplementedError("vLLM is not installed: pip install vllm") from None
    page = k.shape[1 if keywords.get("kv_layout") == "NHD" else 2]
    if not q.is_cuda or q.dtype == torch.float32:
        raise NotImplementedError("FlashAttention needs a GPU and 16-bit floats")
    if q.shape[-1] > 256 or v.shape[-1] != q.shape[-1] or page % 16:
        raise NotImplementedError("equal dims up to 256 only, in pages of a multiple of 16")
    if any(x.stride(-1) != 1 or x.stride(-2) % 8 for x in (q, k, v)):
        raise NotImplementedError("rows must be dense and 16-byte aligned")
    return adapt(flash_attn_varlen_func)(q, k, v, page_table, lengths, **keywords)
