"""The chase for block-sparse attention: a ring of links through every block that a token lists.

Some (sequence, row, KV head) triples each get a ring with ids of its own, so rings can meet in
shared pages. Stronger decoys lie just after the query, in an unlisted block and in the next head.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench_suites._sparse.case import Inputs, SparseCase
from attnbench_suites.checks._codes import amplitudes, codes, nearest

_RINGS = 16
_DECOY_ID, _DECOY_STRENGTH = 0, 1.5

_Slot = tuple[int, int, int]  # page, KV head, key within the page


@dataclass(frozen=True, eq=False)
class Chase:
    _inputs: Inputs
    _walkers: tuple[Tensor, Tensor, Tensor]  # each one's sequence, row and query head
    _walks: Tensor  # [steps + 1, walkers]: the ids visited
    _codes: Tensor
    _amplitude: float

    @property
    def ids(self) -> list[int]:
        return self._walks[1:].flatten().tolist()

    def run(self, kernel: Callable[..., Tensor]) -> list[int]:
        """The ids that this kernel reads, each step's query being made from its last answer."""
        q, at, ids = self._inputs.q.clone(), self._walks[0], []
        for _ in self._walks[1:]:
            q[self._walkers] = (self._amplitude * self._codes[at]).to(q.dtype)
            at = nearest(kernel(q, *self._inputs[1:])[self._walkers], self._codes)
            ids += at.tolist()
        return ids


def plant(case: SparseCase, inputs: Inputs, seed: int) -> Chase:
    """Writes links and decoys into the cache of `inputs`."""
    draw = random.Random(seed)
    group = case.q_heads // case.kv_heads
    steps = max(2, -(-(case.top + 1) // group))
    links: dict[_Slot, tuple[int, int, float]] = {}  # key id, value id, strength
    decoys: dict[_Slot, tuple[int, int, float]] = {}
    walkers, walks = [], []
    for sequence, row, head in _owners(case, draw):
        listed = inputs.blocks[sequence, row, head].tolist()
        table = inputs.page_table[sequence].tolist()
        seen, unseen = _slots(case, table, listed, case.context - case.width + row, head, draw)
        if not (seen := [slot for slot in seen if slot not in links]):
            continue
        ring = [1 + len(links) + link for link in range(len(seen))]
        for link, slot in enumerate(seen):
            links[slot] = (ring[link], ring[(link + 1) % len(ring)], 1.0)
        decoys |= {slot: (draw.choice(ring), _DECOY_ID, _DECOY_STRENGTH) for slot in unseen}
        for member in range(group):
            walkers.append((sequence, row, head * group + member))
            walks.append([ring[(member * steps + step) % len(ring)] for step in range(steps + 1)])

    device, planted = inputs.q.device, decoys | links
    book = codes(1 + len(links), case.dim, device)
    query_size, key_size = amplitudes(case.dim, case.dim**-0.5, case.top * case.page)
    where = torch.tensor(list(planted), device=device).unbind(1)
    key, value, strength = torch.tensor(list(planted.values()), device=device).unbind(1)
    keys = book[key.long()] * key_size * strength[:, None]
    for pool, rows in (inputs.k, keys), (inputs.v, book[value.long()]):
        case.as_hnd(pool).view(torch.uint8)[where] = rows.to(pool.dtype).view(torch.uint8)
    sequences, rows, heads = torch.tensor(walkers, device=device).unbind(1)
    visited = torch.tensor(walks, device=device).T
    return Chase(inputs, (sequences, rows, heads), visited, book, query_size)


def _owners(case: SparseCase, draw: random.Random) -> list[tuple[int, int, int]]:
    """Sequences, rows and KV heads: the ends, the edges of a block, and random ones."""
    edge = draw.randrange(case.context - case.width, case.context) // case.page * case.page
    first = max(0, edge - (case.context - case.width))
    rows = [case.width - 1, 0, first, max(0, first - 1)]
    sequences = [case.batch - 1, 0]
    owners = (
        (
            sequences[n] if n < len(sequences) else draw.randrange(case.batch),
            rows[n] if n < len(rows) else draw.randrange(case.width),
            n % case.kv_heads,
        )
        for n in range(_RINGS)
    )
    return list(dict.fromkeys(owners))


def _slots(
    case: SparseCase, table: list[int], listed: list[int], last: int, head: int, draw: random.Random
) -> tuple[list[_Slot], list[_Slot]]:
    """Where the query at `last` must find links, and where it must not find decoys."""
    page, own = case.page, last // case.page
    earlier = [block for block in listed if 0 <= block < own]
    offsets = (0, page - 1, page // 2, page // 2 - 1)
    seen = [last, own * page, *(block * page + draw.choice(offsets) for block in earlier)]
    unseen = [(last + 1, head)] if last + 1 < len(table) * page else []
    if unlisted := sorted(set(range(own)) - set(listed)):
        unseen += [(block * page + draw.randrange(page), head) for block in unlisted[::-1][:2]]
        unseen.append((unlisted[0] * page, head))
    if case.kv_heads > 1:
        unseen.append((draw.randint(own * page, last), (head + 1) % case.kv_heads))
    return (
        [(table[key // page], head, key % page) for key in dict.fromkeys(seen)],
        [(table[key // page], other, key % page) for key, other in unseen],
    )
