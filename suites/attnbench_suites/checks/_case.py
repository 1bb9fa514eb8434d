"""Everything that defines one call of a paged attention kernel."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from attnbench import InputError
from attnbench_kernels.cache import Storage
from attnbench_suites._models.shape import Shape, parse_shape

DTYPES = ("f32", "f16", "bf16")
LAYOUTS = ("HND", "NHD")
VIEWS = ("whole", "fused", "padded", "strided")
MOST_SEQUENCES = 2**20


def even_lengths(batch: int, context: int) -> tuple[int, ...]:
    """Checked first, since the tuple of an absurd batch would itself fill the memory."""
    if not 0 < batch <= MOST_SEQUENCES:
        raise InputError(f"batch is {batch:,}; use from 1 to {MOST_SEQUENCES:,} sequences")
    return (context,) * batch


@dataclass(frozen=True, kw_only=True)
class Case(Shape):
    """A layer's shape, a batch, and how its tensors lie in memory.

    Cases that differ only in layout, view, dtype or storage hold the same values, up to rounding.
    """

    lengths: tuple[int, ...]  # keys per sequence, the new tokens included
    width: int = 1
    query_lengths: tuple[int, ...] | None = None
    return_lse: bool = False
    page: int = 16
    layout: str = "HND"
    dtype: str = "bf16"  # of q and the output
    storage: str | None = None  # of K and V: a dtype, "fp8" or "fp8-b64"; None: as q
    # fused: K and V alternate in one pool, and q is a slice of a wider projection.
    # padded: bases and strides are off 16-byte alignment. strided: the last stride is 2.
    view: str = "whole"
    spread: float | None = None  # the scores' deviation; None: 1, or half the soft cap
    offset: float = 0.0  # added to every score
    shuffled: bool = True  # pages lie in random order
    stale: bool = True  # slots that no query sees hold NaN
    garbage: bool = True  # unused table entries are out of range; otherwise they are 0
    spare_columns: int = 0  # table entries past the longest sequence
    first_page: int = 0  # the pool opens with this many pages that nothing touches
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "lengths", tuple(self.lengths))
        if self.storage == self.dtype:
            object.__setattr__(self, "storage", None)
        choices = {"dtype": DTYPES, "layout": LAYOUTS, "view": VIEWS, "storage": tuple(Storage)}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in (*allowed, None):
                raise InputError(f"{name} is {value!r}; use one of {', '.join(allowed)}")
        if not self.lengths or not 0 <= min(self.lengths) <= max(self.lengths) < 2**31:
            raise InputError("a batch needs at least one sequence, each of 0 to 2^31 keys")
        least = {"width": 1, "page": 1, "spare_columns": 0, "first_page": 0, "seed": 0}
        for name, minimum in least.items():
            if not minimum <= getattr(self, name) < 2**32:
                raise InputError(
                    f"{name} must be from {minimum} to 2^32, not {getattr(self, name)}"
                )
        if not math.isfinite(self.offset + (self.spread or 0)):
            raise InputError("spread and offset must be finite")
        if self.query_lengths is not None:
            rows = tuple(self.query_lengths)
            object.__setattr__(self, "query_lengths", rows)
            if len(rows) != self.batch or not 0 <= min(rows) <= max(rows) <= self.width:
                raise InputError("query_lengths must hold a count from 0 to width per sequence")

    @classmethod
    def of(cls, shape: Shape | str, **options: Any) -> "Case":
        """A case of this shape, which may be a label such as `32/8x128+window1024`."""
        layer = parse_shape(shape) if isinstance(shape, str) else shape
        return cls(**{f.name: getattr(layer, f.name) for f in fields(Shape)} | options)

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def bytes(self) -> int:
        """What a kernel must move: each visible KV row once, the queries and the output."""
        storage = Storage(self.storage or self.dtype)
        rows = self._visible_keys * self.kv_heads * sum(map(storage.row_bytes, self.row_dims))
        queries = self.batch * self.width * self.q_heads * (self.qk_dim + self.value_dim)
        return rows + queries * Storage(self.dtype).dtype.itemsize

    @cached_property
    def _rows_in_use(self) -> np.ndarray:
        return np.array(self.query_lengths or [self.width] * self.batch)

    @cached_property
    def _first_visible(self) -> np.ndarray:
        """Per sequence, the first position that any of its queries sees."""
        lengths = np.array(self.lengths)
        reach = self._rows_in_use + self.window - 1 if self.window else lengths
        return np.maximum(lengths - reach, 0)

    @property
    def _visible_keys(self) -> int:
        return sum(self.lengths) - int(self._first_visible.sum())
