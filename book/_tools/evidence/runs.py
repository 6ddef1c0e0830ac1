"""Each machine's latest run of each chapter, and how it stands to the chapter's present code."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from book._tools.checkout import RECORDS, RUNS, BookError, slug
from book._tools.evidence.lineage import earlier_code
from book._tools.evidence.notebook import ORIGIN, Notebook
from book._tools.evidence.records import Record, read_records, record_of
from stepwatch.teaching.chapter import MIME_TYPE as MACHINE_TYPE
from stepwatch.teaching.chapter import arguments_for
from stepwatch.teaching.claims import NEEDS, Claim


@dataclass(frozen=True)
class Run:
    """A run, by the chapter's cell ids.

    `slug` names its folder. `entry` is its entry in the record, and `origin` says who made it and
    at which commit. An output is a claim, or else as nbformat has it. `earlier` holds, for each
    cell that other code would run today, the code that differed, or "" if that is not known.
    `of_chapter` is set if it is a run of another chapter, from which some cells have moved.
    """

    slug: str
    hardware: str
    gpu: bool
    entry: dict[str, Any]
    origin: dict[str, Any]
    outputs: dict[str, list[Any]]
    earlier: dict[str, str]
    is_current: bool
    of_chapter: int | None = None

    @property
    def by_reader(self) -> bool:
        return self.origin.get("by") == "reader"

    @property
    def date(self) -> str:
        return str(self.entry["date"])

    @property
    def size(self) -> str:
        return _size_of(self.entry, self.gpu)

    @property
    def rank(self) -> tuple[bool, str]:
        """Of two runs on one machine, one of the present code stays, and otherwise the later."""
        return self.is_current, self.date

    def verdict_on(self, id: str) -> tuple[Claim | None, bool]:
        """What it found of a claim, and whether that was with earlier code."""
        for cell, outputs in self.outputs.items():
            for output in outputs:
                if isinstance(output, Claim) and output.id == id:
                    return output, cell in self.earlier
        found = (Claim(**data) for data in self.entry["claims"] if data["id"] == id)
        return next(found, None), True  # Its cell has gone, or has been renamed.


def count_tested(outputs: Iterable[Any]) -> int:
    """How many of the claims a machine had the hardware to test, whatever it then found."""
    return sum(isinstance(it, Claim) and it.verdict != NEEDS for it in outputs)


def runs_of(root: Path, chapter: Notebook) -> list[Run]:
    """The run to show for each machine: its notebook, or the record's verdicts if it left none."""
    recorded, kept = read_runs(root, chapter)
    own = {run.slug: run for run in recorded.values()} | kept
    return _best_first({run.slug: run for run in _runs_before_moving(root, chapter)} | own)


def _runs_before_moving(root: Path, chapter: Notebook) -> Iterator[Run]:
    """What the runs of other chapters hold of the cells that have since moved to this one."""
    for name, ids in chapter.moved_cells.items():
        for executed in kept_notebooks(root, name):
            run = run_of(executed, chapter)
            if outputs := {id: run.outputs[id] for id in ids if id in run.outputs}:
                yield replace(
                    run,
                    slug=executed.source.parent.name,
                    outputs=outputs,
                    earlier={id: run.earlier[id] for id in outputs if id in run.earlier},
                    is_current=False,
                    of_chapter=int(name[:2]),
                )


def verdicts_of(root: Path, chapter: Notebook) -> list[Run]:
    """The run in each machine's record. It is later than the notebook if one was lost."""
    return _best_first(read_runs(root, chapter)[0])


def kept_notebooks(root: Path, name: str) -> Iterator[Notebook]:
    for path in sorted((root / RUNS).glob(f"*/{name}.ipynb")):
        if (notebook := Notebook.read(path)).origin is None:
            raise BookError(
                f"{path} was not put there by the book's tools. Move it elsewhere, and run "
                "`make take-in NOTEBOOK=FILE` on it."
            )
        yield notebook


def run_of(executed: Notebook, chapter: Notebook, record: Record | None = None) -> Run:
    record = record or record_of(executed, chapter.name)
    entry = record["chapters"][chapter.name]
    size = arguments_for(_size_of(entry, record["gpu"]), record["gpu"])
    try:
        changed = earlier_code(executed.code, chapter.code, size)
    except SyntaxError as error:
        raise BookError(f"{chapter.source} has a cell that is not valid Python: {error}") from None
    ran, present = _outputs_of(executed), _outputs_of(chapter)
    # A run of this very code knows where the claims are, even if the chapter's outputs are old.
    if executed.code != chapter.code:
        for id, homes in _follow_claims(ran, present).items():
            changed[id] = "\n\n".join(executed.code[home] for home in homes)
    today = {claim.id: claim for claim in chapter.claims}
    for id, outputs in ran.items():
        for place, it in enumerate(outputs):
            now = today.get(it.id) if isinstance(it, Claim) else None
            if now and (id not in changed or _has_same_bounds(it, now)):
                outputs[place] = replace(it, text=now.text)
    # The cells that show something, or may do so once they have been run.
    results = {id for id in present if present[id] or ran.get(id)}
    results |= {cell.id for cell in chapter.code_cells if cell.execution_count is None} - ran.keys()
    results -= {cell.id for cell, _ in chapter.exercises}
    return Run(
        slug(record["hardware"]),
        record["hardware"],
        record["gpu"],
        entry,
        executed.origin or {},
        {id: ran[id] for id in present if ran.get(id)},
        {id: code for id, code in changed.items() if ran[id]},
        all(id in ran and id not in changed for id in results),
    )


