"""One call of block-sparse attention, and its inputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import attnbench

_STORAGE = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
_CHOICES = {"phase": ("prefill", "decode"), "storage": tuple(_STORAGE), "layout": ("HND", "NHD")}
_DRAWN = 2**26  # values drawn at a time, so that an fp8 pool needs no wider copy


def default_cells(device: str) -> list[dict[str, str | int]]:
    """Prefill in bf16 and fp8, and fp8 decode over a shared prefix."""
    prefill = {"batch": 1, "context": 32768, "shared": 0, "top": 16}
    decode = {"batch": 256, "context": 32768, "shared": 50, "top": 16}
    if device == "cpu":
        prefill |= {"context": 512, "top": 2}
        decode |= {"batch": 4, "context": 4096}
    return [
        {"phase": "prefill", "storage": "bf16", **prefill},
        {"phase": "prefill", "storage": "fp8", **prefill},
        {"phase": "decode", "storage": "fp8", **decode},
    ]


class Inputs(NamedTuple):
    """The positional arguments of `sparse_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    page_table: Tensor
    lengths: Tensor
    blocks: Tensor


@dataclass(frozen=True, kw_only=True)
class SparseCase:
    """MiniMax's geometry by default. Each token lists its own block and random earlier ones."""

    phase: str  # "prefill": every token after the prefix is a query. "decode": the last one is
    context: int
    batch: int = 1
    shared: int = 0  # percent of the context that is a prefix, whose pages all sequences share
    top: int = 16
    storage: str = "bf16"  # or "fp8", a plain e4m3 cast; queries are bf16
    layout: str = "HND"
    q_heads: int = 64
    kv_heads: int = 4
    dim: int = 128
    page: int = 128

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise attnbench.InputError(f"{name} is {value!r}; use {' or '.join(allowed)}")
        if min(self.batch, self.context) < 1 or not 1 <= self.top <= 128:
            raise attnbench.InputError("batch and context must be at least 1, and top 1 to 128")
        if not 0 <= self.shared < 100:
            raise attnbench.InputError(f"shared is {self.shared}; use a percentage from 0 to 99")

    @property
    def prefix(self) -> int:
        """The shared tokens: whole pages."""
        return self.context * self.shared // 100 // self.page * self.page

    @property
    def width(self) -> int:
        return 1 if self.phase == "decode" else self.context - self.prefix

    @property
    def listed_bytes(self) -> int:
        """K and V in the blocks that one token of each sequence lists, shared or not."""
        return self.batch * min(self.top, self._max_pages) * self._page_bytes

    @property
    def flops(self) -> int:
        last = torch.arange(self.context - self.width, self.context)
        keys = (last // self.page).clamp(max=self.top - 1) * self.page + last % self.page + 1
        return 4 * self.dim * self.q_heads * self.batch * int(keys.sum())

    @property
    def memory(self) -> int:
        """Roughly what the inputs, a few outputs and the kernels' scratch take."""
        queries = self.batch * self.width * self.q_heads * self.dim * 2
        return self._pages * self._page_bytes + 6 * queries + min(32 * queries, 2**31)

    def build(self, device: str, seed: int) -> Inputs:
        """Shuffled pages, with NaN past each length. Both layouts hold the same values."""
        random = torch.Generator(device).manual_seed(seed)
        shared = self.prefix // self.page
        order = torch.randperm(self._pages, generator=random, device=device, dtype=torch.int32)
        own = order[shared:].view(self.batch, -1)
        table = torch.cat([order[:shared].expand(self.batch, -1), own], 1)
        k, v = (self._pool(table, random) for _ in "kv")
        q = torch.empty(
            self.batch, self.width, self.q_heads, self.dim, dtype=torch.bfloat16, device=device
        ).normal_(generator=random)
        lengths = table.new_full((self.batch,), self.context)
        return Inputs(q, k, v, table, lengths, self._blocks(random))

    def as_hnd(self, pool: Tensor) -> Tensor:
        return pool if self.layout == "HND" else pool.transpose(1, 2)

    def _pool(self, table: Tensor, random: torch.Generator) -> Tensor:
        middle = (self.kv_heads, self.page) if self.layout == "HND" else (self.page, self.kv_heads)
        pool = table.new_empty((self._pages, *middle, self.dim), dtype=_STORAGE[self.storage])
        for pages in self.as_hnd(pool).split(max(1, _DRAWN // pool[0].numel())):
            values = table.new_empty(pages.shape, dtype=torch.bfloat16)
            pages.copy_(values.normal_(generator=random))
        stale = slice((self.context - 1) % self.page + 1, None)
        self.as_hnd(pool).view(torch.uint8)[table[:, -1], :, stale] = 0xFF  # NaN in both types
        return pool

    def _blocks(self, random: torch.Generator) -> Tensor:
        """In no order, the padding included."""
        device, lists = random.device, []
        block = torch.arange(max(self._max_pages, self.top), device=device)
        rows = torch.arange(self.context - self.width, self.context, device=device)
        for part in rows.split(max(1, _DRAWN // (self.batch * self.kv_heads * len(block)))):
            own = part[:, None, None] // self.page
            shape = (self.batch, len(part), self.kv_heads, len(block))
            score = torch.rand(shape, generator=random, device=device)
            best = score.masked_fill_(block > own, -1).masked_fill_(block == own, 2).topk(self.top)
            shuffle = torch.rand(best.values.shape, generator=random, device=device).argsort()
            lists.append(best.indices.masked_fill_(best.values < 0, -1).gather(3, shuffle).int())
        return torch.cat(lists, 1)

    @property
    def _max_pages(self) -> int:
        return -(-self.context // self.page)

    @property
    def _pages(self) -> int:
        shared = self.prefix // self.page
        return shared + self.batch * (self._max_pages - shared)

    @property
    def _page_bytes(self) -> int:
        return 2 * self.kv_heads * self.page * self.dim * _STORAGE[self.storage].itemsize
