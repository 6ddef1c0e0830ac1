"""The figures of a run's page, and of a diagnosis."""

import base64
import io

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stepwatch._core import display, style
from stepwatch.profiler.record import Record

COLOURS = [style.ORANGE, style.SKY, style.BLUE, style.GREEN, style.PURPLE, style.GREY]


def picture_of(record: Record, phases: dict[str, float]) -> str:
    """Draw the phases, the step times and the memory, and return that SVG image in base 64."""
    with plt.style.context(["default", style.STYLE]):  # The script may have set its own.
        figure = Figure((5.6, 6.6))
        top, middle, bottom = figure.subplots(3)
        bars = top.barh([*phases], [100 * share for share in phases.values()], color=COLOURS)
        top.bar_label(bars, fmt="{:.0f}%", padding=3)
        top.set(title="Time by phase", xlabel="share of the time (%)", xlim=(0, 108))
        top.invert_yaxis()

        times, (size, unit) = record.mean_step_times(), display.time_unit(record.step_seconds)
        edges = 1 + record.group_size * np.arange(len(times) + 1)
        middle.stairs(np.divide(times, size), edges, baseline=None, color=style.BLUE)
        means = f", as the mean of {record.group_size:,} steps" if record.group_size > 1 else ""
        middle.set(title=f"Time per step{means}", xlabel="step", ylabel=unit, ylim=(0, None))

        names = {"process": "this process", "workers": "its workers' own", "device": "the GPU"}
        for name, label in names.items():
            amounts = [getattr(reading, name) / 2**20 for reading in record.memory]
            if any(amounts):
                bottom.plot([reading.seconds for reading in record.memory], amounts, label=label)
                bottom.legend()
        bottom.set(title="Memory", xlabel="time since the first step (s)", ylabel="MiB")
        bottom.set_ylim(0, 1.3 * bottom.get_ylim()[1])
        figure.savefig(image := io.BytesIO(), format="svg")
    return base64.b64encode(image.getvalue()).decode()


def draw_shares(shares: dict[str, float], seconds: float, ax: Axes | None) -> Axes:
    """Draw a batch's `seconds` as one bar, divided by cause."""
    from stepwatch.inspecting.traces.timeline import LEGEND

    ax = ax or style.new_axes(1.6)
    (size, unit), left = display.time_unit(seconds), 0.0
    for cause, share in shares.items():
        if share >= 0.005:
            label, colour = LEGEND[cause]
            ax.barh(0, share * seconds / size, left=left, color=colour, label=label)
            left += share * seconds / size
    ax.set(xlabel=f"time per batch ({unit})", yticks=[], ylim=(-0.5, 1.3))
    ax.legend(loc="upper left", ncols=4)
    return ax
