"""Finding each machine's latest run of a chapter, in book/runs and book/records."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from book._tools.checkout import RECORDS, RUNS, BookError, slug
from book._tools.evidence.matching import Run, run_from_record, run_of
from book._tools.evidence.notebook import ORIGIN, Notebook
from book._tools.evidence.records import read_records, record_of


def runs_of(root: Path, chapter: Notebook) -> list[Run]:
    """The run to show for each machine: its notebook, or the record's verdicts if it left none."""
    recorded, kept = read_runs(root, chapter)
    candidates = [*_runs_of_moved_cells(root, chapter), *recorded.values(), *kept.values()]
    by_folder = {run.slug: run for run in candidates}  # A later candidate replaces an earlier.
    return gpus_first(by_folder.values())


def verdicts_of(root: Path, chapter: Notebook) -> list[Run]:
    """The run in each machine's record. It is later than the notebook if one was lost."""
    recorded, _ = read_runs(root, chapter)
    return gpus_first(recorded.values())


def read_runs(root: Path, chapter: Notebook) -> tuple[dict[str, Run], dict[str, Run]]:
    """By machine, the run that is in its record, and the one that is in its folder."""
    notebooks = kept_notebooks(root, chapter.name)
    kept = [replace(run_of(each, chapter), slug=each.source.parent.name) for each in notebooks]
    if own := unkept_run(chapter, notebooks):
        kept.append(run_of(own, chapter))
    by_date = {(run.hardware, run.date): run for run in reversed(kept)}
    recorded = {}
    for record in read_records(root / RECORDS):
        if entry := record["chapters"].get(chapter.name):
            run = by_date.get((record["hardware"], entry["date"]))
            run = run or run_from_record(record, chapter, notebooks)
            recorded[slug(run.hardware)] = replace(run, entry=entry)
    return recorded, {run.slug: run for run in kept}


def kept_notebooks(root: Path, name: str) -> list[Notebook]:
    """Every machine's executed copy of the chapter with this name."""
    notebooks = [Notebook.read(path) for path in sorted((root / RUNS).glob(f"*/{name}.ipynb"))]
    for notebook in notebooks:
        if notebook.origin is None:
            raise BookError(
                f"{notebook.source} was not put there by the book's tools. Move it elsewhere, and "
                "run `make take-in NOTEBOOK=FILE` on it."
            )
    return notebooks


def unkept_run(chapter: Notebook, kept: list[Notebook]) -> Notebook | None:
    """The run that a chapter holds, if the recorder made it and its machine's folder has none."""
    if chapter.origin or not chapter.run_info or not chapter.matches_stamp:
        return None
    if slug(record_of(chapter)["hardware"]) in {each.source.parent.name for each in kept}:
        return None
    run = copy.deepcopy(chapter)
    run.note(ORIGIN, by="recorder", commit=None, modified=None)
    return run


def gpus_first(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (not run.gpu, run.slug))


def _runs_of_moved_cells(root: Path, chapter: Notebook) -> Iterator[Run]:
    """What the runs of other chapters hold of the cells that have since moved to this one."""
    for name, moved in chapter.moved_cells.items():
        for executed in kept_notebooks(root, name):
            run = run_of(executed, chapter)
            if outputs := {id: shown for id, shown in run.outputs.items() if id in moved}:
                yield replace(
                    run,
                    slug=executed.source.parent.name,
                    outputs=outputs,
                    earlier_code={id: code for id, code in run.earlier_code.items() if id in moved},
                    is_current=False,
                    from_chapter=int(name[:2]),
                )
