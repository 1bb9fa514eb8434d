"""A server's /metrics page."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

_SAMPLE = re.compile(
    r"""^[ \t]*+([A-Za-z_:][\w:]*+(?:\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*+")*+\})?)[ \t]++(\S++)""", re.M
)


def parse(text: str) -> dict[str, float]:
    """Each series as it is printed, labels included, with its value."""
    series = {}
    for name, value in _SAMPLE.findall(text):
        # A *_created series is the time at which its counter first appeared.
        if not name.partition("{")[0].endswith("_created"):
            with suppress(ValueError):
                series[name] = float(value)
    return {name: value for name, value in series.items() if math.isfinite(value)}


def growth(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    return {name: value - before.get(name, 0.0) for name, value in after.items()}
