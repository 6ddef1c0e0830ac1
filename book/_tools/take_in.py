"""Take in a run from elsewhere: a notebook that you ran, or the archive from an offline node."""

import argparse
import codecs
import contextlib
import sys
from collections import Counter
from pathlib import Path

from book._tools import archive
from book._tools.checkout import (
    NOTEBOOKS,
    RECORDS,
    ROOT,
    BookError,
    find_chapters,
    write_atomically,
)
from book._tools.reader_run import record_from
from book._tools.records import merge_record, parse_record, read_records
from book._tools.stored import Notebook, adopt_outputs

LOGS = Path("_build/node-logs")


def take_in_notebook(path: Path, root: Path) -> None:
    """Its results enter the record. The chapter's stored outputs stay as they are."""
    read_records(root / RECORDS)
    record = record_from(Notebook.read(path), [*map(Notebook.read, find_chapters(root))])
    written = merge_record(root / RECORDS, record, current := _current_code(root))
    [(name, entry)] = record["chapters"].items()
    if parse_record(written.read_bytes(), written)["chapters"][name] != entry:
        print(f"{written.name} keeps its run of {name}, which is later, or of newer code.")
        return
    verdicts = Counter(claim["verdict"] for claim in entry["claims"])
    print(f"{name} on {record['hardware']}:", ", ".join(f"{v}: {n}" for v, n in verdicts.items()))
    if entry["code"] not in current:
        print("The chapter's code has changed since that copy was made, so it is marked as older.")
    print(f"It is in {written.relative_to(root)}. Please contribute that file.")


def take_in(path: Path, root: Path) -> bool:
    """An archive's record, outputs and logs. Returns whether every step on the node went well."""
    steps, members = archive.unpack(path)

    def inside(folder: Path, suffix: str) -> dict[Path, bytes]:
        return {
            path / name: content
            for name, content in members.items()
            if Path(name).parent == folder and Path(name).suffix == suffix
        }

    # Read everything before writing anything, so that a damaged part changes nothing.
    read_records(root / RECORDS)
    current = _current_code(root)
    records = [parse_record(content, name) for name, content in inside(RECORDS, ".json").items()]
    notebooks = [Notebook(content, name) for name, content in inside(NOTEBOOKS, ".ipynb").items()]
    for executed in notebooks:
        if not executed.is_current:
            raise BookError(
                f"{executed.source} was changed after its run. Use the node's own copy."
            )

    for step, outcome in steps.items():
        print(f"On the node, {step}: {outcome}")
    for name, content in inside(Path("logs"), ".log").items():
        write_atomically(root / LOGS / name.name, content)
    for record in records:
        print(f"{merge_record(root / RECORDS, record, current).name} updated")
    for executed in notebooks:
        target = root / NOTEBOOKS / executed.source.name
        done = adopt_outputs(target, executed) if target.exists() else "no such chapter here"
        print(f"{executed.name}: {done}")
        for problem in executed.problems():
            print(f"  Note: {problem}")
    print(f"The logs are in {LOGS}.")
    return all(outcome == "ok" for outcome in steps.values())


def _current_code(root: Path) -> set[str]:
    return {Notebook.read(path).code_hash for path in find_chapters(root)}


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
        sys.exit(str(error))


if __name__ == "__main__":
    main()
