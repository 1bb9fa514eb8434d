"""Works out a call's launches once, so that repeating them costs little host time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnbench_kernels._counters import taken
from attnbench_kernels._paged.call import SCALE_BLOCK, Call, Result
from attnbench_kernels._paged.gpu import schedule, softmax, tuning
from attnbench_kernels._paged.gpu.attend import paged_attend
from attnbench_kernels._paged.gpu.merge import paged_merge
from attnbench_kernels._paged.plan import paged_plan
from attnbench_kernels._paged.strides import steps

_OPERANDS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_INTERPRETED = triton.knobs.runtime.interpret


@dataclass(frozen=True, slots=True)
class _Kernel:
    source: Any
    grid: tuple[int, int]
    pointers: tuple[torch.dtype, ...]  # the types of the leading arguments
    constants: tuple[Any, ...]  # the arguments that follow them
    options: dict[str, Any]

    def compiled(self) -> Any:
        return self.source.warmup(*self.pointers, *self.constants, grid=self.grid, **self.options)

    def bound(self) -> Callable[..., None]:
        """A launcher that takes a stream and addresses, skipping Triton's look at each argument."""
        kernel = self.compiled()
        run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
        (x, y), constants = self.grid, self.constants
        return lambda stream, *addresses: run(
            x, y, 1, stream, function, metadata, None, None, None, *addresses, *constants
        )


@dataclass(frozen=True, slots=True)
class _Work:
    first: _Kernel
    merge: _Kernel | None
    part_floats: int
    planned: bool
    tiles: tuning.Tiling


class Launch:
    """The kernels for all calls with the same shapes, strides, types and options."""

    def __init__(self, call: Call) -> None:
        self._device = call.q.device
        self._index = call.q.get_device()
        with torch.cuda.device(self._index):
            device = _device(self._index)
            work = describe(call, device)
            while work.first.compiled().metadata.shared > device.shared_bytes:
                work = describe(call, device, work.tiles.smaller())
            self._first = work.first.bound()
            self._merge = work.merge and work.merge.bound()
        self._shape = (*call.q.shape[:3], call.v.shape[3])
        self._dtype, self._return_lse = call.q.dtype, call.return_lse
        self._part_floats, self._planned = work.part_floats, work.planned

    def __call__(self, addresses: Sequence[int], lengths_tensor: Tensor) -> Result:
        """Takes the addresses of `Call.tensors`, with 0 for each that is absent."""
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(addresses, lengths_tensor)
        q, k, v, table, lengths, used, sinks, k_scale, v_scale, ends = addresses
        if not self._planned:
            ends = 0
        elif not ends:
            plan = paged_plan(lengths_tensor)
            ends = plan._ends.data_ptr()
        out = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        lse, lse_at, parts_at = None, 0, 0
        if self._return_lse:
            lse = torch.empty(self._shape[:3], dtype=torch.float32, device=self._device)
            lse_at = lse.data_ptr()
        if self._merge:
            parts = torch.empty(self._part_floats, dtype=torch.float32, device=self._device)
            parts_at = parts.data_ptr()
        stream, out_at = torch._C._cuda_getCurrentRawStream(self._index), out.data_ptr()
        self._first(
            stream, q, k, v, out_at, parts_at, table, lengths, used, sinks, k_scale, v_scale,
            ends, lse_at,
        )  # fmt: skip
        if self._merge:
            self._merge(stream, out_at, parts_at, lengths, sinks, ends, lse_at)
        taken["paged.triton"] += 1
        return out, lse


def interpret(call: Call, device: tuning.Device) -> Result:
    """Runs the same launches in Triton's interpreter, to check the kernels without a GPU."""
    work = describe(call, device)
    absent = torch.empty(0)
    q, k, v, table, lengths, used, sinks, k_scale, v_scale, ends = call.tensors
    ends = None if not work.planned else paged_plan(call.lengths)._ends if ends is None else ends
    out = call.q.new_full((*call.q.shape[:3], call.v.shape[3]), torch.nan)
    lse = torch.full(out.shape[:3], torch.nan) if call.return_lse else None
    parts = torch.full((work.part_floats,), torch.nan)
    first = (q, k, v, out, parts, table, lengths, used, sinks, k_scale, v_scale, ends, lse)
    for kernel, tensors in (
        (work.first, first),
        (work.merge, (out, parts, lengths, sinks, ends, lse)),
    ):
        if kernel:
            typed = [
                triton.reinterpret(t, getattr(tl, str(dtype)[6:]))
                if isinstance(t, Tensor) and t.dtype != dtype
                else t
                if isinstance(t, Tensor)
                else absent.to(dtype)
                for t, dtype in zip(tensors, kernel.pointers, strict=True)
            ]
            kernel.source[kernel.grid](*typed, *kernel.constants)
    return out, lse


@cache
def _device(index: int) -> tuning.Device:
    found = torch.cuda.get_device_properties(index)
    return tuning.Device(
        found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9
    )


