"""What a watched run gives."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from textwrap import shorten

from stepwatch._core import display, reports
from stepwatch._core.display import format_seconds
from stepwatch._core.reports import DataFrame, frame_of
from stepwatch._core.saving import FileName, Saveable, check_replaceable, read, write_whole
from stepwatch.profiler.record import PHASES, Record, by_line
from stepwatch.profiler.rules import judging
from stepwatch.profiler.rules.finding import Finding, listed

SHOWN_FINDINGS, SHOWN_LINES, WORTH_A_LINE = 3, 4, 0.05
NO_STEPS = (
    "No optimizer step was seen, so there is nothing to report. A step is a call of a torch.optim "
    "optimizer's step() in this process. If the script starts its own ranks, use torchrun instead."
)
NO_WASTE = "No large waste was found. Any line above that is outside the model is a smaller gain."
TOO_SHORT = "The run was too short to judge. Let it train for a few seconds after its first step."
NO_CAUSE = (
    "No one cause stands out. Begin with the slowest line above, or profile a few steps as the "
    'chapter "Reading a profile" shows.'
)


@dataclass(frozen=True, repr=False, eq=False)
class Run(reports.Report, Saveable):
    """The result of ``stepwatch run`` or ``watch``. For a job, times are the slowest rank's."""

    steps: int  #: The optimizer steps. Several optimizers that step in turn make one.
    #: The mean time from one step to the next, with all that lies between. None for under two.
    step_seconds: float | None
    startup_seconds: float  #: The time until the first step had ended.
    #: The shares of ``"data"``, ``"forward"``, ``"backward"``, ``"optimizer"``, ``"compile"`` and
    #: ``"other"`` in the time from the first step to the last.
    phases: dict[str, float]
    bottleneck: str  #: The first finding's kind, or ``"unclear"``.
    #: A ``Finding`` for each thing that costs time, the most valuable first. A healthy run has one,
    #: of the kind ``"compute"``.
    findings: list[Finding]
    notices: tuple[str, ...]  #: What was cut short or left out.
    _records: list[Record]

    def to_frame(self) -> DataFrame:
        """One row per finding."""
        return frame_of(Finding, self.findings)

    def save_html(self, path: FileName) -> None:
        """Write one page that needs no other file, with the figures and your annotated lines.

        Args:
            path: The file to write. One that exists must be an earlier page.
        """
        check_replaceable(path := Path(path).expanduser(), "html")
        write_whole(path, self._page())

    def _page(self, with_figures: bool = True) -> str:
        from stepwatch.profiler.render import page

        record = judging.slowest_of(self._records)
        return page.page_of(record, self.phases if with_figures else None, self._repr_html_())

    def _body(self) -> str:
        record = judging.slowest_of(self._records)
        if not self.steps:
            return NO_STEPS
        head = f"{record.script}: {self.steps:,} step{'s' * (self.steps > 1)}"
        head += f" of {format_seconds(self.step_seconds)}" if self.step_seconds else ""
        head += f" on {len(self._records)} ranks" * (len(self._records) > 1)
        head += f", after {format_seconds(self.startup_seconds)} of start-up."
        shares = sorted(self.phases.items(), key=lambda item: -item[1])
        phases = ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.005)
        if record.window:
            phases += f" on the host. The GPU was busy for {1 - record.idle_share:.0%}"
        parts = [_paragraph(f"{head} {f'Its time: {phases}.' * bool(phases)}")]
        if record.samples >= judging.FEWEST_SAMPLES and record.costs:
            parts.append(reports.table(_slowest_lines(record)))
        if not self.findings:
            parts.append(_paragraph(f"Unclear. {NO_CAUSE if len(parts) > 1 else TOO_SHORT}"))
        else:
            parts += [_paragraph(NO_WASTE)] * (self.bottleneck == "compute")
            parts.append(listed(self.findings[:SHOWN_FINDINGS]))
        return reports.Marked("\n\n".join(parts), "".join(map(reports.html_of, parts)))

    def _footer(self) -> str:
        more = ", ".join(finding.kind for finding in self.findings[SHOWN_FINDINGS:])
        return more and f"Smaller findings, which the JSON holds in full: {more}."


def run_of(records: list[Record]) -> Run:
    record, findings = judging.slowest_of(records), judging.findings_of_job(records)
    phases = {phase: record.share(record.costs_of(phase)) for phase in PHASES}
    notices = list(dict.fromkeys(notice for each in records for notice in each.notices))
    if record.ranks > len(records):
        notices.append(
            f"These are {len(records)} of {record.ranks} ranks. To find a straggler, save each "
            "with --json under torchrun, and give all the files to `stepwatch report`."
        )
    if record.steps and record.tail_seconds > max(record.seconds, 1):
        notices.append(f"The {format_seconds(record.tail_seconds)} after training is left out.")
    if phases["compile"] > 0.1 and "recompile" not in [finding.kind for finding in findings]:
        notices.append("It still compiled after the first step. In a long run that counts less.")
    bottleneck = findings[0].kind if findings else "unclear"
    step_seconds = record.step_seconds if record.timed_steps > 0 else None
    times = record.steps, step_seconds, record.startup_seconds
    return Run(*times, phases, bottleneck, findings, tuple(notices), [*map(_quotable, records)])


def read_runs(paths: list[Path]) -> Run:
    """One saved run, or the ranks of one job joined."""
    runs: list[Run] = [read(path, [Run]) for path in paths]
    records = [record for run in runs for record in run._records]
    if len({it.rank for it in records}) < len(records) or len({it.ranks for it in records}) > 1:
        raise ValueError(
            "These files are not the ranks of one job. Report each run by itself. To time two "
            "versions against each other, use `stepwatch compare`."
        )
    return runs[0] if len(runs) == 1 else run_of(records)


def _quotable(record: Record) -> Record:
    return record.quoting_only({(it.filename, it.lineno) for it in judging.findings_of(record)})


def _paragraph(text: str) -> reports.Marked:
    return reports.Marked(display.wrapped(text), f"<p>{escape(text)}</p>")


def _slowest_lines(record: Record) -> list[list[str]]:
    rows = [["share", "phase", "line", "in"]]
    for group in by_line(record.costs)[:SHOWN_LINES]:
        top, share = group[0], record.share(group)
        if share >= WORTH_A_LINE or len(rows) == 1:
            inside = top.function or (
                shorten(top.line.code, 44, placeholder=" ...") if top.line else ""
            )
            rows.append([f"{share:.0%}", top.label, top.line.place if top.line else "", inside])
    return rows
