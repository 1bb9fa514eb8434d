"""A kernel in plain PyTorch, to start from.

attnbench verify examples/verify/plain.py:attend
attnbench run head-dim --kernel mine=examples/verify/plain.py:attend
"""

import torch


def attend(q, k, v, page_table, lengths, *, kv_layout="HND", scale=None, window=None, softcap=None):
    if kv_layout == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)  # [pages, page, kv_heads, dim]
    batch, width, q_heads, dim = q.shape
    _, page, kv_heads, v_dim = v.shape
    out = q.new_zeros(batch, width, q_heads, v_dim)
    for sequence, length in enumerate(lengths.tolist()):
        for row in range(max(width - length, 0), width):
            end = length - width + row + 1
            keys = torch.arange(max(end - (window or end), 0), end, device=q.device)
            slots = page_table[sequence, keys // page], keys % page
            query = q[sequence, row].float().view(kv_heads, -1, dim)
            scores = torch.einsum("hgd,nhd->hgn", query, k[slots].float()) * (scale or dim**-0.5)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            heads = torch.einsum("hgn,nhd->hgd", scores.softmax(-1), v[slots].float())
            out[sequence, row] = heads.flatten(0, 1)
    return out
