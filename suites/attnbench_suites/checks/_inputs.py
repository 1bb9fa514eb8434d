"""The arguments of one call, and how a kernel is called with them."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnbench import Unsupported

Kernel = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of `paged_attention`. `keywords` holds only those that the case needs."""

    q: Tensor  # [batch, width, q_heads, qk_dim]
    k: Tensor  # HND [pages, kv_heads, page, qk_dim] or NHD [pages, page, kv_heads, qk_dim]
    v: Tensor
    page_table: Tensor  # [batch, max_pages] int32
    lengths: Tensor  # [batch] int32
    keywords: Mapping[str, Any]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The positional arguments."""
        return self.q, self.k, self.v, self.page_table, self.lengths

    def call(self, kernel: Kernel) -> Any:
        """Calls the kernel. Raises `Unsupported` where it does not take one of the keywords."""
        require_keywords(kernel, self.keywords)
        try:
            return kernel(*self.tensors, **self.keywords)
        except TypeError as error:  # a wrapper may pass **keywords on to one that lacks them
            refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if refused and refused[1] in self.keywords:
                raise Unsupported(f"it takes no keyword {refused[1]}") from error
            raise


def require_keywords(kernel: Kernel, keywords: Mapping[str, Any]) -> None:
    with contextlib.suppress(ValueError):  # compiled functions may have no signature
        parameters = inspect.signature(kernel).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        for name in keywords:
            if name not in parameters:
                raise Unsupported(f"it takes no keyword {name}")
