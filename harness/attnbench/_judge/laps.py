"""Reduce one run's laps to one reading."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from attnbench._model.metric import Metric
from attnbench._model.outcome import Reading

_TRIM = 0.2  # of the laps, from each end
_LAPS_FOR_DRIFT = 6


def reduce(metric: Metric, samples: Sequence[float], baseline: Sequence[float] = ()) -> Reading:
    """`baseline` holds the baseline's samples of the same laps, where there is one."""
    if not metric.better:
        return Reading(metric, _stored(median(samples)))
    value = _stored(trimmed_mean(samples))
    if len(samples) == 1 or min(samples) <= 0:
        return Reading(metric, value)
    mean = 1 / fmean([1 / x for x in samples]) if metric.better == "higher" else fmean(samples)
    ratio = drift = None
    if len(baseline) == len(samples) and min(baseline) > 0:
        logs = [math.log(a / b) for a, b in zip(samples, baseline, strict=True)]
        ratio = round(trimmed_mean(logs), 6)
    if len(samples) >= _LAPS_FOR_DRIFT:
        third = len(samples) // 3
        drift = round(math.log(median(samples[-third:]) / median(samples[:third])), 3)
    return Reading(metric, value, _stored(mean), ratio, drift)


def trimmed_mean(values: Sequence[float]) -> float:
    cut = round(len(values) * _TRIM)
    return fmean(sorted(values)[cut : len(values) - cut])


def _stored(value: float) -> float:
    """Rounded here and not on writing, so that a record read back is judged as it was live."""
    return value if value == int(value) else float(f"{value:.6g}")
