"""Drawing a trace: a row for the host, and for each device a row of work and a row of gaps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from stepwatch._core import style
from stepwatch._core.display import time_unit
from stepwatch.inspecting.traces.causes import Lanes
from stepwatch.inspecting.traces.spans import Spans, hull, lengths, within, without
from stepwatch.inspecting.verdict import WORDS

COLUMNS = 1600
LEGEND = {
    "working": ("in an operator", "#374151"),
    "waits": ("host waits for the GPU", "#f0e442"),
    "transfer": ("transfer", style.SKY),
    **{cause: (WORDS[cause], colour) for cause, colour in style.CAUSE_COLOURS.items()},
}
BUSY = ("compute", "communication", "transfer")


def draw(lanes: Lanes, ax: Axes | None, step: int | None) -> Axes:
    rows = _rows_of(lanes)
    window = hull(*(spans for row in rows.values() for spans in row.values()))
    if step is not None:
        if not -len(lanes.steps) <= step < len(lanes.steps):
            raise ValueError(
                f"There is no step {step}: the trace has {len(lanes.steps)}, counted from 0. The "
                "profiler marks steps only under a schedule. Leave step out to draw everything."
            )
        window = lanes.steps[[step]]
    start, end = window[0] if len(window) else (0, 1)
    end = max(end, start + 1)
    size, unit = time_unit((end - start) / 1e9)
    width = (end - start) / 1e9 / size
    with_legend, ax = ax is None, ax or style.new_axes(1.2 + 0.35 * len(rows))

    # As an image, since a million intervals are too many to draw, and most are under a pixel wide.
    edges = np.linspace(start, end, COLUMNS + 1)
    for place, row in enumerate(rows.values()):
        pixels = np.ones((COLUMNS, 3))
        for cause, spans in row.items():
            # Work is drawn darker than its share of a pixel, or a short kernel would vanish.
            cover = _cover(spans, edges).clip(0) ** (0.4 if cause in BUSY else 1)
            pixels -= cover[:, None] * (1 - np.array(to_rgb(LEGEND[cause][1])))
        box = (0, width, place + 0.4, place - 0.4)
        ax.imshow(pixels.clip(0, 1)[None], extent=box, aspect="auto")
    if step is None and len(lanes.steps) <= 50:
        starts = (lanes.steps[1:, 0] - start) / 1e9 / size
        ax.vlines(starts, -0.5, len(rows) - 0.5, color="black", linestyle=":", linewidth=1)
    for cause, (label, colour) in LEGEND.items():
        if any(len(within(row[cause], window)) for row in rows.values() if cause in row):
            ax.fill([], [], color=colour, label=label)
    ax.set_yticks(range(len(rows)), list(rows), parse_math=False)
    ax.set(xlim=(0, width), ylim=(len(rows) - 0.5, -0.5), xlabel=f"time ({unit})")
    if with_legend and ax.get_legend_handles_labels()[0]:
        ax.figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8.5)
    return ax


def _rows_of(lanes: Lanes) -> dict[str, dict[str, Spans]]:
    rows = {}
    if "CPU" not in lanes.times:
        rows["host"] = {
            "working": without(lanes.working, lanes.waits, lanes.loader),
            "waits": without(lanes.waits, lanes.loader),
            "data": lanes.loader,
        }
    for name, times in lanes.times.items():
        short = name.split(" (")[0] if len(lanes.times) > 1 else name.split()[0]  # "GPU 1" or "GPU"
        rows[f"{short} busy"] = {cause: times[cause] for cause in times if cause in BUSY}
        rows["gaps" if len(lanes.times) == 1 else f"{short} gaps"] = {
            cause: times[cause] for cause in times if cause not in BUSY
        }
    return rows


def _cover(spans: Spans, edges: np.ndarray) -> np.ndarray:
    """The share of each column that the intervals cover."""
    if not len(spans):
        return np.zeros(len(edges) - 1)
    ends = lengths(spans).cumsum()
    covered = np.interp(edges, spans.ravel(), np.stack([ends - lengths(spans), ends], 1).ravel())
    return np.asarray(np.diff(covered) / np.diff(edges))
