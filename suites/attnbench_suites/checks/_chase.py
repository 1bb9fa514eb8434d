"""The chase: exact token ids from a bare attention kernel.

A link from id a to id b is a cache row whose key is a's code and whose value is b's. A query made
of a's code then returns b's, which is the next query. Every sequence and KV head holds its own
ring of links, on the edges where kernels go wrong, and each of its query heads walks part of it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from attnbench_suites.checks._build import Values, draw, place_queries, store
from attnbench_suites.checks._case import Case
from attnbench_suites.checks._codes import amplitudes, codes, nearest
from attnbench_suites.checks._inputs import Inputs, Kernel
from attnbench_suites.checks._reference import attend

_MOST_LINKS = 16
_MOST_IDS = 32
_DECOY_ID = 0  # never part of a ring
# Keys as multiples of a link's. Neighbouring heads and sequences alternate between 1 and the first.
_NEIGHBOUR, _DECOY = 1.25, 1.5
# The reference must put the right id this far ahead of the next, so rounding cannot change it.
_LEAST_LEAD = 1.5


@dataclass(frozen=True, eq=False)
class Chase:
    """A planted cache, and the ids that a correct kernel reads from it."""

    inputs: Inputs
    _case: Case
    _walks: Tensor  # [steps + 1, batch, q_heads]: the ids visited, -1 where no key is visible
    _positions: np.ndarray  # [steps, batch, q_heads]: where each step's link lies
    _rows: Tensor  # [batch, q_heads]: the query row that each walk uses
    _queries: Tensor  # [ids, qk_dim]
    _codebook: Tensor  # [ids, the dims of V that hold a code]

    @property
    def ids(self) -> list[int]:
        """The right ids: by step, then sequence, then query head."""
        return self._walks[1:, self._walks[0] >= 0].flatten().tolist()

    def run(self, kernel: Kernel) -> list[int]:
        """The ids that this kernel reads, each step's query being made from its last answer."""
        at, steps = self._walks[0], []
        for _ in self._positions:
            q = place_queries(self._case, self._query(at))
            output = replace(self.inputs, q=q).call(kernel)
            at = nearest(self._read(output[0] if self._case.return_lse else output), self._codebook)
            steps.append(at)
        return torch.stack(steps)[:, self._walks[0] >= 0].flatten().tolist()

    def mismatch(self, kernel: Kernel) -> str | None:
        """The first wrong id and where its link lies, in a line, or None where all are right."""
        walkers = (self._walks[0] >= 0).nonzero().tolist()
        for index, (got, right) in enumerate(zip(self.run(kernel), self.ids, strict=True)):
            if got != right:
                step, walker = divmod(index, len(walkers))
                sequence, head = walkers[walker]
                read = {-1: "nothing", _DECOY_ID: "a decoy's id"}.get(got, f"id {got}")
                return (
                    f"sequence {sequence}, row {self._rows[sequence, head]}, head {head} read "
                    f"{read}, where key {self._positions[step, sequence, head]} holds id {right}"
                )
        return None

    def _query(self, ids: Tensor) -> Tensor:
        """The same query in every row: [batch, heads] ids to [batch, width, heads, qk_dim]."""
        return self._queries[ids][:, None].repeat(1, self._case.width, 1, 1)

    def _read(self, output: Tensor) -> Tensor:
        """Each walk's own row, [batch, heads, dims]; `heads` may have the steps folded in."""
        rows = self._rows.repeat_interleave(output.shape[2] // self._rows.shape[1], dim=1)
        picked = output.to(rows.device).take_along_dim(rows[:, None, :, None], dim=1)
        return picked[:, 0, :, : self._codebook.shape[1]]

    def _solved_by_reference(self) -> bool:
        """Asks every step at once, as extra query heads."""
        asked, right = (
            ids.permute(1, 2, 0).flatten(1) for ids in (self._walks[:-1], self._walks[1:])
        )
        q = self._query(asked).to(self.inputs.q.dtype)
        # A sink scales a whole output, and so cannot change which code is nearest.
        inputs = replace(self.inputs, q=q, keywords={**self.inputs.keywords, "sinks": None})
        output = self._read(attend(inputs, torch.float64)[0])
        best, ids = (output.float() @ self._codebook.T).topk(2)
        clear = (ids[..., 0] == right) & (best[..., 0] > _LEAST_LEAD * best[..., 1])
        return bool((clear | (asked < 0)).all())


def chase(case: Case, device: str | torch.device = "cpu") -> Chase | None:
    """Plants a chase in a cache of this case's shape.

    None where there can be none: no query sees a key, the dims are too few for codes, or a soft
    cap is too low for one key to outweigh the rest, so that even the reference loses its way.
    """
    case = replace(case, spread=1.0, offset=0.0)
    value_dims = case.value_dim // 2 if case.shared_kv else case.value_dim
    key_start = value_dims if case.shared_kv else 0
    key_dims = case.qk_dim - key_start
    count = min(_MOST_IDS, 1 << max(min(key_dims, value_dims).bit_length() - 1, 0))
    if count < 4:
        return None
    rings = _Rings.lay(case, count)
    if not rings.sizes.any():
        return None

    key_codes, value_codes = codes(count, key_dims, device), codes(count, value_dims, device)
    query_size, key_size = amplitudes(key_dims, case.score_scale, max(case.lengths))
    key_codes = torch.nn.functional.pad(key_codes, (key_start, 0))
    values = draw(case, device)
    rings.plant(case, values, key_size * key_codes, value_codes)
    walks, positions, rows = rings.walk(case.q_heads // case.kv_heads)
    planted = Chase(
        store(case, values),
        case,
        torch.from_numpy(walks).to(device),
        positions,
        torch.from_numpy(rows).to(device),
        query_size * key_codes,
        value_codes,
    )
    del values
    return planted if planted._solved_by_reference() else None


@dataclass(frozen=True)
class _Rings:
    """A ring for each sequence and KV head: link j leads from ids[j] to ids[(j + 1) % size]."""

    rows: np.ndarray  # [batch, kv_heads]: the query row whose visible range the ring spans
    first: np.ndarray  # [batch, kv_heads]: that range, both ends included
    last: np.ndarray
    sizes: np.ndarray  # [batch, kv_heads]
    positions: np.ndarray  # [batch, kv_heads, links]; those past the size mean nothing
    ids: np.ndarray  # [batch, kv_heads, links]

    @classmethod
    def lay(cls, case: Case, id_count: int) -> "_Rings":
        random = np.random.default_rng(case.seed)
        in_use = case._rows_in_use[:, None]
        turn = np.arange(case.batch)[:, None] + np.arange(case.kv_heads)
        rows = -turn % np.maximum(in_use, 1)  # the first row, then the last, then backwards
        last = np.where(in_use > 0, np.array(case.lengths)[:, None] - in_use + rows, -1)
        first = np.maximum(last - (case.window or 2**32) + 1, 0)

        links = min(_MOST_LINKS, id_count - 1)
        spots = _edges(first, last, case.page, random)[..., :links]
        spots = np.sort(spots.clip(first[..., None], last[..., None]), axis=-1)
        repeated = np.diff(spots, axis=-1, prepend=-1) <= 0
        positions = np.take_along_axis(spots, repeated.argsort(axis=-1, kind="stable"), axis=-1)
        ids = 1 + random.random((*rows.shape, id_count - 1)).argsort(axis=-1)[..., :links]
        return cls(rows, first, last, (~repeated).sum(-1) * (last >= 0), positions, ids)

    def plant(self, case: Case, values: Values, key_codes: Tensor, value_codes: Tensor) -> None:
        def write(
            where: tuple, position: np.ndarray, key: np.ndarray, value: np.ndarray, size: np.ndarray
        ) -> None:
            sequence, head = where
            page = values.pages.table[sequence, position // case.page]
            slot = tuple(torch.from_numpy(part) for part in (page, position % case.page, head))
            values.k[slot] = key_codes[key] * key_codes.new_tensor(size)[:, None]
            if not case.shared_kv:
                values.v[slot] = 0.0
            values.v[..., : value_codes.shape[1]][slot] = value_codes[value]

        sequence, head, link = np.nonzero(np.arange(self.ids.shape[-1]) < self.sizes[..., None])
        ring = sequence, head
        following = self.ids[sequence, head, (link + 1) % self.sizes[ring]]
        strength = np.where((sequence + head) % 2, _NEIGHBOUR, 1.0)
        write(ring, self.positions[*ring, link], self.ids[*ring, link], following, strength)

        slots = -(-np.array(case.lengths)[:, None] // case.page) * case.page
        for outside in (self.first - 1, self.last + 1):
            sequence, head = np.nonzero((self.sizes > 0) & (outside >= 0) & (outside < slots))
            ring = sequence, head
            decoy, strength = np.full(len(head), _DECOY_ID), np.full(len(head), _DECOY)
            write(ring, outside[ring], self.ids[*ring, 0], decoy, strength)

    def walk(self, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per query head: the ids visited, the links' positions and the row. All links are met."""
        steps = max(-(-int(self.sizes.max()) // group), 2)
        sizes, ids, positions, rows = (
            np.repeat(part, group, axis=1)
            for part in (self.sizes, self.ids, self.positions, self.rows)
        )
        start = np.arange(sizes.shape[1]) % group * steps
        links = (start[:, None] + np.arange(steps + 1)) % np.maximum(sizes, 1)[..., None]
        walks = np.where(sizes[..., None] > 0, np.take_along_axis(ids, links, axis=-1), -1)
        met = np.take_along_axis(positions, links[..., :-1], axis=-1)
        return walks.transpose(2, 0, 1), met.transpose(2, 0, 1), rows


def _edges(
    first: np.ndarray, last: np.ndarray, page: int, random: np.random.Generator
) -> np.ndarray:
    """Positions worth a link, the most telling first; some may fall outside the range."""
    span = np.maximum(last - first + 1, 1)

    def both_sides(edge: np.ndarray) -> list[np.ndarray]:
        return [edge, edge - 1]

    # A kernel's splits are unknown, but they fall on round numbers or on even shares of the range.
    def round_edge(step: np.ndarray | int) -> list[np.ndarray]:
        return both_sides((first + random.integers(span)) // step * step)

    share = 2 ** random.integers(1, 6, span.shape)
    spots = [
        last,
        first,
        *both_sides(last // page * page),
        *both_sides((first // page + 1) * page),
        *both_sides(first + -(-span // share) * random.integers(1, share)),
        *round_edge(128),
        *round_edge(1024),
        *round_edge(2 ** random.integers(3, 14, span.shape)),
        last - 1,
        first + random.integers(span),
    ]
    return np.stack(spots, axis=-1)
