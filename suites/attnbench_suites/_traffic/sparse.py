"""Prefill and decode batches for block-sparse attention, in MiniMax's geometry."""

from attnbench import InputError, Unsupported
from attnbench_kernels.cache import Storage
from attnbench_suites.checks import Case, Inputs
from attnbench_suites.checks._case import even_lengths

LAYER = "64/4x128"
_PAGE = 128
_MOST_BLOCKS = 128  # in a list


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


def sparse_case(
    phase: str, storage: str, batch: int, context: int, shared: int, top: int, layout: str = "HND"
) -> Case:
    """`shared` percent of the context is a common prefix. In prefill, all the rest are queries."""
    if phase not in ("prefill", "decode"):
        raise InputError(f"phase is {phase!r}; use prefill or decode")
    if storage not in ("bf16", "fp8"):
        refusal = Unsupported if storage in tuple(Storage) else InputError
        raise refusal(f"storage is {storage!r}; the sparse cells take bf16 or fp8")
    if context < 1 or not 1 <= top <= _MOST_BLOCKS:
        raise InputError(f"context must be at least 1, and top 1 to {_MOST_BLOCKS}")
    if not 0 <= shared < 100:
        raise InputError(f"shared is {shared}; use a percentage from 0 to 99")
    prefix = context * shared // 100 // _PAGE * _PAGE
    return Case.of(
        LAYER,
        lengths=even_lengths(batch, context),
        width=1 if phase == "decode" else context - prefix,
        prefix=prefix,
        top=top,
        page=_PAGE,
        storage=storage,
        layout=layout,
    )


def listed_bytes(case: Case, inputs: Inputs) -> int:
    """The K and V that a decode step must read. A block that sequences share counts once."""
    lists = inputs.packed().keywords["blocks"].long()  # [batch, kv_heads, top]
    blocks = sum(
        len(inputs.page_table.gather(1, own.clamp(min=0))[own >= 0].unique())
        for own in lists.unbind(1)
    )
    unfilled = case.kv_heads * sum(-length % case.page for length in case.lengths)
    storage = Storage(case.storage or case.dtype)
    return (blocks * case.page - unfilled) * sum(map(storage.row_bytes, case.row_dims))
