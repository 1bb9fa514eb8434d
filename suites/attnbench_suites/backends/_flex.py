"""PyTorch's FlexAttention over pages in place.

The whole pool is one long sequence of keys, and a block mask lists the pages that each block of
queries sees.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attnbench_suites.backends._backend import Backend, Kernel
from attnbench_suites.backends._contract import AMPERE_ON, Contract
from attnbench_suites.backends._segments import Segment, joined, segments
from attnbench_suites.checks import Case, Inputs

_SHORT_BLOCK, _LONG_BLOCK = 16, 128  # query rows
_UNSEEN = 2**20  # the column of a page that a sequence does not own: past every real one
_COMPILATIONS = 1024  # one for each kind of layer and of segment


@cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _COMPILATIONS)
    # Inductor cannot lower a score_mod that holds a dynamic float, such as the soft cap.
    return torch._dynamo.config.patch(limits | {"specialize_float": True})(compiled)


def _plan(case: Case, inputs: Inputs) -> Kernel:
    flex_attention, cap = _compiled(), case.softcap or 0.0

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    options = {"scale": case.score_scale, "enable_gqa": True, "score_mod": capped if cap else None}
    parts = [(segment, _masking(case, inputs, segment)) for segment in segments(case)]

    def attend(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, **__: Any) -> Tensor:
        k, v = (pool.flatten(0, 1).transpose(0, 1)[None] for pool in (k, v))
        outputs = [flex_attention(part.of(q), k, v, **options, **mask) for part, mask in parts]
        return joined(case, q, outputs)

    return attend


def _masking(case: Case, inputs: Inputs, segment: Segment) -> dict[str, Any]:
    """The segment's block mask, and tiles that fit its blocks."""
    from torch.nn.attention.flex_attention import BlockMask

    page, pages, device = case.page, len(inputs.k), inputs.q.device
    rows = _SHORT_BLOCK if segment.width < _LONG_BLOCK // 2 else _LONG_BLOCK
    table, lengths = inputs.page_table[segment.sequences], inputs.lengths[segment.sequences]
    first, window = lengths - segment.width, case.window or 2**30

    # As [batch, query blocks, columns]: a block's first and last positions, and a page's first.
    low = first[:, None, None] + torch.arange(0, segment.width, rows, device=device)[:, None]
    high = torch.minimum(low + rows, lengths[:, None, None]) - 1
    start = torch.arange(table.shape[1], device=device) * page
    touched = (start <= high) & (start + page - 1 > low - window)
    whole = (start + page - 1 <= low) & (start > high - window)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.byte().argsort(descending=True, stable=True)
        numbers = torch.where(chosen, table[:, None], 0).gather(2, order)
        return chosen.sum(2).int()[:, None], numbers[:, None]

    columns = torch.full((len(table), pages), _UNSEEN, dtype=torch.int32, device=device)
    sequence, column = touched.any(1).nonzero(as_tuple=True)
    columns[sequence, table[sequence, column]] = column.int()

    def visible(batch: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        distance = first[batch] + row - (columns[batch, slot // page] * page + slot % page)
        return (distance >= 0) & (distance < window)

    mask = BlockMask.from_kv_blocks(
        *listed(touched & ~whole),
        *listed(whole),
        BLOCK_SIZE=(rows, page),
        mask_mod=visible,
        seq_lengths=(segment.width, pages * page),
        compute_q_blocks=False,
    )
    # Its decoding kernel would split the whole pool, and not a sequence's keys.
    tiles = {"BLOCK_M": rows, "BLOCK_N": min(page, 64), "FORCE_USE_FLEX_ATTENTION": True}
    return {"block_mask": mask, "kernel_options": tiles}


def _limit(case: Case) -> str | None:
    if case.page not in (16, 32, 64, 128, 256) or max(case.lengths) > _UNSEEN * case.page:
        return "it takes pages of 16 to 256 tokens, a power of two"
    if not 16 <= min(case.row_dims) <= max(case.row_dims) <= 256:
        return "it takes head dims from 16 to 256"
    return None


BACKEND = Backend(
    _plan,
    summary="PyTorch's FlexAttention",
    contract=Contract(
        devices=("cuda",),
        layouts=("NHD",),
        features=("prefill", "mixed", "window", "softcap", "v-dim"),
        capability=AMPERE_ON,
        limit=_limit,
    ),
)
