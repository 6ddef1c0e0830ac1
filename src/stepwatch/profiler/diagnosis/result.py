"""What `diagnose` returns."""

from dataclasses import dataclass

from stepwatch._core import display, reports
from stepwatch._core.reports import Axes, DataFrame, frame_of
from stepwatch._core.saving import Saveable
from stepwatch.inspecting.syncs import Syncs
from stepwatch.inspecting.traces.result import Trace
from stepwatch.inspecting.verdict import Bottleneck
from stepwatch.measuring.machine import Machine
from stepwatch.profiler.rules.finding import Finding, listed


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(reports.Report, Saveable):
    """The result of ``diagnose``. Its times are means for one batch."""

    #: ``"data"``, ``"overhead"``, ``"sync"``, ``"compute"``, ``"communication"`` or ``"unclear"``.
    bottleneck: Bottleneck
    evidence: str  #: In words, why.
    #: A ``Finding`` for each thing that costs time, the most valuable first.
    findings: list[Finding]
    shares: dict[str, float]  #: The loop's time by those causes and ``"other"``, adding up to 1.
    step_seconds: float  #: The step alone, on batches that were ready.
    loader_seconds: float | None  #: The loader alone, or None if that could not be timed.
    loop_seconds: float | None  #: Both together, or None.
    samples_per_second: float | None  #: Of both together, or None.
    steps: int  #: How many training steps the diagnosis ran.
    trace: Trace | None  #: The ``Trace`` of some steps alone, or None.
    syncs: Syncs | None  #: What ``find_syncs`` found, or None.
    notices: tuple[str, ...]  #: What had to be left out, and why.
    #: For each batch of both together, ``(samples, seconds waited, seconds in all)``. The last
    #: one's time includes the wait for the device.
    batches: tuple[tuple[int | None, float, float], ...] = ()
    machine: Machine | None = None  #: Where it was measured.

    def to_frame(self) -> DataFrame:
        """One row per finding."""
        return frame_of(Finding, self.findings)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a batch's time as one bar, divided by cause."""
        from stepwatch._core import style
        from stepwatch.inspecting.traces.timeline import LOOKS

        ax, seconds = ax or style.new_axes(1.6), self.loop_seconds or self.step_seconds
        (size, unit), left = display.time_unit(seconds), 0.0
        for cause, share in self.shares.items():
            if share >= 0.005:
                label, colour = LOOKS[cause]
                ax.barh(0, share * seconds / size, left=left, color=colour, label=label)
                left += share * seconds / size
        ax.set(xlabel=f"time per batch ({unit})", yticks=[], ylim=(-0.5, 1.3))
        ax.legend(loc="upper left", ncols=4)
        return ax

    def _body(self) -> str:
        times = [self.loader_seconds, self.step_seconds, self.loop_seconds]
        cells = ["not timed" if each is None else display.format_seconds(each) for each in times]
        rate = (
            display.significant(self.samples_per_second) if self.samples_per_second else "unknown"
        )
        table = reports.table([["loader alone", "step alone", "both", "samples/s"], [*cells, rate]])
        verdict = reports.bottleneck(self.bottleneck, self.evidence, table)
        findings = listed(self.findings)
        return reports.Marked(f"{verdict}\n{findings}", verdict.html + findings.html)

    def _footer(self) -> str:
        return f"This ran {self.steps:,} real training steps, many on repeated batches."
