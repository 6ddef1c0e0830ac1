"""Intervals and verdicts. Nothing here assumes that timings are normally distributed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95
# Five samples all fall on one side of their median 1 time in 16, which is more than 5%.
MIN_SAMPLES = 6
# Neighbouring samples are correlated. The medians of this many parts of a run are far less so.
SERIES_PARTS = 10
STANDARD_ERRORS = 2  # by which total times must differ to overrule a verdict of "same"

Verdict = Literal["faster", "slower", "same", "inconclusive"]


@dataclass(frozen=True)
class Estimate:
    """A positive quantity and its 95% interval."""

    value: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Speedup:
    """One function against one baseline."""

    speedup: float  #: The median, over the rounds, of the baseline's time divided by this one's.
    interval: tuple[float, float]  #: Its 95% interval.
    verdict: Verdict  #: ``"faster"``, ``"slower"``, ``"same"`` or ``"inconclusive"``.


def median_of(samples: ArrayLike) -> Estimate:
    """The median of independent, positive samples. With too few, the interval is (0, inf)."""
    values = np.asarray(samples, dtype=float)
    median = float(np.median(values))
    if len(values) < MIN_SAMPLES:
        return Estimate(median, (0.0, math.inf))
    low, high = stats.quantile_test(values, q=median).confidence_interval(CONFIDENCE)
    return Estimate(median, (float(low), float(high)))


def median_of_series(samples: Sequence[float]) -> Estimate:
    """The median of samples taken one after another, with an interval that allows for drift."""
    independent = median_of(samples)
    if len(samples) < 2 * SERIES_PARTS:
        return independent
    parts = np.array_split(np.asarray(samples), SERIES_PARTS)
    low, high = median_of([np.median(part) for part in parts]).interval
    interval = min(low, independent.interval[0]), max(high, independent.interval[1])
    return Estimate(independent.value, interval)


def ratio_of(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """The median ratio of paired samples."""
    # In logarithms, so that swapping the two gives exactly the reciprocal.
    ratios = np.divide(numerators, denominators)
    return Estimate(float(np.exp(np.median(np.log(ratios)))), median_of(ratios).interval)


def share_of(hits: int, trials: int) -> Estimate:
    """A proportion, with its exact binomial interval."""
    low, high = stats.binomtest(hits, trials).proportion_ci(CONFIDENCE)
    return Estimate(hits / trials, (float(low), float(high)))


def verdict_of(interval: tuple[float, float], margin: float) -> Verdict:
    """Where a speed-up's interval lies against the band from 1/(1+margin) to 1+margin."""
    low, high = interval
    if low > 1 + margin:
        return "faster"
    if high < 1 / (1 + margin):
        return "slower"
    if low >= 1 / (1 + margin) and high <= 1 + margin:
        return "same"
    return "inconclusive"


def speedup_of(baseline: Sequence[float], samples: Sequence[float], margin: float) -> Speedup:
    """The median speed-up of paired samples, with no verdict if their totals contradict it."""
    ratio, totals = ratio_of(baseline, samples), sum(baseline) / sum(samples)
    verdict = verdict_of(ratio.interval, margin)
    if verdict == "same":
        # One interruption can move the totals, so here their difference has to be beyond chance.
        slower, faster = (samples, baseline) if totals < 1 else (baseline, samples)
        excess = np.subtract(slower, np.multiply(faster, 1 + margin))
        disputed = excess.mean() > STANDARD_ERRORS * stats.sem(excess)
    else:
        disputed = totals <= 1 if verdict == "faster" else totals >= 1
    return Speedup(ratio.value, ratio.interval, "inconclusive" if disputed else verdict)
