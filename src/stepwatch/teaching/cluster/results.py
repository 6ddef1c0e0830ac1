"""Each task's result file, and all of them as one table or figure."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch._core.display import printable, significant
from stepwatch._core.reports import DataFrame, Figure, new_frame
from stepwatch._core.writing import write_whole
from stepwatch.teaching.cluster.rows import row_of

FORMAT = 1
FILE_PATTERN = "result-*.json"
SETTINGS = ["algorithm", "data", "batch_size", "workers", "cores", "device", "gres", "tasks"]
OUTCOME = ["status", "reason", "launcher", "started", "ended"]
COLUMNS = ["experiment", "job", "task", *SETTINGS, "hardware", *OUTCOME]
METRICS = ["samples_per_second", "waiting_share", "held_out_loss"]
# The tasks of a packed job add up in these metrics. In any other, the job has their largest.
SUMMED = [
    "samples_per_second",
    "overall_samples_per_second",
    "total_samples",
    "cpu_cores",
    "memory_gib",
]


def read(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("It is nested too deeply to be a result. Run the job again.") from None
    except ValueError as error:
        raise ValueError(f"It is cut short, or is not JSON ({error}). Run the job again.") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"It is not a result of format {FORMAT}. Upgrade stepwatch.")
    return saved


def update(path: Path, **fields: Any) -> dict[str, Any]:
    """Add fields to a result, which need not exist yet, and return all of its fields."""
    saved = (read(path) if path.exists() else {"format": FORMAT}) | fields
    write_whole(path, json.dumps(saved, indent=1))
    return saved


def over_windows(history: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Combine the metrics of a run's windows: peaks for memory, and for rates means over time."""
    found = {}
    for name in dict.fromkeys(name for window in history for name in window):
        known = [(window[name], window["seconds"]) for window in history if name in window]
        seconds = sum(length for _, length in known)
        if name.endswith("seconds"):
            found[name] = sum(value for value, _ in known)
        elif name.startswith("overall"):
            found[name] = known[-1][0]
        elif name.endswith("_gib") or name == "total_samples":
            found[name] = max(value for value, _ in known)
        else:
            found[name] = sum(value * length for value, length in known) / seconds
    return found


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """The results of every task under a folder."""

    _frame: DataFrame

    def to_frame(self) -> DataFrame:
        """Return a row for each task: its settings, hardware, status and metrics."""
        return self._frame.copy()

    def jobs(self) -> DataFrame:
        """Return a row for each job, with metrics only if all of its tasks finished."""
        # A failed task comes first, so that its status becomes the job's.
        frame = self._frame.sort_values("status", key=lambda status: status == "ok", kind="stable")
        groups = frame.groupby("job", sort=False)
        jobs = groups.head(1).set_index("job").drop(columns="task")
        lacks_task = (jobs["status"] == "ok") & (groups.size().reindex(jobs.index) < jobs["tasks"])
        jobs.loc[lacks_task, ["status", "reason"]] = "unfinished", "Some tasks left no result."
        for name in jobs.columns.difference(COLUMNS):
            jobs[name] = groups[name].sum(min_count=1) if name in SUMMED else groups[name].max()
        jobs.loc[jobs["status"] != "ok", METRICS] = float("nan")
        return jobs.loc[self._frame["job"].unique()]

    def plot(self) -> Figure:
        """Draw a panel for each experiment, with a bar for each job."""
        import matplotlib.pyplot as plt

        from stepwatch._core import style

        panels = dict(list(self.jobs().groupby("experiment", sort=False)))
        heights = [1.6 + len(jobs) for jobs in panels.values()]
        with plt.rc_context(style.STYLE):
            size = (style.WIDTH, 0.4 + 0.26 * sum(heights))
            figure, axes = plt.subplots(
                len(panels), figsize=size, squeeze=False, height_ratios=heights
            )
            for ax, (name, jobs) in zip(axes[:, 0], panels.items(), strict=True):
                rates = jobs["samples_per_second"].fillna(0)
                bars = ax.barh(range(len(jobs)), rates, 0.7, color=style.SKY)
                notes = [_bar_label(job) for job in jobs.itertuples()]
                ax.bar_label(bars, notes, padding=3, size=8.5, parse_math=False)
                labels = [printable(label) for label in _labels(jobs)]
                ax.set_yticks(range(len(jobs)), labels, parse_math=False)
                ax.set_title(printable(name), parse_math=False)
                ax.set(xlim=(0, 1.7 * (rates.max() or 1)), ylim=(len(jobs) - 0.5, -0.5))
                if not rates.max():
                    ax.set_xticks([])
            ax.set_xlabel("samples per second, over all of a job's tasks, from one run each")
        return figure

    def __repr__(self) -> str:
        jobs = self.jobs()
        lines = []
        for job, label in zip(jobs.itertuples(), _labels(jobs), strict=True):
            if job.status == "ok":
                outcome = f"{significant(job.samples_per_second)} samples/s"
            else:
                outcome = f"{job.status}. {job.reason}"
            lines.append(printable(f"{job.experiment}, {label}: {outcome}"))
        return "\n".join(lines)


def gather(folder: str | os.PathLike[str]) -> Results:
    """Read every result under the folder. A damaged one becomes a row that says so."""
    rows = [_row(path, Path(folder)) for path in Path(folder).rglob(FILE_PATTERN)]
    if not rows:
        raise ValueError(
            f"{folder} holds no {FILE_PATTERN}. Name the sweep's folder, once a job has begun."
        )
    frame = new_frame(sorted(rows, key=_launch_order))
    return Results(frame.reindex(columns=[*dict.fromkeys([*COLUMNS, *METRICS, *frame])]))


def _launch_order(row: dict[str, Any]) -> tuple[list[str], float]:
    """Return a key that sorts by a job's folders: its sweep's time, and then its own number."""
    folders = [part.zfill(9) for part in row["job"].split("/")[-2:]]
    return folders, row.get("task", math.inf)


def _row(path: Path, folder: Path) -> dict[str, Any]:
    job = path.parent.relative_to(folder).as_posix()
    try:
        return {"job": job, **row_of(read(path))}
    except (OSError, ValueError) as error:
        reason = f"{path.name}: {error}"
        return {"job": job, "experiment": "unknown", "status": "unreadable", "reason": reason}


def _labels(jobs: DataFrame) -> list[str]:
    """Name each job by the settings that differ between the jobs, or else by its hardware."""
    names = [name for name in SETTINGS if jobs[name].nunique(dropna=False) > 1]
    kinds = {each.split(",")[0] for each in jobs["hardware"].dropna()}  # without the core count
    if names and "device" not in names and len(kinds) > 1:
        names.append("hardware")  # or its effect would pass for a setting's
    if not names:
        return [each if isinstance(each, str) else "hardware unknown" for each in jobs["hardware"]]
    rows = jobs[names].convert_dtypes().astype(object).fillna("null").itertuples(index=False)
    return [
        " ".join(f"{name}={value}" for name, value in zip(names, row, strict=True)) for row in rows
    ]


def _bar_label(job: Any) -> str:
    if job.status != "ok":
        return printable(job.status)
    note = f"{significant(job.samples_per_second)} ({job.waiting_share:.0%} waiting"
    return note + (f", loss {job.held_out_loss:.2f})" if job.held_out_loss > 0 else ")")
