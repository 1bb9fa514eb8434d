"""Tile sizes and block counts, by rule from the shape and the device."""

from dataclasses import dataclass, replace

import torch
from triton import cdiv, next_power_of_2

from attnbench_kernels._paged.call import Call


@dataclass(frozen=True, slots=True)
class Device:
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    overlaps: bool  # a kernel can start while its predecessor ends


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int
    blocks: int  # per multiprocessor
    columns: int = 64
    page: int = 0

    def smaller(self) -> "Tiling":
        if self.keys > 16:
            return replace(self, keys=self.keys // 2)
        if self.stages > 1:
            return replace(self, stages=self.stages - 2)
        raise NotImplementedError("this GPU has too little shared memory; use backend='fallback'")


@dataclass(frozen=True, slots=True)
class MergeTiling:
    parts: int
    rows: int
    columns: int
    warps: int = 4


def tiling(call: Call, operand: torch.dtype, device: Device) -> Tiling:
    _, width, q_heads, qk_dim = call.q.shape
    rows = 16 if call.invariant else width * q_heads // call.k.shape[1]
    v_dim = call.v.shape[3]
    most_rows = (
        16 if operand == torch.float32 or call.k.element_size() == 1 else 64 if v_dim <= 256 else 32
    )
    rows = min(max(next_power_of_2(rows), 16), most_rows)
    values = qk_dim + (0 if call.v_is_prefix_of_k else v_dim)
    key_bytes = values * max(call.k.element_size(), operand.itemsize)
    keys = min(128, max(16, next_power_of_2(device.shared_bytes // 3 // key_bytes + 1) // 2))
    if operand == torch.float32:
        return Tiling(rows, max(16, min(keys // 2, 64)), 4, 3, 2)
    if call.k.element_size() == 1 and rows == 16 and values <= 256:
        return Tiling(rows, 32, 1, 5, 8)
    return Tiling(rows, keys // 2 if rows == 64 else keys, 4 if rows * v_dim <= 8192 else 8, 5, 1)


def merge_tiling(parts: int) -> MergeTiling:
    if parts <= 4:
        return MergeTiling(4, 8, 128)
    return MergeTiling(32, 1, 128) if parts <= 32 else MergeTiling(256, 1, 32)


ONE_PASS_KEYS = 256


def slots(call: Call, tiles: Tiling, reach: int, device: Device) -> int:
    batch, width, q_heads, _ = call.q.shape
    kv_heads = call.k.shape[1]
    row_tiles = 1 if call.invariant else cdiv(width * q_heads // kv_heads, tiles.rows)
    fit = max(1, device.multiprocessors * tiles.blocks // (kv_heads * row_tiles))
    if call.invariant:
        return min(fit, 32)
    return 1 if reach <= ONE_PASS_KEYS else min(fit, batch * cdiv(reach, tiles.keys))
