"""What `measure` and `compare` return. Times are seconds per call."""

from dataclasses import dataclass
from statistics import fmean, median

from stepwatch._core import display, reports
from stepwatch._core.reports import Axes, DataFrame
from stepwatch._core.saving import Saveable
from stepwatch.measuring.machine import Machine
from stepwatch.measuring.notices import Notice
from stepwatch.measuring.statistics import Estimate, Speedup, Verdict


@dataclass(frozen=True, repr=False)
class Timing(reports.Report):
    """What is known of any timed function."""

    median: float  #: The median time of one call.
    samples: tuple[float, ...]  #: The time per call in each block, in the order taken.
    calls_per_block: int  #: How many calls each sample averages over.
    first_call: float  #: The time of the first call, which is not among the samples.
    #: With ``device_time=True``, the samples by CUDA events; otherwise empty.
    device_samples: tuple[float, ...]
    peak_memory: int | None  #: With ``peak_memory=True``, bytes; otherwise None.
    notices: tuple[Notice, ...]  #: What may have spoiled the measurement.

    @property
    def mean(self) -> float:
        """The mean time of one call, slow blocks included."""
        return fmean(self.samples)

    @property
    def device_median(self) -> float | None:
        """The median of ``device_samples``, or None."""
        return median(self.device_samples) if self.device_samples else None

    def _extras(self) -> dict[str, str]:
        """The figures that were asked for besides the time, as text under their labels."""
        shown = {}
        if self.device_median is not None:
            shown["by CUDA events"] = display.format_seconds(self.device_median)
        if self.peak_memory is not None:
            shown["peak memory"] = display.format_bytes(self.peak_memory)
        return shown


@dataclass(frozen=True, repr=False)
class Measurement(Timing, Saveable):
    """The result of ``measure``: a ``Timing``, and the following."""

    #: The 95% interval of ``median``, or ``(0, inf)`` with too few samples.
    interval: tuple[float, float]
    where: str  #: In words, what the clock waited for.
    machine: Machine  #: Where it was measured.

    def to_frame(self) -> DataFrame:
        """One row per block: its ``seconds`` per call, and ``device_seconds`` if asked for."""
        frame = reports.new_frame({"seconds": self.samples}).rename_axis("block")
        return frame.assign(device_seconds=self.device_samples) if self.device_samples else frame

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the samples in the order taken, over the median and its interval."""
        from stepwatch.measuring import figures

        return figures.samples(self.samples, Estimate(self.median, self.interval), ax)

    def _body(self) -> str:
        time = display.format_estimate(self.median, self.interval, display.format_seconds)
        extras = (f"; {name}: {value}" for name, value in self._extras().items())
        return f"Per call: {time}{''.join(extras)}"

    def _footer(self) -> str:
        blocks = display.counted(len(self.samples), "block")
        return f"{blocks} of {display.counted(self.calls_per_block, 'call')}, {self.where}"


@dataclass(frozen=True, repr=False)
class Variant(Timing):
    """One entry of a ``Comparison``: a ``Timing``, and the following."""

    speedup: float  #: The median, over the rounds, of the baseline's time divided by this one's.
    #: The 95% interval of ``speedup``, or ``(0, inf)`` with too few rounds.
    interval: tuple[float, float]
    verdict: Verdict  #: ``"faster"``, ``"slower"``, ``"same"`` or ``"inconclusive"``.

    def _body(self) -> str:
        speedup = display.format_estimate(self.speedup, self.interval, display.format_ratio)
        return f"{self.verdict}, {speedup}"

    def _footer(self) -> str:
        return f"{display.format_seconds(self.median)} per call"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(reports.Lookup[str, Variant], Saveable):
    """The result of ``compare``: a mapping from each name to its ``Variant``."""

    entries: dict[str, Variant]
    baseline: str  #: The name of the first variant. Its own speed-up is exactly 1.
    margin: float  #: The difference that was too small to matter.
    notices: tuple[Notice, ...]  #: The notices of all the variants.
    where: str  #: In words, what the clock waited for.
    machine: Machine  #: Where it was measured.

    def to_frame(self) -> DataFrame:
        """One row per variant.

        The columns are ``median``, ``speedup``, the interval's ``low`` and ``high``, ``verdict``,
        and if they were asked for, ``device_median`` and ``peak_memory``.
        """
        rows = [
            {
                "median": variant.median,
                "speedup": variant.speedup,
                "low": variant.interval[0],
                "high": variant.interval[1],
                "verdict": variant.verdict,
                "device_median": variant.device_median,
                "peak_memory": variant.peak_memory,
            }
            for variant in self.values()
        ]
        frame = reports.new_frame(rows, index=list(self)).rename_axis("variant")
        return frame.dropna(axis="columns", how="all")

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each speed-up and its interval against the band that counts as the same."""
        from stepwatch.measuring import figures

        speedups = {
            name: Speedup(variant.speedup, variant.interval, variant.verdict)
            for name, variant in self.items()
            if name != self.baseline
        }
        return figures.speedups(speedups, self.baseline, self.margin, ax)

    def _body(self) -> str:
        extras = self[self.baseline]._extras()
        rows = [["variant", "per call", *extras, "speed-up", "95% interval", "verdict"]]
        for name, variant in self.items():
            judgement = [
                display.format_value(variant.speedup, variant.interval, display.format_ratio),
                display.format_interval(variant.interval, display.format_ratio),
                reports.verdict(variant.verdict),
            ]
            if name == self.baseline:
                judgement = ["", "", "baseline"]
            time = display.format_seconds(variant.median)
            rows.append([name, time, *variant._extras().values(), *judgement])
        return reports.table(rows)

    def _footer(self) -> str:
        rounds = display.counted(len(self[self.baseline].samples), "round")
        return f"{rounds} in random order, margin {100 * self.margin:g}%, {self.where}"
