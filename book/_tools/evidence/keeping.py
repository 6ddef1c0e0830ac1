"""Storing a run: in its machine's folder and record, and in its chapter if it is the best."""

import contextlib
import json
from pathlib import Path

from book._tools.checkout import RECORDS, RUNS, slug, write_atomically
from book._tools.evidence.fingerprint import code_hash
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.records import Record, put_entry, record_of
from book._tools.evidence.runs import (
    count_tested,
    from_record,
    kept_notebooks,
    read_runs,
    run_of,
    unkept_run,
    wording_of,
)

# The name of each cell of the first release, whose ids were numbers, by the hash of its code.
RELEASED_IDS = Path(__file__).with_name("released_ids.json")
READER = "-reader"


def keep(root: Path, chapter: Notebook, record: Record, executed: Notebook | None) -> bool:
    """Put a run in its machine's record and folder. Returns whether it was better than theirs."""
    machine = slug(record["hardware"])
    _keep_own_outputs(root, chapter)
    if executed:
        new = run_of(executed, chapter, record)
    else:
        new = from_record(record, chapter, [*kept_notebooks(root, chapter.name)])
    recorded, kept = read_runs(root, chapter)
    # The record goes first: if only it is written, the verdicts are safe and nothing is false.
    if is_better := machine not in recorded or new.rank > recorded[machine].rank:
        put_entry(root / RECORDS, record, chapter.name)
    if executed is None:
        return is_better
    folder = machine
    # A reader's run and the book's own never replace each other: the reader's stands aside.
    if machine in kept and kept[machine].by_reader != new.by_reader:
        if new.by_reader:
            folder += READER
        else:
            theirs = _path_of(root, machine, chapter).read_bytes()
            write_atomically(_path_of(root, machine + READER, chapter), theirs)
            del kept[machine]
    if folder in kept and new.rank <= kept[folder].rank:
        return is_better
    executed.write(_path_of(root, folder, chapter))
    return True


def _keep_own_outputs(root: Path, chapter: Notebook) -> None:
    """The first release kept a run nowhere but in its chapter, so save it before it is replaced."""
    if run := unkept_run(chapter, [*kept_notebooks(root, chapter.name)]):
        run.write(_path_of(root, slug(record_of(run)["hardware"]), chapter))


def refresh_chapter(root: Path, path: Path) -> str | None:
    """Let a chapter hold the best run of its present code. Returns whose that is, if it has one.

    The best is the one that it opens on. After that a GPU's comes first, then the one that could
    test the most claims, and then the latest. A reader's is never used.
    """
    # Read afresh: the prose may have been edited while the run went on.
    chapter = Notebook.read(path)
    own = [it for it in kept_notebooks(root, chapter.name) if (it.origin or {})["by"] == "recorder"]
    # Only a run of this very code shows how its claims are worded now.
    wordings = [wording_of(it) for it in own if it.code_hash == chapter.code_hash]
    fitting = {}
    for executed in own:
        run = run_of(executed, chapter)
        is_whole = (
            run.is_current and not run.earlier and chapter.code.keys() <= executed.code.keys()
        )
        if is_whole and wording_of(executed) in wordings:
            is_usual_gpu = run.gpu and not (executed.run or {}).get("forced")
            merit = is_usual_gpu, count_tested(executed.claims), run.date
            fitting[run.slug == chapter.opens_on, merit, run.hardware] = executed
    if not fitting:
        return None
    chapter.take_outputs(fitting[best := max(fitting)])
    chapter.write(path)
    return best[-1]


def give_names(executed: Notebook, chapter: Notebook, more: dict[str, str] | None = None) -> None:
    """Give a run's cells the chapter's ids, if it is from before they had names, or lost them."""
    names = released_ids(chapter.name) | (more or {}) | ids_by_code(chapter)
    taken = {cell.id for cell in executed.node.cells}
    for cell in executed.code_cells:
        with contextlib.suppress(SyntaxError):  # in a reader's own cell
            name = names.get(code_hash([cell.source]))
            if name and name not in taken and cell.id not in chapter.code:
                cell.id = name
                taken.add(name)


def ids_by_code(chapter: Notebook) -> dict[str, str]:
    return {code_hash([source]): id for id, source in chapter.code.items()}


def released_ids(name: str) -> dict[str, str]:
    return dict(json.loads(RELEASED_IDS.read_bytes())["chapters"].get(name, {}))


def _path_of(root: Path, folder: str, chapter: Notebook) -> Path:
    return root / RUNS / folder / f"{chapter.name}.ipynb"
