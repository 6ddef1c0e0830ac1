"""What `measure` and `compare` return. Times are seconds per call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from statistics import fmean, median
from typing import TYPE_CHECKING

from stepwatch.measuring import display
from stepwatch.measuring.display import as_html, as_text
from stepwatch.measuring.machine import Machine
from stepwatch.measuring.notices import Notice
from stepwatch.measuring.statistics import Estimate, Verdict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

VERDICT_TONES = {"faster": "good", "slower": "bad", "same": "even", "inconclusive": "open"}


@dataclass(frozen=True, repr=False)
class Timing:
    """What is known of any timed function.

    Attributes:
        median: The median time of one call.
        samples: The time per call in each block, in the order taken.
        calls_per_block: How many calls each sample averages over.
        first_call: The time of the first call, which is not among the samples.
        device_samples: With ``device_time=True``, the samples by CUDA events; otherwise empty.
        peak_memory: With ``peak_memory=True``, bytes; otherwise None.
        notices: What may have spoiled the measurement.
    """

    median: float
    samples: tuple[float, ...]
    calls_per_block: int
    first_call: float
    device_samples: tuple[float, ...]
    peak_memory: int | None
    notices: tuple[Notice, ...]

    @property
    def mean(self) -> float:
        """The mean time of one call, slow blocks included."""
        return fmean(self.samples)

    @property
    def device_median(self) -> float | None:
        """The median of ``device_samples``, or None."""
        return median(self.device_samples) if self.device_samples else None

    def _options(self) -> dict[str, str]:
        shown = {}
        if self.device_median is not None:
            shown["by CUDA events"] = display.format_seconds(self.device_median)
        if self.peak_memory is not None:
            shown["peak memory"] = display.format_bytes(self.peak_memory)
        return shown


@dataclass(frozen=True, repr=False)
class Measurement(Timing):
    """The result of ``measure``: a ``Timing``, and the following.

    Attributes:
        interval: The 95% interval of ``median``, or ``(0, inf)`` with too few samples.
        where: In words, what the clock waited for.
        machine: Where it was measured.
    """

    interval: tuple[float, float]
    where: str
    machine: Machine

    def to_frame(self) -> "pd.DataFrame":
        """One row per block: its ``seconds`` per call, and ``device_seconds`` if asked for."""
        import pandas as pd

        frame = pd.DataFrame({"seconds": self.samples}).rename_axis("block")
        return frame.assign(device_seconds=self.device_samples) if self.device_samples else frame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the samples in the order taken, over the median and its interval.

        Args:
            ax: Where to draw. Without it there is a new figure.
        """
        from stepwatch import plots

        return plots.samples(self.samples, Estimate(self.median, self.interval), ax)

    def _lines(self) -> tuple[str, str]:
        estimate = Estimate(self.median, self.interval)
        headline = f"Per call: {display.format_estimate(estimate, display.format_seconds)}"
        headline += "".join(f"; {name}: {value}" for name, value in self._options().items())
        blocks, calls = _count(len(self.samples), "block"), _count(self.calls_per_block, "call")
        return headline, f"{blocks} of {calls}, {self.where}"

    def __repr__(self) -> str:
        return as_text(*self._lines(), self.notices)

    def _repr_html_(self) -> str:
        headline, footer = self._lines()
        return as_html(f"<div>{escape(headline)}</div>", footer, self.notices)


@dataclass(frozen=True, repr=False)
class Variant(Timing):
    """One entry of a ``Comparison``: a ``Timing``, and the following.

    Attributes:
        speedup: The median, over the rounds, of the baseline's time divided by this one's.
        interval: The 95% interval of ``speedup``, or ``(0, inf)`` with too few rounds.
        verdict: ``"faster"``, ``"slower"``, ``"same"`` or ``"inconclusive"``.
    """

    speedup: float
    interval: tuple[float, float]
    verdict: Verdict

    def __repr__(self) -> str:
        estimate = Estimate(self.speedup, self.interval)
        speedup = display.format_estimate(estimate, display.format_ratio)
        footer = f"{display.format_seconds(self.median)} per call"
        return as_text(f"{self.verdict}, {speedup}", footer, self.notices)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Mapping[str, Variant]):
    """The result of ``compare``: a mapping from each name to its ``Variant``.

    Attributes:
        baseline: The name of the first variant. Its own speed-up is exactly 1.
        margin: The difference that was too small to matter.
        notices: The notices of all the variants.
        where: In words, what the clock waited for.
        machine: Where it was measured.
    """

    _variants: dict[str, Variant]
    baseline: str
    margin: float
    notices: tuple[Notice, ...]
    where: str
    machine: Machine

    def __getitem__(self, name: str) -> Variant:
        if name not in self._variants:
            raise KeyError(f"No variant is named {name!r}. The names are {list(self)}.")
        return self._variants[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants)

    def __len__(self) -> int:
        return len(self._variants)

    def to_frame(self) -> "pd.DataFrame":
        """One row per variant.

        The columns are ``median``, ``speedup``, the interval's ``low`` and ``high``, ``verdict``,
        and if they were asked for, ``device_median`` and ``peak_memory``.
        """
        import pandas as pd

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
        frame = pd.DataFrame(rows, index=pd.Index(list(self), name="variant"))
        return frame.dropna(axis="columns", how="all")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each speed-up and its interval against the band that counts as the same.

        Args:
            ax: Where to draw. Without it there is a new figure.
        """
        from stepwatch import plots

        rivals = {
            name: Estimate(variant.speedup, variant.interval)
            for name, variant in self.items()
            if name != self.baseline
        }
        return plots.speedups(rivals, self.baseline, self.margin, ax)

    def _rows(self) -> list[list[str]]:
        options = self[self.baseline]._options()
        rows = [["variant", "per call", *options, "speed-up", "95% interval", "verdict"]]
        for name, variant in self.items():
            judgement = [
                display.format_value(
                    Estimate(variant.speedup, variant.interval), display.format_ratio
                ),
                display.format_interval(variant.interval, display.format_ratio),
                variant.verdict,
            ]
            rows.append(
                [
                    name,
                    display.format_seconds(variant.median),
                    *variant._options().values(),
                    *(["", "", "baseline"] if name == self.baseline else judgement),
                ]
            )
        return rows

    def _footer(self) -> str:
        rounds = _count(len(self[self.baseline].samples), "round")
        return f"{rounds} in random order, margin {100 * self.margin:g}%, {self.where}"

    def __repr__(self) -> str:
        return as_text(display.text_table(self._rows()), self._footer(), self.notices)

    def _repr_html_(self) -> str:
        rows = [[escape(cell) for cell in row] for row in self._rows()]
        for row in rows[2:]:
            row[-1] = display.badge(row[-1], VERDICT_TONES[row[-1]])
        return as_html(display.html_table(rows), self._footer(), self.notices)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
