"""Binds a call's kernels once, so that repeating the call costs little host time."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from attnbench_kernels._counters import taken
from attnbench_kernels._paged.call import Call, Result
from attnbench_kernels._paged.gpu.tuning import Device
from attnbench_kernels._paged.gpu.work import Kernel, describe
from attnbench_kernels._paged.plan import paged_plan


class Launch:
    """Serves all calls with the same shapes, strides, types and options. It holds no tensor."""

    def __init__(self, call: Call) -> None:
        self._index = call.q.get_device()
        device = _device(self._index)
        with torch.cuda.device(self._index):
            work = describe(call, device)
            while _compiled(work.attend, device).metadata.shared > device.shared_bytes:
                work = describe(call, device, work.tiling.smaller())
            self._attend = _bound(work.attend, device)
            self._merge = _bound(work.merge, device) if work.merge else None
        self._out = _dense((*call.q.shape[:3], call.v.shape[3]), call.q.dtype)
        self._lse = _dense(call.q.shape[:3], torch.float32) if call.return_lse else None
        self._parts = _dense((work.part_floats,), torch.float32)
        self._planned = work.planned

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
        out = _empty_strided_cuda(*self._out)
        lse, lse_at, parts_at = None, 0, 0
        if self._lse:
            lse = _empty_strided_cuda(*self._lse)
            lse_at = lse.data_ptr()
        if self._merge:
            parts = _empty_strided_cuda(*self._parts)
            parts_at = parts.data_ptr()
        stream, out_at = torch._C._cuda_getCurrentRawStream(self._index), out.data_ptr()
        self._attend(
            stream, q, k, v, out_at, parts_at, table, lengths, used, sinks, k_scale, v_scale,
            ends, lse_at,
        )  # fmt: skip
        if self._merge:
            self._merge(stream, out_at, parts_at, lengths, sinks, ends, lse_at)
        taken["paged.triton"] += 1
        return out, lse


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """Arguments for the allocator of compiled code, which takes a third of torch.empty's time."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(shape), strides, dtype


@cache
def _device(index: int) -> Device:
    found: Any = torch.cuda.get_device_properties(index)
    return Device(
        found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9
    )


def _compiled(kernel: Kernel, device: Device) -> Any:
    return kernel.source.warmup(
        *kernel.pointers,
        *kernel.constants,
        grid=kernel.grid,
        num_warps=kernel.warps,
        launch_pdl=device.overlaps,
    )


def _bound(kernel: Kernel, device: Device) -> Callable[..., None]:
    """A launcher of a stream and addresses, which skips Triton's inspection of each argument."""
    compiled = _compiled(kernel, device)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    (x, y), constants = kernel.grid, kernel.constants
    return lambda stream, *addresses: run(
        x, y, 1, stream, function, metadata, None, None, None, *addresses, *constants
    )
