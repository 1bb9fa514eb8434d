"""The chase for mixed attention: each layer holds a ring of links, and each head walks part of it.

A row is both key and value, so a link has its value's code in the first half and its key's in the
second. Links lie on the edges of the window and of the visible compressed rows. Stronger decoys lie
just outside both, and in a visible row that the indexer must pass over.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench_kernels.cache import Rows
from attnbench_suites._mixed.stack import INDEX_RANGE, Stack
from attnbench_suites.checks._codes import amplitudes, codes, nearest

_IDS = 32
_STEPS = 2
_DECOY_ID, _DECOY_STRENGTH = 0, 1.5


@dataclass(frozen=True, eq=False)
class Chase:
    _walks: Tensor  # [steps + 1, layers, heads]: the ids visited
    _codes: Tensor  # [ids, dim / 2]
    _queries: Tensor  # [ids, dim]

    @property
    def ids(self) -> list[int]:
        return self._walks[1:].flatten().tolist()

    def run(self, step: Callable[[Tensor], Tensor]) -> list[int]:
        """The ids that this step reads, each query being made from its last answer."""
        at, ids = self._walks[0], []
        for _ in range(_STEPS):
            out = step(self._queries[at][:, None, None])
            at = nearest(out[:, 0, 0, :, : self._codes.shape[1]], self._codes)
            ids += at.flatten().tolist()
        return ids


def plant(stack: Stack, draw: random.Random) -> Chase:
    """Writes links and decoys into every layer of the stack's cache."""
    heads, dim = stack.q.shape[3:]
    book = codes(_IDS, dim // 2, stack.q.device)
    query_size, key_size = amplitudes(dim // 2, dim**-0.5, stack.context)
    walks = []
    for layer in range(len(stack.q)):
        seen, unseen = _raw_spots(stack, layer, draw)
        if stack.cache.layers[layer].ratio:
            more_seen, more_unseen = _compressed_spots(stack, layer, draw)
            seen, unseen = seen + more_seen, unseen + more_unseen
        ring = draw.sample(range(1, _IDS), len(seen))
        for (rows, row), key, value in zip(seen, ring, ring[1:] + ring[:1], strict=True):
            rows[0, row] = torch.cat([book[value], key_size * book[key]])
        for rows, row in unseen:
            key_code = _DECOY_STRENGTH * key_size * book[draw.choice(ring)]
            rows[0, row] = torch.cat([book[_DECOY_ID], key_code])
        walks.append([[ring[(h + s) % len(ring)] for h in range(heads)] for s in range(_STEPS + 1)])
    queries = torch.cat([torch.zeros_like(book), query_size * book], 1).to(stack.q.dtype)
    return Chase(torch.tensor(walks, device=book.device).transpose(0, 1), book, queries)


_Spots = list[tuple[Rows, int]]


def _raw_spots(stack: Stack, layer: int, draw: random.Random) -> tuple[_Spots, _Spots]:
    """Rows that the last token sees, and rows that it must not."""
    raw = stack.cache.layers[layer].raw
    ring, last = raw.values.shape[1], stack.context - 1
    first = max(0, last - stack.cache.window + 1)
    seen = dict.fromkeys([last, first, draw.randint(first, last)])
    return [(raw, j % ring) for j in seen], [(raw, j % ring) for j in (first - 1, last + 1)]


def _compressed_spots(stack: Stack, layer: int, draw: random.Random) -> tuple[_Spots, _Spots]:
    """The same for compressed rows. Index rows are rewritten so that the links are chosen."""
    rows, search = stack.cache.layers[layer], stack.searches[layer]
    assert rows.ratio and rows.compressed
    visible = stack.context // rows.ratio
    spots = [visible - 1, 0, *draw.sample(range(visible), min(visible, 3))]
    seen = list(dict.fromkeys(spots)) if visible else []
    unseen = [visible]
    if search and rows.index:
        favourite = INDEX_RANGE * (search.weights[0].float() @ search.q[0, 0].float()).sign()
        rows.index[0, seen + unseen] = favourite.expand(len(seen) + 1, -1)
        if visible > search.top:
            unseen.append(next(row for row in range(visible) if row not in seen))
            rows.index[0, unseen[-1]] = torch.zeros_like(favourite[0])
    return [(rows.compressed, j) for j in seen], [(rows.compressed, j) for j in unseen]
