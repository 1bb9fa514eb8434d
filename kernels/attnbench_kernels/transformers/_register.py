"""Enters the backend in transformers' registries."""

from .. import _switches
from ..plans import PlanCache


def register(
    name: str = "attnbench", *, native: bool | None = None, plans: PlanCache | None = None
) -> PlanCache:
    """Make `attn_implementation=name` available, and return the plan cache that it will use.

    With `native` (by default ATTNBENCH_NATIVE, read now) decode steps use kernels that need no
    plan; without it they use the plans. Registering a name again replaces its settings.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "transformers is missing or too old; pip install 'attnbench[transformers]'"
        ) from error
    from ._attention import Attention
    from ._masks import make_mask

    plans = PlanCache() if plans is None else plans
    switch = _switches.native()
    attention = Attention(switch if native is None else native, plans, None if switch else "native")
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, make_mask)
    return plans
