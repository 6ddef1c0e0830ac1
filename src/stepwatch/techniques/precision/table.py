"""What `compare_precision` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from stepwatch.measuring import display
from stepwatch.measuring.display import as_html, as_text
from stepwatch.measuring.formats import Support
from stepwatch.measuring.machine import Machine
from stepwatch.measuring.notices import Notice
from stepwatch.measuring.results import VERDICT_TONES
from stepwatch.measuring.statistics import Estimate, Verdict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

BASELINES = ("fp32", "default")


@dataclass(frozen=True)
class Speedup:
    """A mode against one baseline.

    Attributes:
        speedup: The median, over the rounds, of the baseline's time divided by the mode's.
        interval: Its 95% interval.
        verdict: ``"faster"``, ``"slower"``, ``"same"`` or ``"inconclusive"``.
    """

    speedup: float
    interval: tuple[float, float]
    verdict: Verdict


@dataclass(frozen=True)
class ModeResult:
    """One row of a ``PrecisionTable``. What was not measured is None.

    Attributes:
        support: As for ``precision``. A mode that is emulated, or has no effect, is not timed.
        problem: ``"overflow"``, or the error that the mode raised. Such a mode is not timed.
        median: Seconds for one forward and backward pass.
        vs_fp32: The ``Speedup`` over true float32.
        vs_default: The ``Speedup`` over PyTorch's default flags.
        activation_memory: The bytes saved for the backward pass, casts of the weights included.
        output_error: The norm of the outputs' difference from float64, over float64's norm.
        gradient_error: The same, for all the gradients together.
        loss_scale: For float16, the scale that a ``GradScaler`` would settle at on this batch.
    """

    support: Support
    problem: str | None = None
    median: float | None = None
    vs_fp32: Speedup | None = None
    vs_default: Speedup | None = None
    activation_memory: int | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    loss_scale: float = 1.0


@dataclass(frozen=True, repr=False, eq=False)
class PrecisionTable(Mapping[str, ModeResult]):
    """The result of ``compare_precision``: a mapping from each mode to its ``ModeResult``.

    It has the ``margin``, ``notices``, ``where`` and ``machine`` of a ``Comparison``.
    """

    _modes: dict[str, ModeResult]
    margin: float
    notices: tuple[Notice, ...]
    where: str
    machine: Machine

    def __getitem__(self, mode: str) -> ModeResult:
        if mode not in self._modes:
            raise KeyError(f"The mode {mode!r} was not compared. The modes are {list(self)}.")
        return self._modes[mode]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modes)

    def __len__(self) -> int:
        return len(self._modes)

    def to_frame(self) -> "pd.DataFrame":
        """One row per mode. Each speed-up also has ``_low``, ``_high`` and ``_verdict`` columns."""
        import pandas as pd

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
        return pd.DataFrame(rows, index=pd.Index(list(self), name="mode"))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each timed mode's speed-up over PyTorch's default, with its interval.

        Args:
            ax: Where to draw. Without it there is a new figure.
        """
        from stepwatch import plots

        rivals = {
            mode: Estimate(result.vs_default.speedup, result.vs_default.interval)
            for mode, result in self.items()
            if result.vs_default and mode != "default"
        }
        return plots.speedups(rivals, "default", self.margin, ax)

    def _rows(self, html: bool) -> list[list[str]]:
        rows = [["mode", "per pass", "over fp32", "over default", "activations"]]
        rows[0] += ["output error", "gradient error"]
        for mode, result in self.items():
            status = result.support if result.problem is None else result.problem.split(":")[0]
            time = status if result.median is None else display.format_seconds(result.median)
            speedups = [
                "baseline" if mode == baseline else _speedup_cell(speedup, html)
                for baseline, speedup in zip(
                    BASELINES, (result.vs_fp32, result.vs_default), strict=True
                )
            ]
            memory = result.activation_memory
            errors = [result.output_error, result.gradient_error]
            rows.append(
                [
                    *(mode, time, *speedups),
                    "" if memory is None else display.format_bytes(memory),
                    *("" if error is None else f"{error:.1e}" for error in errors),
                ]
            )
        return rows

    def _footer(self) -> str:
        sentences = [f"Speed-ups with 95% intervals, {self.where}. Errors are relative to float64."]
        for mode, result in self.items():
            if result.problem == "overflow":
                remedy = "Use bf16, or keep the large values out of autocast." * (mode == "fp16")
                sentences.append(f"{mode} overflows on this batch. {remedy}".strip())
            elif result.problem:
                sentences.append(f"{mode} raised {result.problem}")
            if result.support == "emulated":
                sentences.append(f"{mode} has no hardware here, so it was not timed.")
            elif result.support == "unknown":
                sentences.append(f"{mode} may be emulated on this device.")
        return " ".join(sentences)

    def __repr__(self) -> str:
        return as_text(display.text_table(self._rows(html=False)), self._footer(), self.notices)

    def _repr_html_(self) -> str:
        return as_html(display.html_table(self._rows(html=True)), self._footer(), self.notices)


def _speedup_cell(found: Speedup | None, html: bool) -> str:
    if found is None:
        return ""
    value = display.format_value(Estimate(found.speedup, found.interval), display.format_ratio)
    interval = display.format_interval(found.interval, display.format_ratio)
    if not html:
        return f"{value} ({interval}) {found.verdict}"
    badge = display.badge(found.verdict, VERDICT_TONES[found.verdict])
    return f'{value}<br><span style="font-size:85%">{escape(interval)}</span><br>{badge}'
