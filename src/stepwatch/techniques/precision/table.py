"""What `compare_precision` returns."""

from dataclasses import dataclass
from html import escape

from stepwatch._core import display, reports
from stepwatch._core.reports import Axes, DataFrame
from stepwatch.measuring.machine import Machine
from stepwatch.measuring.notices import Notice
from stepwatch.measuring.statistics import Speedup
from stepwatch.techniques.precision.support import Support


@dataclass(frozen=True)
class ModeResult:
    """One row of a ``PrecisionTable``. What was not measured is None."""

    #: As for ``precision``. A mode that is emulated, or has no effect, is not timed.
    support: Support
    #: ``"overflow"``, or the error that the mode raised. Such a mode is not timed.
    problem: str | None = None
    median: float | None = None  #: Seconds for one forward and backward pass.
    vs_fp32: Speedup | None = None  #: The ``Speedup`` over true float32.
    vs_default: Speedup | None = None  #: The ``Speedup`` over PyTorch's default flags.
    #: The bytes saved for the backward pass, casts of the weights included.
    activation_memory: int | None = None
    #: The norm of the outputs' difference from float64, over float64's norm.
    output_error: float | None = None
    gradient_error: float | None = None  #: The same, for all the gradients together.
    #: For float16, the scale that a ``GradScaler`` would settle at on this batch.
    loss_scale: float = 1.0


@dataclass(frozen=True, repr=False, eq=False)
class PrecisionTable(reports.Lookup[str, ModeResult]):
    """The result of ``compare_precision``: a mapping from each mode to its ``ModeResult``.

    It has the ``margin``, ``notices``, ``where`` and ``machine`` of a ``Comparison``.
    """

    margin: float
    notices: tuple[Notice, ...]
    where: str
    machine: Machine

    def to_frame(self) -> DataFrame:
        """One row per mode. Each speed-up also has ``_low``, ``_high`` and ``_verdict`` columns."""
        rows = []
        for result in self.values():
            row = {}
            for name, value in vars(result).items():
                if not name.startswith("vs_"):
                    row[name] = value
                elif value is not None:
                    low, high = value.interval
                    row |= {name: value.speedup, f"{name}_low": low, f"{name}_high": high}
                    row[f"{name}_verdict"] = value.verdict
            rows.append(row)
        return reports.new_frame(rows, index=list(self)).rename_axis("mode")

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each timed mode's speed-up over PyTorch's default, with its interval."""
        from stepwatch.measuring import figures

        rivals = {mode: row.vs_default for mode, row in self.items() if row.vs_default}
        del rivals["default"]
        return figures.speedups(rivals, "default", self.margin, ax)

    def _body(self) -> str:
        rows = [["mode", "per pass", "over fp32", "over default", "activations"]]
        rows[0] += ["output error", "gradient error"]
        for mode, result in self.items():
            memory = result.activation_memory
            row = [
                mode,
                _time_cell(result),
                "baseline" if mode == "fp32" else _speedup_cell(result.vs_fp32),
                "baseline" if mode == "default" else _speedup_cell(result.vs_default),
                "" if memory is None else display.format_bytes(memory),
                "" if result.output_error is None else f"{result.output_error:.1e}",
                "" if result.gradient_error is None else f"{result.gradient_error:.1e}",
            ]
            rows.append(row)
        return reports.table(rows)

    def _footer(self) -> str:
        sentences = [f"Speed-ups with 95% intervals, {self.where}. Errors are relative to float64."]
        for mode, result in self.items():
            if result.problem == "overflow":
                sentences.append(f"{mode} overflows on this batch.")
                if mode == "fp16":
                    sentences.append("Use bf16, or keep the large values out of autocast.")
            elif result.problem:
                sentences.append(f"{mode} raised {result.problem}")
            if result.support == "emulated":
                sentences.append(f"{mode} has no hardware here, so it was not timed.")
            elif result.support == "unknown":
                sentences.append(f"{mode} may be emulated on this device.")
        return " ".join(sentences)


def _time_cell(result: ModeResult) -> str:
    """Return the time of a pass, or the reason why the mode was not timed."""
    if result.median is not None:
        return display.format_seconds(result.median)
    return result.support if result.problem is None else result.problem.partition(":")[0]


def _speedup_cell(found: Speedup | None) -> str:
    if found is None:
        return ""
    value = display.format_value(found.speedup, found.interval, display.format_ratio)
    interval = display.format_interval(found.interval, display.format_ratio)
    badge = reports.verdict(found.verdict).html
    html = f'{value}<br><span style="font-size:85%">{escape(interval)}</span><br>{badge}'
    return reports.Marked(f"{value} ({interval}) {found.verdict}", html)
