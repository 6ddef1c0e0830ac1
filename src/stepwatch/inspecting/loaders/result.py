"""What `sweep_workers` returns."""

from dataclasses import dataclass
from typing import Any

from stepwatch._core import reports
from stepwatch._core.display import format_seconds, significant
from stepwatch._core.reports import Axes, DataFrame, frame_of

TOLERANCE = 1.1  # An epoch within this ratio of the shortest is as good.


@dataclass(frozen=True)
class Loading:
    """One setting of a sweep. The figures are medians over the rounds."""

    cores: int  #: The logical cores that the loader could use.
    workers: int  #: Its ``num_workers``.
    samples_per_second: float  #: The steady rate, without repeats.
    startup_seconds: float  #: From asking for an epoch to its first batch.
    #: Computed from those two, or None if the dataset has no length. With
    #: ``persistent_workers=True`` it leaves the start-up out.
    epoch_seconds: float | None
    rates: tuple[float, ...]  #: The steady rate in each round.
    #: How often each sample comes in an epoch. It is above 1 where the workers of an
    #: ``IterableDataset`` do not divide it among them.
    repeats: float = 1.0


@dataclass(frozen=True, repr=False, eq=False)
class WorkerSweep(reports.Lookup[tuple[int, int], Loading]):
    """The result of ``sweep_workers``: a mapping from ``(cores, workers)`` to a ``Loading``."""

    start_method: str  #: How the workers were started.
    notices: tuple[str, ...]  #: What was not measured as asked, and which settings repeat.

    @property
    def best(self) -> Loading:
        """On the most cores, the fewest workers whose epoch is within 10% of the shortest.

        A setting that repeats samples is never the best.
        """
        most_cores = max(row.cores for row in self.values())
        rows = [row for row in self.values() if row.cores == most_cores and row.repeats == 1]
        times = [row.epoch_seconds or 1 / row.samples_per_second for row in rows]
        limit = TOLERANCE * min(times)
        return next(row for row, time in zip(rows, times, strict=True) if time <= limit)

    def to_frame(self) -> DataFrame:
        """One row per setting."""
        return frame_of(Loading, self.values()).set_index(["cores", "workers"])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the steady rates as a heat map, with their range over the rounds."""
        from stepwatch._core import style

        rates = self.to_frame()["samples_per_second"].unstack()
        ax = ax or style.new_axes(1.0 + 0.55 * len(rates))
        image = ax.imshow(rates, "Blues", aspect="auto", origin="lower", vmin=0)
        for (cores, workers), row in self.items():
            place = rates.columns.get_loc(workers), rates.index.get_loc(cores)
            colour = "white" if row.samples_per_second > 0.6 * rates.max(axis=None) else "black"
            text: dict[str, Any] = {"ha": "center", "color": colour, "textcoords": "offset points"}
            ax.annotate(significant(row.samples_per_second), place, (0, 1), weight="bold", **text)
            ax.annotate(_range_of(row), place, (0, -9), size=7, **text)
        ax.set_xticks(range(len(rates.columns)), rates.columns)
        ax.set_yticks(range(len(rates)), rates.index)
        ax.set(xlabel="workers", ylabel="CPU cores")
        ax.figure.colorbar(image, ax=ax, label="samples per second")
        return ax

    def _body(self) -> str:
        rows = [["cores", "workers", "samples/s", "range", "first batch", "epoch", ""]]
        for row in self.values():
            rates = significant(row.samples_per_second), _range_of(row)
            epoch = format_seconds(row.epoch_seconds) if row.epoch_seconds else "unknown"
            times = format_seconds(row.startup_seconds), epoch
            remark = "best" if row is self.best else ""
            if row.repeats > 1:
                remark = f"each sample {row.repeats:.3g} times"
            rows.append([str(row.cores), str(row.workers), *rates, *times, remark])
        return reports.table(rows)

    def _footer(self) -> str:
        return (
            f"Rounds: {len(self.best.rates)}. Workers start by {self.start_method}. An epoch's "
            "time is computed from the rate and the start-up, with no training beside it."
        )


def _range_of(row: Loading) -> str:
    low, high = min(row.rates), max(row.rates)
    return f"{significant(low)}–{significant(high)}" if len(row.rates) > 1 else ""
