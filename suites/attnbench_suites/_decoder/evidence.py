"""What token identity needs of the decoder: logits for given ids, the twin and the chase."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnbench_suites import checks
from attnbench_suites._decoder import identity
from attnbench_suites._decoder.attention import open_attention
from attnbench_suites._decoder.model import Decoder
from attnbench_suites._decoder.sequence import (
    CAPACITY_STEP,
    LAYOUT,
    PAGE,
    CachedSequence,
    new_cache,
)
from attnbench_suites._decoder.source import Source
from attnbench_suites._decoder.text import Bytes
from attnbench_suites._decoder.weights import Weights, small

# The twin's prompt is short enough for one key to matter, and its steps cross a bucket's edge.
_TWIN_CONTEXT = CAPACITY_STEP - 1
_TWIN_TOKENS = 4


def yardstick(
    weights: Weights, sequence: CachedSequence, prompt: Sequence[int], ids: Sequence[int]
) -> identity.Yardstick:
    """Feeds `ids` in one step after the cached prompt, with float64 and with plain attention."""

    def logits(attention: str) -> Tensor:
        sequence.length = len(prompt) - 1
        decoder = Decoder(weights, sequence, open_attention(attention), graphs=False)
        return decoder.step([prompt[-1], *ids[:-1]])[1]

    return identity.Yardstick.of(logits("reference"), logits("materialized"))


@functools.cache
def fault(
    attention: str | Callable[..., Tensor], source: Source, storage: str, context: int, width: int
) -> str | None:
    """What the chase or the twin finds wrong with this attention in this model, or None."""
    for shape in dict.fromkeys(layer.shape for layer in source.model.layers if layer.shape):
        case = checks.Case.of(
            shape,
            lengths=(context + width - 1,),
            width=width,
            page=PAGE,
            layout=LAYOUT,
            dtype=source.dtype,
            # Plans see dequantised keys.
            storage=None if open_attention(attention).plan_stats() else storage,
        )
        chase = checks.chase(case, source.device)
        if chase and (mismatch := chase.mismatch(open_attention(attention).kernel)):
            return f"in the chase at {shape.label}, {mismatch}"
    twin = Source(small(source.model), None, "f32", source.device)
    try:
        return _twin_fault(attention, twin, width)
    except NotImplementedError:  # cuDNN, for one, has no f32
        return _twin_fault(attention, replace(twin, dtype="f16"), width)


def _twin_fault(attention: str | Callable[..., Tensor], twin: Source, width: int) -> str | None:
    count = width * max(2, _TWIN_TOKENS // width)
    weights, text = twin.load(), Bytes(twin).filler(_TWIN_CONTEXT + count)
    prompt, ids = text[:_TWIN_CONTEXT], text[_TWIN_CONTEXT:]
    sequence = CachedSequence(new_cache(weights, len(text), len(text), storage=twin.dtype))
    sequence.reserve(len(text))
    decoder = Decoder(weights, sequence, open_attention(attention), graphs=False)
    decoder.prefill(prompt[:-1])
    fed = [prompt[-1], *ids[:-1]]
    logits = torch.cat([decoder.step(fed[at : at + width])[1] for at in range(0, count, width)])
    return identity.twin_fault(logits, yardstick(weights, sequence, prompt, ids))
