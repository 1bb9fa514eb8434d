"""What the launcher and the compiled kernel agree on."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from attnbench_kernels._paged.call import SCALE_BLOCK
from attnbench_kernels._paged.cpu.code import ADDRESS, F32, I8, I64, Array, Code, Value
from attnbench_kernels._paged.validate import MAX_DIM

TILE = 64  # keys per softmax step; at 128 dims their K rows stay in the first-level cache
TASK_ROWS = 64  # query rows that share one pass over the keys
SCALE_BLOCKS = MAX_DIM // SCALE_BLOCK
SCRATCH_BYTES = 2**19  # per thread; the kernel asserts that this is enough


@dataclass(frozen=True)
class Variant:
    """All that a kernel is compiled for. Dims, strides and options are read as it runs."""

    storage: torch.dtype
    block_scaled: bool
    rows: int  # query rows in a register tile: 1, 2 or 4
    lanes: int  # f32 values in a vector: 8 or 16
    converts_f16: bool  # the processor has an instruction for it

    @property
    def keys(self) -> int:
        """Keys in a register tile. Its scores fill one vector, as [key][row]."""
        return self.lanes // self.rows


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Pool(ctypes.Structure):
    """K, V or their block scales, with strides in bytes."""

    _fields_ = _fields(ctypes.c_void_p, "base") + _fields(ctypes.c_int64, "page head slot item")


class Arguments(ctypes.Structure):
    """One launch. Tensors other than the pools are contiguous; absent ones are null."""

    _fields_ = [
        *_fields(Pool, "k v k_scales v_scales"),
        *_fields(ctypes.c_void_p, "q sinks table lengths query_lengths scratch"),
        # [splits, batch, width, q_heads, ...]: each split's output, top score and sum of weights
        *_fields(ctypes.c_void_p, "out top total"),
        *_fields(ctypes.c_int64, "batch width kv_heads group qk_dim v_dim window"),
        *_fields(ctypes.c_int64, "pages page_size max_pages row_blocks splits tasks"),
        *_fields(ctypes.c_float, "scale v_scale softcap"),  # a soft cap of 0 is none
        # Written by the kernel. `faults` counts lengths and table entries that point outside.
        *_fields(ctypes.c_int64, "next_thread next_task faults"),
    ]


class Fields:
    """The kernel's view of a structure: attributes are its members, loaded once."""

    def __init__(self, code: Code, layout: Any = Arguments, offset: int = 0) -> None:
        self._start, self._layout = Array(code.argument, I8) + offset, layout
        kinds = {ctypes.c_void_p: ADDRESS, ctypes.c_int64: I64, ctypes.c_float: F32}
        self._members = {
            name: Fields(code, Pool, getattr(layout, name).offset)
            if kind is Pool
            else Array(self._address(name), kinds[kind]).load()
            for name, kind in layout._fields_
        }

    def __getattr__(self, name: str) -> Any:
        return self._members[name]

    def count(self, name: str) -> Value:
        """Raises a counter that all threads share, and returns what it held."""
        return Array(self._address(name), I64).take_ticket()

    def _address(self, name: str) -> Value:
        return (self._start + getattr(self._layout, name).offset).address
