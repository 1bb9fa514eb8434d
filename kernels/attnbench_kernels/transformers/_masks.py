"""Makes a step's attention mask, and notes on it what the kernels need to know.

The mask is the one that the model would get from SDPA or eager attention, so a model may still
read it or derive another from it. A derived mask has no note, and is then obeyed as it stands.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from transformers import MODEL_MAPPING
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

_NOTE = "_attnbench_step"


@dataclass(frozen=True)
class Band:
    """Causal attention without padding, over the first `length` keys."""

    length: int
    window: int | None

    def shows_all(self, width: int, keys: int) -> bool:
        """Whether it hides nothing, as in the usual decode step."""
        return width == 1 and self.length == keys <= (self.window or keys)


@dataclass(frozen=True)
class Step:
    """What all the layers that share a mask have in common."""

    band: Band | None  # None where the mask is anything else
    tables: dict[Any, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


def step_of(mask: torch.Tensor | None) -> Step | None:
    return getattr(mask, _NOTE, None)


def make_mask(*, config: Any = None, **arguments: Any) -> torch.Tensor | None:
    build = sdpa_mask if _takes_sdpa_masks(type(config)) else eager_mask
    if torch.compiler.is_compiling():
        return build(config=config, **arguments)

    band = _band(**arguments)
    width, keys = arguments["q_length"], arguments["kv_length"]
    if build is sdpa_mask and band and band.shows_all(width, keys):
        # A view of one value takes no launch to make.
        mask = _true(arguments["device"]).expand(arguments["batch_size"], 1, 1, keys)
    else:
        # Only a first prefill may go without a mask: there torch's causality is the right one.
        if width != keys:
            arguments["allow_is_causal_skip"] = False
        mask = build(config=config, **arguments)
    if mask is not None:
        setattr(mask, _NOTE, Step(band))
    return mask


@cache
def _true(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.bool, device=device)


@torch.compiler.assume_constant_result
def _takes_sdpa_masks(config_type: type) -> bool:
    """Whether the model copes with a boolean mask, or none. The others expect an additive one."""
    if config_type not in MODEL_MAPPING:
        return False
    model = MODEL_MAPPING[config_type]
    return bool(getattr(model, "_supports_sdpa", False) and model._supports_attention_backend)


def _band(
    q_length: int,
    kv_length: int,
    q_offset: torch.Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Band | None:
    plain = sliding_window_causal_mask_function(local_size) if local_size else causal_mask_function
    if not _same(mask_function, plain):
        return None
    length = int(q_offset) + q_length - kv_offset
    if not q_length <= length <= kv_length:
        return None
    if attention_mask is not None:
        tokens = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if not tokens[:, kv_offset : kv_offset + length].all():
            return None
    return Band(length, local_size)


def _same(one: Any, other: Any) -> bool:
    """Whether two mask functions were put together from the same parts, with the same sizes."""
    if isinstance(other, tuple):
        return isinstance(one, tuple) and len(one) == len(other) and all(map(_same, one, other))
    if not callable(other):
        return type(one) is type(other) and one == other
    if getattr(one, "__code__", None) is not other.__code__:
        return False
    return _same(*(tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other)))
