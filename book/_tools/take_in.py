"""Take in a run from elsewhere: a notebook that you ran, or the archive from an offline node."""

import codecs
import contextlib
import sys
from collections import Counter
from pathlib import Path

from book._tools.checkout import (
    RECORDS,
    RUNS,
    BookError,
    command_parser,
    write_atomically,
)
from book._tools.evidence import archive
from book._tools.evidence.keeping import keep, refresh_chapter, restore_ids
from book._tools.evidence.matching import run_of
from book._tools.evidence.notebook import ORIGIN, Notebook, read_chapters
from book._tools.evidence.reader_run import check_reader_run
from book._tools.evidence.records import Record, parse_record, read_records, record_of, record_path
from stepwatch._core.display import printable

LOGS = Path("_build/node-logs")
NOT_KEPT = "the book keeps its run, which is the same, later, or of newer code"
NO_CHAPTER = "left in the archive, since this checkout has no such chapter; update it"


def take_in_notebook(path: Path, root: Path) -> None:
    """Add a reader's run to its machine's folder and record. The chapter stays as it is."""
    read_records(root / RECORDS)  # Find a damaged record before writing anything.
    chapter, record, executed = check_reader_run(Notebook.read(path), root)
    hardware = record["hardware"]
    if not keep(root, chapter, record, executed):
        _say(f"{chapter.name} on {hardware}: {NOT_KEPT}.")
        return
    verdicts = Counter(claim.verdict for claim in executed.claims)
    counts = ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.items())
    _say(f"{chapter.name} on {hardware}: {counts}")
    if not run_of(executed, chapter).is_current:
        _say("The chapter has changed since that copy was made, and its page will say so.")
    for fault in executed.output_faults():
        _say(f"Note: {fault}")
    _say(f"Please contribute {record_path(RECORDS, hardware)}, and the new file in {RUNS}.")


def take_in_archive(path: Path, root: Path) -> bool:
    """Keep an archive's runs, verdicts and logs. Returns whether all its steps succeeded."""
    steps, members = archive.unpack(path)

    def files_ending_in(suffix: str) -> list[tuple[bytes, Path]]:
        return [(members[name], path / name) for name in members if name.endswith(suffix)]

    # Read everything before writing anything, so that a damaged part changes nothing.
    read_records(root / RECORDS)
    chapters = {chapter.name: chapter for chapter in read_chapters(root)}
    records = [parse_record(*member) for member in files_ending_in(".json")]
    notebooks = [Notebook(*member) for member in files_ending_in(".ipynb")]
    for executed in notebooks:
        if not executed.matches_stamp:
            raise BookError(
                f"{executed.source} was changed after its run. Use the node's own copy."
            )
    runs = _each_run(records, notebooks)

    for step, outcome in steps.items():
        _say(f"On the node, {step}: {outcome}")
    for content, log in files_ending_in(".log"):
        if log.parent.name == "logs":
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
    """Keep one of an archive's runs, and return a line that says what became of it."""
    if executed is None:
        return "only its verdicts are kept" if keep(root, chapter, record, None) else NOT_KEPT
    restore_ids(executed, chapter)
    if executed.origin is None:  # The first release did not note the commit.
        executed.note(ORIGIN, by="recorder", commit=None, modified=None)
    if not keep(root, chapter, record, executed):
        return NOT_KEPT
    hardware = refresh_chapter(root, chapter.source)
    done = f"kept; the chapter holds the run on {hardware}" if hardware else "kept"
    return done + "".join(f"\n  Note: {problem}" for problem in executed.problems())


def _say(text: str) -> None:
    """Print text from somebody else's file, without the escapes that a terminal would obey."""
    print(printable(text, keep="\n"))


def _is_notebook(path: Path) -> bool:
    """Whether a file is a notebook, by its content first, since people rename files."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return True
    return path.suffix == ".ipynb"


def main() -> None:
    parser = command_parser(__doc__)
    parser.add_argument("file", type=Path, help="an .ipynb file, or the node's .zip")
    options = parser.parse_args()
    try:
        path = options.file.expanduser()
        if _is_notebook(path):
            take_in_notebook(path, options.root)
        elif not take_in_archive(path, options.root):
            sys.exit("Some steps did not finish on the node. What did finish has been taken in.")
    except BookError as error:
        sys.exit(printable(str(error), keep="\n"))


if __name__ == "__main__":
    main()
