"""`diagnose`: run a step over a loader's batches under the watcher, and judge the record."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from stepwatch._core import reports
from stepwatch._core.arguments import check_function, check_positive
from stepwatch._core.display import format_seconds
from stepwatch._core.reports import Axes, DataFrame, frame_of
from stepwatch._core.saving import Saveable
from stepwatch._torch.distributed import groups_of_several
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.settings import SavedSettings
from stepwatch.inspecting.syncs import Syncs
from stepwatch.inspecting.traces.result import Trace
from stepwatch.inspecting.verdict import Bottleneck, bottleneck_of, in_words
from stepwatch.measuring.devices import Device, checked_device
from stepwatch.measuring.machine import Machine, describe_machine
from stepwatch.profiler.collect.loop import WatchedLoop
from stepwatch.profiler.render import text
from stepwatch.profiler.rules import judging
from stepwatch.profiler.rules.attribution import with_costs
from stepwatch.profiler.rules.finding import Finding


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(reports.Report, Saveable):
    """The result of ``diagnose``. Its times are means for one batch."""

    #: ``"data"``, ``"overhead"``, ``"sync"``, ``"compute"``, ``"communication"`` or ``"unclear"``.
    bottleneck: Bottleneck
    evidence: str  #: In words, why.
    #: A ``Finding`` for each thing that costs time, the most valuable first.
    findings: list[Finding]
    shares: dict[str, float]  #: The loop's time by those causes and ``"other"``, adding up to 1.
    step_seconds: float  #: The step, from when its batch was ready.
    loader_seconds: float | None  #: The wait for a batch, or None if there was only one.
    loop_seconds: float | None  #: Both together, or None.
    samples_per_second: float | None  #: Of both together, or None.
    steps: int  #: How many training steps the diagnosis ran.
    trace: Trace | None  #: The ``Trace`` of some steps alone, or None.
    syncs: Syncs | None  #: What ``find_syncs`` found, or None.
    notices: tuple[str, ...]  #: What had to be left out, and why.
    #: For each timed batch, ``(samples, seconds waited, seconds in all)``. Some of the times, and
    #: always the last, include a wait for the device.
    batches: tuple[tuple[int | None, float, float], ...] = ()
    machine: Machine | None = None  #: Where it was measured.

    def to_frame(self) -> DataFrame:
        """One row per finding."""
        return frame_of(Finding, self.findings)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a batch's time as one bar, divided by cause."""
        from stepwatch.profiler.render.figures import draw_shares

        return draw_shares(self.shares, self.loop_seconds or self.step_seconds, ax)

    def _body(self) -> str:
        times = self.loader_seconds, self.step_seconds, self.loop_seconds
        table = text.loop_table(times, self.samples_per_second)
        verdict = reports.bottleneck(self.bottleneck, self.evidence, table)
        findings = text.finding_list(self.findings)
        return reports.Marked(f"{verdict}\n{findings}", verdict.html + findings.html)

    def _footer(self) -> str:
        footer = f"This ran {self.steps:,} real training steps."
        if self.syncs:
            footer += f" The step has a host sync at {self.syncs[0].place}. `.syncs` lists all."
        return footer


def diagnose(
    step: Callable[[Any], object],
    loader: Iterable[Any],
    *,
    device: Device = None,
    seconds: float = 10.0,
) -> Diagnosis:
    """Find what limits a training loop, how much fixing it could gain, and what to try.

    It calls ``step`` on each batch, and watches that loop as ``stepwatch run`` does. Its last few
    steps list the host syncs and make a short profile.

    **It runs real training steps**, many of them on repeated batches, so use a model that you can
    throw away. PyTorch's global settings and the global random generators are put back. What
    the step prints after its first call is hidden.

    Args:
        step: A function that takes one batch, moves it to the device and trains on it.
        loader: Any iterable of batches: tensors, or tuples, lists, dicts or objects that hold them.
            A short one is run again and again. An iterator is used up as far as needed.
        device: The device that the step uses. By default, the accelerator that holds the
            optimizer's weights, or else the first that is in use.
        seconds: The time budget. The first two batches are run however long they take.
    """
    _check_request(step, loader)
    check_positive(seconds, "seconds")
    loop = WatchedLoop(step, loader, None if device is None else checked_device(device), seconds)
    with SavedSettings(), preserved_randomness():
        record = with_costs(loop.run())
    shares, findings = judging.shares_by_cause(record), judging.findings_of(record)
    notices = judging.notices_of([record], findings)
    if not judging.has_enough_samples(record):
        notices += (text.TOO_SHORT,)
    bottleneck = bottleneck_of(shares)
    if loop.first_wait > record.seconds > 0 and bottleneck != "data":
        bottleneck = "unclear"  # That wait may be the first of many, as for a shard.
        notices += (
            f"The first batch took {format_seconds(loop.first_wait)}, longer than all the timed "
            "steps. Raise seconds, to see whether such waits come again.",
        )

    step_seconds, loader_seconds, loop_seconds, rate = loop.first_step_seconds, None, None, None
    if loop.batches:
        sizes, waits, totals = zip(*loop.batches, strict=True)
        loader_seconds, loop_seconds = fmean(waits), fmean(totals)
        # A GPU works on while the host waits for a batch, so a step takes its busy time at least.
        step_seconds = max(loop_seconds - loader_seconds, (1 - record.idle_share) * loop_seconds)
        rate = None if None in sizes else fmean(sizes) / loop_seconds
    return Diagnosis(
        bottleneck=bottleneck,
        evidence=f"The loop's time: {in_words(shares)}.",
        findings=findings,
        shares=shares,
        step_seconds=step_seconds,
        loader_seconds=loader_seconds,
        loop_seconds=loop_seconds,
        samples_per_second=rate,
        steps=loop.steps,
        trace=loop.trace,
        syncs=loop.syncs,
        notices=notices,
        batches=tuple(loop.batches),
        machine=describe_machine(loop.device),
    )


def _check_request(step: Any, loader: Any) -> None:
    if isinstance(step, torch.nn.Module):
        raise TypeError("step must be a function, not a module. Write `def step(batch): ...`.")
    check_function(step, "step", "batch")
    is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if is_dataset or isinstance(loader, Mapping | str) or not isinstance(loader, Iterable):
        raise TypeError(
            f"loader must be an iterable of batches, not a {type(loader).__name__}. Pass a "
            "DataLoader, a generator that has been called, or a list such as [batch]."
        )
    if groups_of_several():
        raise RuntimeError(
            "Each rank would run its own number of steps, and the job would hang. Diagnose the "
            "loop in one process, and give a rank's profile to read_trace for the communication."
        )
