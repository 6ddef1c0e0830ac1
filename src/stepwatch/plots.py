"""The book's one figure style, and the plots that results draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from numpy.typing import ArrayLike

from stepwatch.measuring.display import significant, time_unit
from stepwatch.measuring.statistics import Estimate, median_of, verdict_of

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
GREY, PALE = "#6b7280", "#e5e7eb"
VERDICT_COLOURS = {"faster": GREEN, "slower": RED, "same": BLUE, "inconclusive": GREY}
CAUSE_COLOURS = {
    "compute": BLUE,
    "communication": GREEN,
    "data": ORANGE,
    "overhead": PURPLE,
    "sync": RED,
    "other": "#b8bec7",
}

WIDTH = 7.2  # inches
STYLE: dict[Any, Any] = {
    "figure.figsize": (WIDTH, 3.0),
    "figure.dpi": 130,
    "figure.facecolor": "white",
    "figure.constrained_layout.use": True,
    "font.size": 9.5,
    "axes.prop_cycle": plt.cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, SKY]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
}


def samples(seconds: Sequence[float], median: Estimate, ax: Axes | None = None) -> Axes:
    """Samples in the order taken, over their median and its interval."""
    ax = ax or new_axes(3.0)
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
    estimates: Mapping[str, Estimate], baseline: str, margin: float, ax: Axes | None = None
) -> Axes:
    """Speed-ups with their intervals and verdicts, against the band that counts as the same."""
    ax = ax or new_axes(1.0 + 0.35 * len(estimates))
    band = (1 / (1 + margin), 1 + margin)
    points = [x for found in estimates.values() for x in (found.value, *found.interval)]
    known = [x for x in (*points, *band) if 0 < x < math.inf]
    room = max((max(known) / min(known)) ** 0.08, 1.005)
    left, right = min(known) / room, max(known) * room
    ax.axvspan(*band, color=PALE)
    ax.axvline(1, color=GREY, linewidth=0.8)
    for row, found in enumerate(estimates.values()):
        verdict = verdict_of(found.interval, margin)
        colour = VERDICT_COLOURS[verdict]
        low, high = found.interval
        ax.plot(
            [max(low, left), min(high, right)],
            [row, row],
            color=colour,
            linewidth=6,
            alpha=0.55,
            solid_capstyle="butt",
        )
        ax.plot(found.value, row, "|", color=colour, markersize=12, markeredgewidth=1.2)
        ax.text(1.01, row, verdict, color=colour, va="center", transform=ax.get_yaxis_transform())
    if right / left > 4:
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis)
    ax.set_yticks(range(len(estimates)), list(estimates), parse_math=False)
    ax.set(xlim=(left, right), ylim=(len(estimates) - 0.5, -0.5))
    ax.set_xlabel(f'speed-up over "{baseline}" (×), with 95% interval', parse_math=False)
    return ax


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
        low, high = found.interval if math.isfinite(found.interval[1]) else (found.value,) * 2
        ax.barh(name, found.value, 0.7, color=SKY)
        ax.plot([low, high], [name, name], color="black", linewidth=1)
        look: dict[str, Any] = {
            "textcoords": "offset points",
            "va": "center",
            "bbox": {"color": "white", "pad": 0},
        }
        ax.annotate(significant(found.value), (high, ax.yaxis.convert_units(name)), (6, 0), **look)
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
            low, high = found.interval if math.isfinite(found.interval[1]) else (found.value,) * 2
            ax.plot([low, high], [y, y], color="black", linewidth=1)
            text = f"{found.value:.2f}×" if found.value < 10 else f"{found.value:.1f}×"
            ax.annotate(
                text, (max(high, 1), y), (3, 0), textcoords="offset points", va="center", size=8
            )
    ax.axvline(1, color=GREY, linewidth=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.08)
    ax.set(xscale="log", xlabel="slow-down (×), with 95% interval", ylim=(len(names) - 0.5, -0.5))
    ax.set_yticks(range(len(names)), names)
    plain_log_ticks(ax.xaxis)
    if legend:
        ax.legend(loc="best")


def plain_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis 1, 2, 5, 10 and not with powers of ten."""
    low, high = sorted(axis.get_view_interval())
    subs = (1, 2, 5) if high / low < 500 else (1,)
    narrow = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    axis.set_major_locator(narrow if high / low < 4 else ticker.LogLocator(subs=subs))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def ticks_at(axis: Axis, values: Sequence[int]) -> None:
    """Tick an axis at the values that were tried, and nowhere else."""
    axis.set_ticks(values, [f"{value:,}" for value in values])
    axis.set_minor_locator(ticker.NullLocator())


def new_axes(height: float) -> Axes:
    with plt.rc_context(STYLE):
        return plt.subplots(figsize=(WIDTH, height))[1]
