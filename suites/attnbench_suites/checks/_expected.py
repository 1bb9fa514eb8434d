"""The tensor check, for attention."""

from dataclasses import replace
from typing import Any

import torch

from attnbench import Expected
from attnbench_suites.checks._inputs import Inputs
from attnbench_suites.checks._reference import attend


class _RowByRow(Expected):
    """Judges each query row at its own size.

    An output shrinks with the root of its context, so in a ragged batch the rounding of the short
    sequences would otherwise hide any fault in the long ones.
    """

    def mismatch(self, output: Any) -> str | None:
        if not isinstance(output, torch.Tensor) or output.shape != self.exact.shape:
            return super().mismatch(output)
        size = self.exact.square().mean((2, 3), keepdim=True).sqrt()
        weight = torch.where(size > 0, 2 ** -size.log2().round(), 1.0).clamp(max=2**14)  # exact
        plain = (self.plain * weight).to(self.plain.dtype)
        scaled = Expected(self.exact * weight, plain, terms=self.terms)
        if found := scaled.mismatch(output.to(weight.device) * weight):
            return super().mismatch(output) or f"{found}, relative to the size of the row"
        return None


def expected(inputs: Inputs) -> Expected | tuple[Expected, Expected]:
    """What the output must come close to; a pair where the inputs ask for the log-sum-exp."""
    exact, exact_lse = attend(inputs, torch.float64)
    plain, plain_lse = attend(inputs, inputs.q.dtype)
    keys = min(int(inputs.lengths.max()), inputs.keywords.get("window") or 2**31)
    output = _RowByRow(exact, plain, terms=keys)
    if not inputs.keywords.get("return_lse"):
        return output
    lse = Expected(exact_lse, plain_lse, terms=keys)
    if (in_use := inputs.keywords.get("query_lengths")) is None:
        return output, lse
    unused = (torch.arange(exact.shape[1], device=in_use.device) >= in_use[:, None])[..., None]

    def rows_in_use(values: torch.Tensor) -> torch.Tensor:
        fits = isinstance(values, torch.Tensor) and values.shape == exact_lse.shape
        return values.masked_fill(unused, 0.0) if fits else values

    return output, replace(
        lse, exact=rows_in_use(exact_lse), plain=rows_in_use(plain_lse), select=rows_in_use
    )
