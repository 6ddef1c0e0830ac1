"""The figures on a run's page."""

import base64
import io

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from stepwatch._core import display, style
from stepwatch.profiler.record import Record

COLOURS = [style.ORANGE, style.SKY, style.BLUE, style.GREEN, style.PURPLE, style.GREY]


def picture_of(record: Record, phases: dict[str, float]) -> str:
    """An SVG image, in base 64."""
    with plt.style.context(["default", style.STYLE]):  # The script may have set its own.
        top, middle, bottom = (figure := Figure((5.6, 6.6))).subplots(3)
        bars = top.barh([*phases], [100 * share for share in phases.values()], color=COLOURS)
        top.bar_label(bars, fmt="{:.0f}%", padding=3)
        top.set(title="Time by phase", xlabel="share of the time (%)", xlim=(0, 108))
        top.invert_yaxis()

        times, (size, unit) = record.mean_step_times(), display.time_unit(record.step_seconds)
        edges = 1 + record.group * np.arange(len(times) + 1)
        middle.stairs(np.divide(times, size), edges, baseline=None, color=style.BLUE)
        means = f", as the mean of {record.group:,} steps" * (record.group > 1)
        middle.set(title=f"Time per step{means}", xlabel="step", ylabel=unit, ylim=(0, None))

        names = {"process": "this process", "workers": "its workers' own", "device": "the GPU"}
        for name, label in names.items():
            if any(amounts := [getattr(reading, name) / 2**20 for reading in record.memory]):
                bottom.plot([reading.seconds for reading in record.memory], amounts, label=label)
                bottom.legend()
        bottom.set(title="Memory", xlabel="time since the first step (s)", ylabel="MiB")
        bottom.set_ylim(0, 1.3 * bottom.get_ylim()[1])
        figure.savefig(image := io.BytesIO(), format="svg")
    return base64.b64encode(image.getvalue()).decode()