def read_runs(root: Path, chapter: Notebook) -> tuple[dict[str, Run], dict[str, Run]]:
    """By machine, the run that is in its record, and the one that is in its folder."""
    notebooks = [*kept_notebooks(root, chapter.name)]
    runs = [replace(run_of(it, chapter), slug=it.source.parent.name) for it in notebooks]
    if own := unkept_run(chapter, notebooks):
        runs.append(run_of(own, chapter))
    recorded = {}
    for record in read_records(root / RECORDS):
        if entry := record["chapters"].get(chapter.name):
            same = (
                it for it in runs if (it.hardware, it.date) == (record["hardware"], entry["date"])
            )
            run = next(same, None) or from_record(record, chapter, notebooks)
            recorded[slug(run.hardware)] = replace(run, entry=entry)
    return recorded, {run.slug: run for run in runs}


def unkept_run(chapter: Notebook, kept: list[Notebook]) -> Notebook | None:
    """The run that a chapter holds, if the recorder made it and its machine's folder has none."""
    if chapter.origin or not chapter.run or not chapter.is_current:
        return None
    if slug(record_of(chapter)["hardware"]) in {it.source.parent.name for it in kept}:
        return None
    (run := copy.deepcopy(chapter)).note(ORIGIN, by="recorder", commit=None, modified=None)
    return run


def from_record(record: Record, chapter: Notebook, notebooks: list[Notebook]) -> Run:
    """Only verdicts. Another machine's notebook with the same hash tells what code made them."""
    entry = record["chapters"][chapter.name]
    like = next((it for it in [chapter, *notebooks] if it.code_hash == entry["code"]), None)
    run = run_of(like or chapter, chapter, record)
    found = {data["id"]: Claim(**data) for data in entry["claims"]}
    outputs = {}
    for id, shown in run.outputs.items():
        claims = [it for it in shown if isinstance(it, Claim) and it.id in found]
        if claims:
            outputs[id] = [
                replace(found[it.id], text=it.text) if like else found[it.id] for it in claims
            ]
    earlier = {id: run.earlier.get(id, "") for id in outputs if id in run.earlier or not like}
    is_current = run.is_current and like is not None
    return replace(run, origin={}, outputs=outputs, earlier=earlier, is_current=is_current)


def _follow_claims(
    ran: dict[str, list[Any]], present: dict[str, list[Any]]
) -> dict[str, list[str]]:
    """Put each claim of a run in the cell that makes it today, and drop those that none makes.

    For each cell that gained a claim in this way, it returns the cells that its claims came from.
    """
    found = {it.id: (id, it) for id in ran for it in ran[id] if isinstance(it, Claim)}
    moved = {}
    for id, outputs in present.items():
        asked = [it for it in outputs if isinstance(it, Claim)]
        # A claim alone would hide that the run lacks the cell's figure or table.
        if not outputs or (id not in ran and len(asked) < len(outputs)):
            continue
        claims = [found[it.id][1] for it in asked if it.id in found]
        if claims or id in ran:
            ran[id] = [*(it for it in ran.get(id, []) if not isinstance(it, Claim)), *claims]
        if (homes := [*dict.fromkeys(found[it.id][0] for it in claims)]) not in ([], [id]):
            moved[id] = homes
    return moved


def _has_same_bounds(then: Claim, now: Claim) -> bool:
    """Then a timed claim says the same thing, whatever else has changed in its code."""
    old, new = ((it.stand_in or asdict(it))["figures"] for it in (then, now))
    return "interval" in old and all(old.get(side) == new.get(side) for side in ("above", "below"))


def _outputs_of(notebook: Notebook) -> dict[str, list[Any]]:
    """The line that names the machine is left out, since a page says that at its switch."""
    return {
        cell.id: [
            notebook.claim_in(output) or output
            for output in cell.outputs
            if MACHINE_TYPE not in output.get("data", {})
        ]
        for cell in notebook.code_cells
    }


def wording_of(notebook: Notebook) -> dict[str, str]:
    return {claim.id: claim.text for claim in notebook.claims}


def _size_of(entry: dict[str, Any], gpu: bool) -> str:
    # Before there were four sizes, every GPU ran the large one.
    return str(entry.get("size", "large-gpu" if gpu else "cpu"))


def _best_first(runs: dict[str, Run]) -> list[Run]:
    return sorted(runs.values(), key=lambda run: (not run.gpu, run.slug))
