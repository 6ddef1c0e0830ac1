"""What the chapters draw with: the one figure style, and the kinds of plot that recur."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from numpy.typing import ArrayLike

from stepwatch._core.display import significant
from stepwatch._core.style import *  # noqa: F403
from stepwatch._core.style import GREY, SKY, plain_log_ticks
from stepwatch.measuring.figures import speedups as speedups
from stepwatch.measuring.statistics import Estimate, median_of


def estimates(
    ax: Axes,
    series: Mapping[float, Estimate | ArrayLike],
    label: str | None,
    colour: str,
    scale: float = 1,
) -> None:
    """A line through the estimate, or the median of the samples, at each x, with its interval."""
    found = [y if isinstance(y, Estimate) else median_of(y) for y in series.values()]
    middle = scale * np.array([estimate.value for estimate in found])
    ends = scale * np.array([estimate.interval for estimate in found])
    ax.plot(list(series), middle, "o-", color=colour, markersize=4, label=label)
    ax.vlines(list(series), ends[:, 0], ends[:, 1], color=colour)


def bars(ax: Axes, samples: Mapping[str, ArrayLike]) -> None:
    """A labelled bar for each median, from the top down, with its interval where it has one."""
    for name, values in samples.items():
        found = median_of(values)
        low, high = _drawn_interval(found)
        ax.barh(name, found.value, 0.7, color=SKY)
        ax.plot([low, high], [name, name], color="black", linewidth=1)
        end, box = (high, ax.yaxis.convert_units(name)), {"color": "white", "pad": 0}
        text = significant(found.value)
        ax.annotate(text, end, (6, 0), textcoords="offset points", va="center", bbox=box)
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.15)


def slowdowns(
    ax: Axes,
    names: Sequence[str],
    series: Mapping[str, Sequence[Estimate | float]],
    legend: bool = True,
) -> None:
    """Bars that start at 1, a group for each name. A plain number is drawn with no interval."""
    height = 0.76 / len(series)
    for place, (label, ratios) in enumerate(series.items()):
        for row, ratio in enumerate(ratios):
            found = ratio if isinstance(ratio, Estimate) else Estimate(ratio, (ratio, ratio))
            y = row + (place - (len(series) - 1) / 2) * height
            shown = label if legend and row == 0 else None
            ax.barh(y, found.value - 1, 0.9 * height, left=1, color=f"C{place}", label=shown)
            low, high = _drawn_interval(found)
            ax.plot([low, high], [y, y], color="black", linewidth=1)
            text = f"{found.value:.2f}×" if found.value < 10 else f"{found.value:.1f}×"
            end = max(high, 1), y
            ax.annotate(text, end, (3, 0), textcoords="offset points", va="center", size=8)
    ax.axvline(1, color=GREY, linewidth=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.08)
    ax.set(xscale="log", xlabel="slow-down (×), with 95% interval", ylim=(len(names) - 0.5, -0.5))
    ax.set_yticks(range(len(names)), names)
    plain_log_ticks(ax.xaxis)
    if legend:
        ax.legend(loc="best")


def ticks_at(axis: Axis, values: Sequence[int]) -> None:
    """Tick an axis at the values that were tried, and nowhere else."""
    axis.set_ticks(values, [f"{value:,}" for value in values])
    axis.set_minor_locator(ticker.NullLocator())


def _drawn_interval(estimate: Estimate) -> tuple[float, float]:
    """The estimate's interval, or a point if it had too few samples for one."""
    is_known = math.isfinite(estimate.interval[1])
    return estimate.interval if is_known else (estimate.value, estimate.value)
