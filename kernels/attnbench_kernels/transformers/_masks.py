"""Makes a step's attention mask, and notes on it what the kernels need to know.

The mask is the one that the model would get from SDPA or eager attention, so a model may still
read it or derive another from it. A derived mask has no note, and is then obeyed as it stands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.masking_utils import (
    causal_mask_function,
    eager_mask,
    prepare_padding_mask,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

_NOTE = "_attnbench_step"


@dataclass
class Band:
    """Causal attention without padding, over the first `length` keys."""

    length: int
    window: int | None
    _tables: tuple[Tensor, Tensor] | None = None

    def shows_all(self, width: int, keys: int) -> bool:
        """Whether it hides nothing, as in the usual decode step."""
        return width == 1 and self.length == keys <= (self.window or keys)

    def tables(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """The page table and lengths, where each sequence's keys are one page."""
        if self._tables is None or self._tables[0].device != k.device:
            rows = _rows(k)
            self._tables = rows, rows.new_full((len(k),), self.length)
        return self._tables


class SeenKeys:
    """Lists the keys that one new token sees. The host reads nothing, so a graph can hold this."""

    def __init__(self) -> None:
        self._layer: int | None = None
        self._tables: tuple[Tensor, Tensor, Tensor] | None = None

    def tables(self, mask: Tensor, layer: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Row numbers, the keys' positions and their counts.

        The first layer to ask makes them, and does so at every pass, since a caller with a CUDA
        graph may refill one mask in place.
        """
        if self._tables is None or layer == self._layer:
            row = mask[:, 0, 0]
            counts = (row if row.dtype == torch.bool else row == 0).cumsum(1, dtype=torch.int32)
            ranks = torch.arange(row.shape[1], dtype=torch.int32, device=row.device)
            positions = torch.searchsorted(
                counts, ranks.repeat(len(row), 1), right=True, out_int32=True
            )
            self._layer, self._tables = layer, (_rows(row), positions, counts[:, -1].contiguous())
        return self._tables


def note_on(mask: Tensor | None) -> Band | SeenKeys | None:
    return getattr(mask, _NOTE, None)


def shows_all(mask: Tensor | None, width: int, keys: int) -> bool:
    """Whether its note says that every key is seen. A compiled graph cannot depend on that."""
    note = None if torch.compiler.is_compiling() else note_on(mask)
    return isinstance(note, Band) and note.shows_all(width, keys)


def if_it_hides(mask: Tensor | None, width: int, keys: int) -> Tensor | None:
    return None if shows_all(mask, width, keys) else mask


def make_mask(*, config: Any = None, **arguments: Any) -> Tensor | None:
    build = sdpa_mask if _takes_sdpa_masks(type(config)) else eager_mask
    width, keys = arguments["q_length"], arguments["kv_length"]
    # transformers insists on a mask for a static cache's decode step, which it may then compile.
    static = width == 1 and not arguments.get("allow_is_causal_skip", True)
    band = None if static or torch.compiler.is_compiling() else _band(**arguments)
    if build is sdpa_mask and band and band.shows_all(width, keys):
        # A view of one value takes no launch to make.
        mask = _true(arguments["device"]).expand(arguments["batch_size"], 1, 1, keys)
    elif build is sdpa_mask and static and arguments.get("mask_function") is causal_mask_function:
        mask = _causal_row(**arguments)
    else:
        mask = build(config=config, **arguments)
    if mask is not None and (band or width == 1):
        setattr(mask, _NOTE, band or SeenKeys())
    return mask


def _causal_row(
    batch_size: int,
    kv_length: int,
    device: torch.device,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """What `sdpa_mask` gives for one token, in a third of its launches. The GPU waits for them."""
    end = kv_offset + kv_length
    seen = torch.arange(kv_offset, end, device=device) <= q_offset
    if attention_mask is None:
        return seen.expand(batch_size, 1, 1, -1)
    tokens = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return seen & tokens[:, None, None, kv_offset:end]


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None]


@cache
def _true(device: torch.device) -> Tensor:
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
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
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
