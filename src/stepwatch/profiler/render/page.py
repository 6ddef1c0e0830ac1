"""A run's figures, and the page that holds them with the report and the annotated source."""

import base64
import io
from importlib import resources

import jinja2
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from stepwatch._core import display, style
from stepwatch.profiler.record import CONTEXT, Cost, Record, by_line

COLOURS = [style.ORANGE, style.SKY, style.BLUE, style.GREEN, style.PURPLE, style.GREY]
WORTH_MARKING = 0.01


def _picture_of(record: Record, phases: dict[str, float]) -> str:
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


def page_of(record: Record, phases: dict[str, float], report: str) -> str:
    marks: dict[tuple[str, int], list[tuple[float, Cost]]] = {}
    for group in by_line(record.costs):
        if (line := group[0].line) and (share := record.share(group)) >= WORTH_MARKING:
            marks.setdefault((line.filename, line.lineno), []).append((share, group[0]))
    files = {
        name: [
            (lineno, code, marks.get((name, lineno), []))
            for lineno, code in enumerate(lines, 1)
            if any((name, lineno + away) in marks for away in CONTEXT)
        ]
        for name, lines in record.sources.items()
    }
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    picture = _picture_of(record, phases) if record.costs else ""
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(script=record.script, report=report, picture=picture, files=files)
