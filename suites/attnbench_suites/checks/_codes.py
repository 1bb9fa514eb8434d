"""Token ids as ±1 vectors, and how strongly to plant them."""

import math

import numpy as np
import torch
from torch import Tensor

# Deviations by which a planted key's score must stand above those of random keys.
_CLEARANCE = 16.0
# Nats by which it must exceed their log-sum-exp: they then carry about 1e-5 of the weight.
_LEAD = 12.0


def codes(count: int, dim: int, device: str | torch.device = "cpu") -> Tensor:
    """[count, dim] f32 codes of ±1, always the same.

    Runs of P ids, P the largest power of two within `dim`, are rows of a Hadamard matrix, and so
    orthogonal over their first P values. Each run has its own random signs.
    """
    period = 1 << dim.bit_length() - 1
    ids = np.arange(count)
    shared = (ids[:, None] % period) & np.arange(dim)
    parity = sum((shared >> bit) & 1 for bit in range(period.bit_length()))
    flips = np.random.default_rng(dim).integers(2, size=(count // period + 1, dim))[ids // period]
    return torch.tensor(1 - 2 * ((parity + flips) % 2), dtype=torch.float32, device=device)


def amplitudes(dim: int, scale: float, keys: int) -> tuple[float, float]:
    """What to multiply a code of `dim` values by, in a query and in a key.

    The planted key then outweighs `keys` keys drawn from N(0, 1). The key's amplitude is a power
    of two, and so exact in every storage type.
    """
    key = 2.0 ** max(math.ceil(math.log2(_CLEARANCE / math.sqrt(dim))), 1)
    return (math.log(max(keys, 1)) + _LEAD) / (scale * key * dim), key


def nearest(outputs: Tensor, codebook: Tensor) -> Tensor:
    """The id whose code is nearest each [..., dim] output; -1 for one that is 0 or not finite."""
    best, ids = (outputs.float() @ codebook.T).max(-1)
    return torch.where(best.isfinite() & (best != 0), ids, -1)
