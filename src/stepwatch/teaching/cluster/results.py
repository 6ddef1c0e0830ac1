"""Each task's result file, and all of them as one table or figure."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch._core.display import significant
from stepwatch._core.reports import DataFrame, Figure
from stepwatch._core.saving import write_whole

FORMAT, NAME = 1, "result-*.json"
SETTINGS = ["algorithm", "data", "batch_size", "workers", "cores", "device", "gres", "tasks"]
OUTCOME = ["status", "reason", "launcher", "started", "ended"]
COLUMNS = ["experiment", "job", "task", *SETTINGS, "hardware", *OUTCOME]
METRICS = ["samples_per_second", "waiting_share", "held_out_loss"]
ADDED = [
    "samples_per_second",
    "overall_samples_per_second",
    "total_samples",
    "cpu_cores",
    "memory_gib",
]


def read(path: Path) -> dict[str, Any]:
    saved = json.loads(path.read_bytes())
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"It is not a result of format {FORMAT}. Upgrade stepwatch.")
    return saved


def update(path: Path, **fields: Any) -> dict[str, Any]:
    saved = (read(path) if path.exists() else {"format": FORMAT}) | fields
    write_whole(path, json.dumps(saved, indent=1))
    return saved


def over_windows(history: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A run's figures from its windows': peaks for memory, and for the rest means over time."""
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
    """Every task under a folder."""

    _frame: DataFrame

    def to_frame(self) -> DataFrame:
        """One row per task: its settings, hardware, status and metrics."""
        return self._frame.copy()

    def jobs(self) -> DataFrame:
        """One row per job. Packed tasks give their sum or their worst, and only if all finished."""
        frame = self._frame.sort_values("status", key=lambda status: status == "ok", kind="stable")
        groups = frame.groupby("job", sort=False)
        jobs = groups.head(1).set_index("job").drop(columns="task")
        short = (jobs["status"] == "ok") & (groups.size().reindex(jobs.index) < jobs["tasks"])
        jobs.loc[short, ["status", "reason"]] = "unfinished", "Some tasks left no result."
        for name in jobs.columns.difference(COLUMNS):
            jobs[name] = groups[name].sum(min_count=1) if name in ADDED else groups[name].max()
        jobs.loc[jobs["status"] != "ok", METRICS] = float("nan")
        return jobs.loc[self._frame["job"].unique()]

    def plot(self) -> Figure:
        """A panel for each experiment, with a bar for each job."""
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
                ax.bar_label(bars, [_note(job) for job in jobs.itertuples()], padding=3, size=8.5)
                ax.set_yticks(range(len(jobs)), _labels(jobs), parse_math=False)
                ax.set_title(str(name), parse_math=False)
                ax.set(xlim=(0, 1.7 * (rates.max() or 1)), ylim=(len(jobs) - 0.5, -0.5))
                if not rates.max():
                    ax.set_xticks([])
            ax.set_xlabel("samples per second, over all of a job's tasks, from one run each")
        return figure

    def __repr__(self) -> str:
        jobs = self.jobs()
        return "\n".join(
            f"{job.experiment}, {label}: "
            + (
                f"{significant(job.samples_per_second)} samples/s"
                if job.status == "ok"
                else f"{job.status}. {job.reason}"
            )
            for job, label in zip(jobs.itertuples(), _labels(jobs), strict=True)
        )


def gather(folder: str | os.PathLike[str]) -> Results:
    """Read every result under the folder. A damaged one becomes a row that says so."""
    import pandas as pd

    rows = [_row(path, Path(folder)) for path in Path(folder).rglob(NAME)]
    if not rows:
        raise ValueError(
            f"{folder} holds no {NAME}. Name the sweep's folder, once a job has begun."
        )
    frame = pd.DataFrame(rows)
    frame = frame.reindex(columns=[*dict.fromkeys([*COLUMNS, *METRICS, *frame])])
    # In the order of their launches, which name the folders.
    order = frame["job"].map(lambda job: [part.zfill(9) for part in job.split("/")[-2:]])
    frame = frame.assign(order=order.map(tuple)).sort_values(["order", "task"])
    return Results(frame.drop(columns="order").reset_index(drop=True))


def _row(path: Path, folder: Path) -> dict[str, Any]:
    job = {"job": path.parent.relative_to(folder).as_posix()}
    try:
        saved = read(path)
        own = {name: saved[name] for name in ("experiment", "task", "tasks", "gres", "status")}
        own |= {name: saved.get(name) for name in OUTCOME}
        hardware = {"hardware": saved.get("machine", {}).get("hardware")}
        settings = {name: saved["settings"].get(name) for name in SETTINGS}
        return {**job, **settings, **own, **hardware, **saved.get("metrics", {})}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return job | {
            "experiment": "unknown",
            "status": "unreadable",
            "reason": f"{path.name}: {error}",
        }


def _labels(jobs: DataFrame) -> list[str]:
    """The settings that differ, or the hardware if none does."""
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


def _note(job: Any) -> str:
    if job.status != "ok":
        return str(job.status)
    note = f"{significant(job.samples_per_second)} ({job.waiting_share:.0%} waiting"
    return note + (f", loss {job.held_out_loss:.2f})" if job.held_out_loss > 0 else ")")
