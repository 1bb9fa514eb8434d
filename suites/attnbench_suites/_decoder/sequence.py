"""One sequence's keys and values: a row of a typed paged cache."""

from typing import Any

import torch
from torch import Tensor

from attnbench import InputError
from attnbench_kernels.cache import LayerShape, PagedCache, Rows, append
from attnbench_suites._decoder.weights import Weights

PAGE = 16  # tokens
LAYOUT = "NHD"  # consecutive pages are then one contiguous run, which SDPA and plans read in place
# Tokens. Tables and capacities grow by this step, so that similar requests share a graph and
# the last bucket of a plan lies inside the pool.
CAPACITY_STEP = 256
_MOST_TOKENS = 2**24  # positions are counted in f32

_Pages = tuple[Tensor, Tensor, Tensor, Tensor]  # k, v, page_table, lengths


def rounded_capacity(tokens: int) -> int:
    return -(-tokens // CAPACITY_STEP) * CAPACITY_STEP


def default_chunk(device: torch.device) -> int:
    """Tokens per prefill step: enough to fill the device's matrix units."""
    return 2048 if device.type == "cuda" else 256


def new_cache(weights: Weights, context: int, chunk: int, **options: Any) -> PagedCache:
    """A cache for the model's attention layers. Sliding ones can go back by `chunk` tokens."""
    if context > _MOST_TOKENS:
        raise InputError(f"{context:,} tokens are over the decoder's limit of {_MOST_TOKENS:,}")
    shapes = [block.heads.shape for block in weights.blocks if block.heads]
    return PagedCache(
        [LayerShape(s.kv_heads, s.qk_dim, s.value_dim, s.window, s.shared_kv) for s in shapes],
        context=context,
        page_size=PAGE,
        chunk=chunk,
        dtype=weights.dtype,
        device=weights.device,
        kv_layout=LAYOUT,
        **options,
    )


class CachedSequence:
    """The host decides `length`; lowering it is all that a rollback takes."""

    def __init__(self, cache: PagedCache, row: int = 0) -> None:
        self.cache, self.length, self.capacity = cache, 0, 0
        # What the kernels read. A captured graph sees it change between replays.
        self.lengths = torch.zeros(1, dtype=torch.int32, device=cache.lengths.device)
        self._row = row
        self._tables = [layer.page_table[row : row + 1] for layer in cache.layers]
        self._pages: dict[int | None, list[int]] = {}  # the tables on the host, by ring size

    def reserve(self, tokens: int) -> None:
        """Takes the pages of a whole generation at once, so that no step waits for one."""
        rows = range(len(self.cache.lengths))
        self.cache.reserve([tokens if row == self._row else 0 for row in rows])
        self.capacity = tokens
        by_ring = dict(zip((layer.ring for layer in self.cache.layers), self._tables, strict=True))
        self._pages = {ring: table[0].tolist() for ring, table in by_ring.items()}

    def release(self) -> None:
        self.cache.free(self._row)
        self.length = self.capacity = 0

    def extend(self, tokens: int) -> None:
        assert self.length + tokens <= self.capacity, "reserve pages for every step first"
        self.length += tokens
        self.lengths.fill_(self.length)

    def append(self, layer: int, k: Tensor, v: Tensor | None) -> None:
        """Stores [1, width, kv_heads, dim] as the last tokens."""
        own = self.cache.layers[layer]
        v_pages = None if v is None else own.v
        append(own.k, v_pages, k, v, self._tables[layer], self.lengths, kv_layout=LAYOUT)

    def paged(self, layer: int, reach: int) -> tuple[_Pages, dict[str, Any]]:
        """The layer's arguments to a paged kernel, with a table that covers `reach` tokens."""
        own = self.cache.layers[layer]
        table = self._tables[layer][:, : -(-reach // PAGE)]
        keywords = {"kv_layout": LAYOUT, "k_scale": own.k.scales, "v_scale": own.v.scales}
        return (own.k.values, own.v.values, table, self.lengths), keywords

    def contiguous(self, layer: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """K and V that the last `width` tokens see, as [1, keys, kv_heads, dim].

        They are views where the pages are consecutive and already in `dtype`.
        """
        own = self.cache.layers[layer]
        start = max(0, self.length - width + 1 - own.shape.window) if own.shape.window else 0
        first, stop = start // PAGE, -(-self.length // PAGE)
        pages = self._pages[own.ring][first:stop]
        run = range(pages[0], pages[0] + len(pages))
        index = (
            slice(run.start, run.stop) if pages == list(run) else self._tables[layer][0, first:stop]
        )

        def read(pool: Rows) -> Tensor:
            rows = pool[index].dequantize(dtype).flatten(0, 1)
            return rows[None, start - first * PAGE : self.length - first * PAGE]

        return read(own.k), read(own.v)
