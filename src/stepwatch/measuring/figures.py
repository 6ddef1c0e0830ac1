"""The plots that a measurement and a comparison draw."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from stepwatch._core import style
from stepwatch._core.display import time_unit
from stepwatch._core.style import BLUE, GREY, ORANGE, PALE
from stepwatch.measuring.statistics import Estimate, Speedup, verdict_of


def samples(seconds: Sequence[float], median: Estimate, ax: Axes | None = None) -> Axes:
    """Samples in the order taken, over their median and its interval."""
    ax = ax or style.new_axes(3.0)
    size, unit = time_unit(median.value)
    ax.plot([value / size for value in seconds], ".", color=BLUE, markersize=3, label="one block")
    ax.axhline(median.value / size, color=ORANGE, label="median")
    low, high = median.interval
    if math.isfinite(high):
        ax.axhspan(low / size, high / size, color=ORANGE, alpha=0.25, lw=0, label="95% interval")
    ax.set(xlabel="block, in the order taken", ylabel=f"time per call ({unit})", ylim=(0, None))
    ax.legend(loc="lower right", ncols=3)
    return ax


def speedups(
    estimates: Mapping[str, Estimate | Speedup],
    baseline: str,
    margin: float,
    ax: Axes | None = None,
) -> Axes:
    """Speed-ups with their intervals and verdicts, against the band that counts as the same."""
    ax = ax or style.new_axes(1.0 + 0.35 * len(estimates))
    band = (1 / (1 + margin), 1 + margin)
    judged = [_with_verdict(estimate, margin) for estimate in estimates.values()]
    points = [x for found in judged for x in (found.speedup, *found.interval)]
    finite = [x for x in (*points, *band) if 0 < x < math.inf]
    padding = max((max(finite) / min(finite)) ** 0.08, 1.005)
    left, right = min(finite) / padding, max(finite) * padding
    ax.axvspan(*band, color=PALE)
    ax.axvline(1, color=GREY, linewidth=0.8)
    for row, found in enumerate(judged):
        verdict, colour = found.verdict, style.VERDICT_COLOURS[found.verdict]
        ends = max(found.interval[0], left), min(found.interval[1], right)
        ax.plot(ends, [row, row], color=colour, linewidth=6, alpha=0.55, solid_capstyle="butt")
        ax.plot(found.speedup, row, "|", color=colour, markersize=12, markeredgewidth=1.2)
        ax.text(1.01, row, verdict, color=colour, va="center", transform=ax.get_yaxis_transform())
    if right / left > 4:
        ax.set_xscale("log")
        style.plain_log_ticks(ax.xaxis)
    ax.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
    ax.set(xlim=(left, right), ylim=(len(estimates) - 0.5, -0.5))
    ax.set_xlabel(f'speed-up over "{baseline}" (×), with 95% interval', parse_math=False)
    return ax


def _with_verdict(estimate: Estimate | Speedup, margin: float) -> Speedup:
    if isinstance(estimate, Estimate):
        return Speedup(estimate.value, estimate.interval, verdict_of(estimate.interval, margin))
    return estimate
