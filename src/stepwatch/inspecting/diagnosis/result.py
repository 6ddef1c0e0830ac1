"""What `diagnose` returns."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from stepwatch.inspecting.diagnosis.findings import Finding
from stepwatch.inspecting.syncs import Syncs
from stepwatch.inspecting.traces.result import Trace
from stepwatch.inspecting.verdict import Bottleneck
from stepwatch.measuring import display

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

LARGEST_GAIN = 20  # Beyond this, the figure would be all noise.


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """The result of ``diagnose``. Its times are means for one batch.

    Attributes:
        bottleneck: ``"data"``, ``"overhead"``, ``"sync"``, ``"compute"``, ``"communication"`` or
            ``"unclear"``.
        evidence: In words, why.
        findings: A ``Finding`` for each thing that costs time, the most valuable first.
        shares: The loop's time by those causes and ``"other"``, adding up to 1.
        step_seconds: The step alone, on batches that were ready.
        loader_seconds: The loader alone, or None if that could not be timed.
        loop_seconds: Both together, or None.
        samples_per_second: Of both together, or None.
        steps: How many training steps the diagnosis ran.
        trace: The ``Trace`` of some steps alone, or None.
        syncs: What ``find_syncs`` found, or None.
        notices: What had to be left out, and why.
    """

    bottleneck: Bottleneck
    evidence: str
    findings: list[Finding]
    shares: dict[str, float]
    step_seconds: float
    loader_seconds: float | None
    loop_seconds: float | None
    samples_per_second: float | None
    steps: int
    trace: Trace | None
    syncs: Syncs | None
    notices: tuple[str, ...]

    def to_frame(self) -> "pd.DataFrame":
        """One row per finding."""
        return display.frame_of(Finding, self.findings)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw a batch's time as one bar, divided by cause.

        Args:
            ax: Where to draw. Without it there is a new figure.
        """
        from stepwatch import plots
        from stepwatch.inspecting.traces.timeline import LOOKS

        ax, seconds = ax or plots.new_axes(1.6), self.loop_seconds or self.step_seconds
        (size, unit), left = display.time_unit(seconds), 0.0
        for cause, share in self.shares.items():
            if share >= 0.005:
                label, colour = LOOKS[cause]
                ax.barh(0, share * seconds / size, left=left, color=colour, label=label)
                left += share * seconds / size
        ax.set(xlabel=f"time per batch ({unit})", yticks=[], ylim=(-0.5, 1.3))
        ax.legend(loc="upper left", ncols=4)
        return ax

    def _table(self) -> list[list[str]]:
        times = [self.loader_seconds, self.step_seconds, self.loop_seconds]
        cells = ["not timed" if each is None else display.format_seconds(each) for each in times]
        rate = (
            display.significant(self.samples_per_second) if self.samples_per_second else "unknown"
        )
        return [["loader alone", "step alone", "both", "samples/s"], [*cells, rate]]

    def _items(self) -> list[tuple[str, str]]:
        return [
            (
                f"{finding.kind}{_ceiling(finding.max_speedup)}.",
                f'{finding.evidence} {finding.advice} See "{finding.chapter}".',
            )
            for finding in self.findings
        ]

    def _footer(self) -> str:
        return f"This ran {self.steps:,} real training steps, many on repeated batches."

    def __repr__(self) -> str:
        items = [
            display.wrapped(f"{number}. {head} {text}", indent="   ")
            for number, (head, text) in enumerate(self._items(), 1)
        ]
        verdict = display.verdict_text(self.bottleneck, self.evidence, [self._table()])
        return display.as_text("\n".join([verdict, *items]), self._footer(), self.notices)

    def _repr_html_(self) -> str:
        items = "".join(f"<li><b>{escape(a)}</b> {escape(b)}</li>" for a, b in self._items())
        verdict = display.verdict_html(self.bottleneck, self.evidence, [self._table()])
        return display.as_html(f"{verdict}<ol>{items}</ol>", self._footer(), self.notices)


def _ceiling(gain: float | None) -> str:
    if gain is None or gain < 1.05:
        return "" if gain is None else ", little to gain"
    return (
        f", over {LARGEST_GAIN}× to gain"
        if gain > LARGEST_GAIN
        else f", at most {gain:.1f}× to gain"
    )