def _chunks(dim: int, columns: int, call: Call) -> tuple[tuple[int, int], ...]:
    least = 32 if call.k.element_size() == 1 else 16
    most = SCALE_BLOCK if call.block_scaled else columns
    return tuple(
        (start, min(most, max(least, triton.next_power_of_2(dim - start))))
        for start in range(0, dim, most)
    )


def _operand(call: Call) -> torch.dtype:
    q, k = call.q.dtype, call.k.dtype
    if (
        q == torch.float32
        or k == torch.float32
        or (k == torch.bfloat16 and (q != k or _INTERPRETED))
    ):
        return torch.float32
    return torch.bfloat16 if k == torch.bfloat16 else torch.float16


def _scales(scale: Tensor | float, call: Call) -> tuple[torch.dtype, list[int]]:
    if not (isinstance(scale, Tensor) and call.block_scaled):
        return torch.float32, [0] * 4
    *outer, last = steps(scale)
    if last == 1 and not any(n % 2 for n in (*outer, scale.shape[3], scale.data_ptr() // 2)):
        return torch.int32, [step // 2 for step in outer] + [0]
    return torch.float16, [*outer, last]


def wide(x: Tensor) -> list[int]:
    return [step * x.element_size() // 16 for step in steps(x)[:3]]


def number(s: Tensor | float) -> float:
    return 1.0 if isinstance(s, Tensor) else float(s)


def describe(call: Call, device: tuning.Device, tiles: tuning.Tiling | None = None) -> _Work:
    batch, width, q_heads, qk_dim = call.q.shape
    _, kv_heads, page_size, v_dim = call.v.shape
    group, rows = q_heads // kv_heads, width * q_heads
    window = min(call.window or call.capacity, call.capacity)
    reach = min(call.capacity, window + width - 1)
    operand = _operand(call)
    tiles = tiles or tuning.tiling(call, operand, device)
    row_tiles = triton.cdiv(width * group, tiles.rows)
    slots = tuning.slots(call, tiles, reach, device)
    large = batch > schedule.SCAN.value
    if call.invariant or batch == 1 or slots == 1:
        lanes, slots = slots, slots * batch
    elif large and reach < call.capacity:
        lanes, slots = 1, batch
    else:
        lanes = 0
    planned = not lanes and reach == call.capacity and (large or call.plan is not None)
    part_rows = 0 if lanes == 1 else (slots if lanes else 2 * slots) * rows

    v_in_k = call.v_is_prefix_of_k
    k_chunks = _chunks(qk_dim, tiles.columns, call)
    v_chunks = (
        tuple(c for c in k_chunks if c[0] < v_dim)
        if v_in_k
        else _chunks(v_dim, tiles.columns, call)
    )
    ks_type, ks_strides = _scales(call.k_scale, call)
    vs_type, vs_strides = _scales(call.v_scale, call)
    stored = torch.int16 if call.k.element_size() == 1 else call.k.dtype
    sink_type = torch.float32 if call.sinks is None else call.sinks.dtype
    i32, f32 = torch.int32, torch.float32
    shift = (page_size - 1).bit_length()
    magic = triton.cdiv(2 ** (31 + shift), page_size) - 2**32

    log2e = softmax.LOG2_E.value
    pools = [wide(call.k), wide(call.v), ks_strides, vs_strides]
    far = any(len(call.k) * page + page_size * slot >= 2**32 for page, _, slot, *_ in pools)
    first = _Kernel(
        paged_attend,
        (slots * kv_heads * row_tiles, 1),
        (call.q.dtype, stored, stored, call.q.dtype, f32, i32, i32, i32, sink_type, ks_type, vs_type, i32, f32),
        (
            *wide(call.q), call.page_table.stride(0), *wide(call.k), *wide(call.v),
            *ks_strides, *vs_strides,
            batch, width, kv_heads, group, call.capacity, window, reach,
            page_size, magic, shift, slots, lanes, part_rows, row_tiles,
            call.scale * number(call.k_scale) * log2e, (call.softcap or 1.0) * log2e,
            number(call.v_scale), 0, 0,
            qk_dim, v_dim, k_chunks, v_chunks, v_in_k, _OPERANDS[operand], call.block_scaled,
            call.softcap is not None, tiles.rows, tiles.keys, tiles.stages, device.overlaps, tiles.page, tl.int64 if far else tl.uint32,
        ),
        {"num_warps": tiles.warps, "launch_pdl": device.overlaps},
    )  # fmt: skip
    if lanes == 1:
        return _Work(first, None, 0, planned, tiles)
    join = tuning.merge_tiling(lanes or triton.cdiv(slots, batch) + 1)
    entries = batch if lanes or batch <= slots else slots - 1
    merge = _Kernel(
        paged_merge,
        (entries * triton.cdiv(rows, join.rows), triton.cdiv(v_dim, join.columns)),
        (call.q.dtype, f32, i32, sink_type, i32, f32),
        (
            batch, rows, q_heads, v_dim // 8, call.capacity, reach, slots, lanes, part_rows,
            join.parts, join.rows, join.columns, device.overlaps,
        ),
        {"num_warps": join.warps, "launch_pdl": device.overlaps},
    )  # fmt: skip
    return _Work(first, merge, part_rows * (v_dim + 1), planned, tiles)
