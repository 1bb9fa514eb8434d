"""What does one token cost in ds4's 43 layers of raw and compressed attention, by storage type?

A call is every layer's indexer and attention, over a cache that holds the whole context.
"""

import attnbench
from attnbench_suites import _models
from attnbench_suites._mixed import MixedArms

_STORAGE = ("f16", "f32", "bf16", "fp8", "fp8-b64")


@attnbench.suite(
    context=lambda device: [32768, 1_800_000] if device == "cuda" else [4096],
    storage=lambda device: (
        ["f16", "f32", "fp8", "fp8-b64"] if device == "cuda" else ["f16", "fp8-b64"]
    ),
)
def mixed(context: int, storage: str, device: str) -> attnbench.Comparison:
    if storage not in _STORAGE:
        raise attnbench.InputError(f"storage is {storage!r}; use one of {', '.join(_STORAGE)}")
    if not 0 < context < 2**31:
        raise attnbench.InputError(f"context is {context}; use from 1 to 2,147,483,647 tokens")
    arms = MixedArms(_models.load("ds4"), context, storage, device)
    return arms.compare({name: arms.arm(backend=name) for name in ("fallback", "native")})
