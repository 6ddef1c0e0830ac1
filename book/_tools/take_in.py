"""Take in a run from elsewhere: a notebook that you ran, or the archive from an offline node."""

import argparse
import codecs
import contextlib
import sys
from collections import Counter
from pathlib import Path

from book._tools.checkout import (
    RECORDS,
    ROOT,
    RUNS,
    BookError,
    find_chapters,
    write_atomically,
)
from book._tools.evidence import archive
from book._tools.evidence.keeping import give_names, keep, refresh_chapter
from book._tools.evidence.notebook import ORIGIN, Notebook
from book._tools.evidence.reader_run import run_from
from book._tools.evidence.records import Record, parse_record, read_records, record_of, record_path
from book._tools.evidence.runs import run_of
from stepwatch._core.display import printable

LOGS = Path("_build/node-logs")
NOT_KEPT = "the book keeps its run, which is the same, later, or of newer code"
NO_CHAPTER = "left in the archive, since this checkout has no such chapter; update it"


def take_in_notebook(path: Path, root: Path) -> None:
    """It joins its machine's runs and record. The chapter's own outputs stay as they are."""
    read_records(root / RECORDS)
    chapter, record, executed = run_from(Notebook.read(path), root)
    hardware = record["hardware"]
    if not keep(root, chapter, record, executed):
        _say(f"{chapter.name} on {hardware}: {NOT_KEPT}.")
        return
    verdicts = Counter(claim.verdict for claim in executed.claims)
    counts = ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.items())
    _say(f"{chapter.name} on {hardware}: {counts}")
    if run_of(executed, chapter).earlier:
        _say("The chapter has changed since that copy was made, so some outputs will be marked.")
    for blemish in executed.blemishes():
        _say(f"Note: {blemish}")
    _say(f"Please contribute {record_path(RECORDS, hardware)}, and the new file in {RUNS}.")


def take_in(path: Path, root: Path) -> bool:
    """An archive's runs, verdicts and logs. Returns whether every step on the node went well."""
    steps, members = archive.unpack(path)

    def ending(suffix: str) -> list[tuple[bytes, Path]]:
        return [(members[name], path / name) for name in members if name.endswith(suffix)]

    # Read everything before writing anything, so that a damaged part changes nothing.
    read_records(root / RECORDS)
    chapters = {each.stem: Notebook.read(each) for each in find_chapters(root)}
    records = [parse_record(*member) for member in ending(".json")]
    notebooks = [Notebook(*member) for member in ending(".ipynb")]
    for executed in notebooks:
        if not executed.is_current:
            raise BookError(
                f"{executed.source} was changed after its run. Use the node's own copy."
            )
    runs = _each_run(records, notebooks)

    for step, outcome in steps.items():
        _say(f"On the node, {step}: {outcome}")
    for content, log in (each for each in ending(".log") if each[1].parent.name == "logs"):
        write_atomically(root / LOGS / log.parents[1].relative_to(path) / log.name, content)
    for name, record, notebook in runs:
        done = _keep(root, chapters[name], record, notebook) if name in chapters else NO_CHAPTER
        _say(f"{name} on {record['hardware']}: {done}")
    _say(f"The logs are in {LOGS}.")
    return all(outcome == "ok" for outcome in steps.values())


def _each_run(
    records: list[Record], notebooks: list[Notebook]
) -> list[tuple[str, Record, Notebook | None]]:
    """Each chapter's name, record and notebook. One that was too large left only its record."""
    found: dict[tuple[str, str, str], tuple[str, Record, Notebook | None]] = {}
    whole = [(record_of(executed), executed) for executed in notebooks]
    for record, executed in [*((record, None) for record in records), *whole]:
        for name, entry in record["chapters"].items():
            found[name, record["hardware"], entry["date"]] = name, record, executed
    return [found[key] for key in sorted(found)]


def _keep(root: Path, chapter: Notebook, record: Record, executed: Notebook | None) -> str:
    if executed is None:
        return "only its verdicts are kept" if keep(root, chapter, record, None) else NOT_KEPT
    give_names(executed, chapter)
    if executed.origin is None:  # The first release did not note the commit.
        executed.note(ORIGIN, by="recorder", commit=None, modified=None)
    if not keep(root, chapter, record, executed):
        return NOT_KEPT
    holds = refresh_chapter(root, chapter.source)
    done = f"kept; the chapter holds the run on {holds}" if holds else "kept"
    return done + "".join(f"\n  Note: {problem}" for problem in executed.problems())


def _say(text: str) -> None:
    """It quotes somebody else's file, whose escapes a terminal would obey."""
    print(printable(text, keep="\n"))


def _is_notebook(path: Path) -> bool:
    """By its content if need be, since browsers and people rename files."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return True
    return path.suffix == ".ipynb"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an .ipynb file, or the node's .zip")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    options = parser.parse_args()
    try:
        path = options.file.expanduser()
        if _is_notebook(path):
            take_in_notebook(path, options.root)
        elif not take_in(path, options.root):
            sys.exit("Some steps did not finish on the node. What did finish has been taken in.")
    except BookError as error:
        sys.exit(printable(str(error), keep="\n"))


if __name__ == "__main__":
    main()
