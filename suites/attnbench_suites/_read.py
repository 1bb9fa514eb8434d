"""An arm that only reads so many bytes of GPU memory: the limit for a memory-bound kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import attnbench

_WORDS = 4096  # of 4 bytes, per program: eight 16-byte loads in flight per thread


@triton.jit
def _read(words: tl.tensor, sums: tl.tensor, count: tl.tensor, WORDS: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + at, at < count, other=0)))


def _read_all(words: Tensor) -> None:
    sums = words.new_empty(triton.cdiv(len(words), _WORDS))  # written, so that no load is dropped
    _read[(len(sums),)](words, sums, len(words), WORDS=_WORDS)


def read_arm(nbytes: int, device: str) -> attnbench.Lazy:
    def build() -> attnbench.Call:
        attnbench.require_memory(nbytes, device)
        words = torch.empty(nbytes // 4, dtype=torch.int32, device=device).random_()
        return attnbench.Call(_read_all, (words,), bytes=nbytes)

    return attnbench.Lazy(build)
