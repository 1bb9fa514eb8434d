"""What one layer keeps per token, and how many pages that takes."""

from dataclasses import dataclass

from attnbench_kernels.cache._rows import Storage


@dataclass(frozen=True)
class LayerShape:
    """The keys and values of one attention layer."""

    kv_heads: int
    k_dim: int
    v_dim: int
    window: int | None = None  # keys that a query sees, its own included
    latent: bool = False  # V is the first v_dim values of K's row, as in absorbed MLA

    def __post_init__(self) -> None:
        for name in ("kv_heads", "k_dim", "v_dim", "window"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} is {value}; it must be at least 1")
        if self.latent and self.v_dim > self.k_dim:
            raise ValueError(f"a latent row of {self.k_dim} cannot hold a V of {self.v_dim}")

    @property
    def row_dims(self) -> tuple[int, ...]:
        """The rows stored per token and head."""
        return (self.k_dim,) if self.latent else (self.k_dim, self.v_dim)

    def token_bytes(self, storage: Storage) -> int:
        """What one token takes in this layer."""
        return self.kv_heads * sum(storage.row_bytes(dim) for dim in self.row_dims)

    def pages(self, context: int, chunk: int, page_size: int) -> int:
        """Pages that a sequence needs. The first query of a chunk still sees a whole window."""
        tokens = context if self.window is None else min(context, self.window + chunk - 1)
        return -(-tokens // page_size)
