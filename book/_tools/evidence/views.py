"""What a chapter shows for the machine that is chosen: each cell's outputs, and whose they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from book._tools.checkout import BookError
from book._tools.evidence.notebook import PAGE, Notebook
from book._tools.evidence.runs import Run, count_tested
from stepwatch.teaching.claims import Claim


@dataclass(frozen=True)
class Shown:
    """One cell's outputs. They are `borrowed` if the chosen machine has none of its own.

    A machine that left only its verdicts borrows the rest of the cell, which stands `above` them.
    """

    run: Run
    outputs: list[Any]
    earlier_code: str | None
    borrowed: bool
    above: "Shown | None" = None

    @property
    def source(self) -> str:
        """Which machine and which code made them."""
        earlier = "" if self.earlier_code is None else ", with an earlier version of the chapter"
        return name_of(self.run) + earlier


def opening_run(chapter: Notebook, runs: Sequence[Run]) -> Run:
    """The run that the chapter names. If it names none, it is the book's own best."""
    if chapter.opens_on is None:
        return max(runs, key=lambda run: (run.origin.get("by") == "recorder", run.gpu, run.rank))
    for run in runs:
        if run.slug == chapter.opens_on:
            return run
    raise BookError(
        f"{chapter.source} opens on {chapter.opens_on!r}, which has not run it. In its metadata, "
        f"set {PAGE}.opens_on to one of {', '.join(run.slug for run in runs)}."
    )


def view_of(chapter: Notebook, runs: Sequence[Run], chosen: Run) -> dict[str, Shown]:
    """By cell id, for every cell that has an output on any machine."""
    opening, view = opening_run(chapter, runs), {}
    for id in chapter.code:
        if not (shown := _best_first(id, runs, chosen, opening)):
            continue
        view[id] = shown[0]
        if not shown[0].run.origin and shown[1:]:
            rest = [it for it in shown[1].outputs if not isinstance(it, Claim)]
            view[id] = replace(shown[0], above=replace(shown[1], outputs=rest) if rest else None)
    return view


def _best_first(id: str, runs: Sequence[Run], chosen: Run, opening: Run) -> list[Shown]:
    def preference(run: Run) -> tuple[object, ...]:
        is_whole, is_current, is_ours = bool(run.origin), id not in run.earlier, not run.by_reader
        merit = run.gpu, count_tested(run.outputs[id]), run.date
        return run is chosen, is_whole, is_current, is_ours, run is opening, merit

    ranked = sorted((run for run in runs if id in run.outputs), key=preference, reverse=True)
    return [Shown(run, run.outputs[id], run.earlier.get(id), run is not chosen) for run in ranked]


def name_of(run: Run) -> str:
    """A CPU's name says that it is one, so that its numbers never pass for a GPU's."""
    return "CPU: " * (not run.gpu) + run.hardware + " (a reader's run)" * run.by_reader
