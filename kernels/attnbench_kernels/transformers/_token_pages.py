"""Shows a transformers cache to the paged kernel, in place, as pages of one token.

A sequence's page table then lists the keys that its mask lets through, so padding, holes and the
unused end of a static cache cost no copy.
"""

import torch

from .._counters import taken
from ._masks import Step

_TABLE_STEP = 256  # table widths repeat, so that the kernel's launch settings do too


def alike(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """K and V such that one page table serves both. Only MLA's expanded rows need the copy."""
    if k.shape[0] == 1 or (
        k.stride(0) % k.stride(2) == 0 == v.stride(0) % v.stride(2) and pitch(k) == pitch(v)
    ):
        return k, v
    taken["transformers.copy"] += 1
    return k.new_empty(k.shape).copy_(k), v.new_empty(v.shape).copy_(v)


def pitch(x: torch.Tensor) -> int:
    """Pages from one sequence's first token to the next one's."""
    return x.stride(0) // x.stride(2) if x.shape[0] > 1 else 0


def pool(x: torch.Tensor) -> torch.Tensor:
    """[batch, heads, keys, dim] as [pages, heads, 1, dim]."""
    batch, heads, keys, dim = x.shape
    _, head, token, last = x.stride()
    return x.as_strided(((batch - 1) * pitch(x) + keys, heads, 1, dim), (token, head, token, last))


def tables(step: Step, mask: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The page table and lengths, made once per step. Without a band the mask has one row."""
    place = (k.device, pitch(k))
    if place not in step.tables:
        batch, _, keys, _ = k.shape
        width = -(-keys // _TABLE_STEP) * _TABLE_STEP
        if step.band:
            table = torch.arange(width, dtype=torch.int32, device=k.device).repeat(batch, 1)
            lengths = table.new_full((batch,), step.band.length)
        else:
            row = mask[:, 0, 0].to(k.device)
            seen = row if row.dtype == torch.bool else row == 0
            seen_first = seen.byte().argsort(dim=1, descending=True, stable=True).int()
            table = torch.nn.functional.pad(seen_first, (0, width - keys))
            lengths = seen.sum(1, dtype=torch.int32)
        if batch > 1:
            table += pitch(k) * torch.arange(batch, dtype=torch.int32, device=k.device)[:, None]
        step.tables[place] = table, lengths
    return step.tables[place]
