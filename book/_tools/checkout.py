"""Where things are in a checkout, and how they are written. Needs only the standard library."""

import os
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = Path("notebooks")
RECORDS = Path("book/records")
WHEELS = Path(".whl")
# In the built site:
DOWNLOADS, SLIDES = "downloads", "slides"


class BookError(Exception):
    """A problem that the user can mend. The message says how."""


def find_chapters(root: Path, names: Sequence[str] = ()) -> list[Path]:
    """All the chapters, or those named by number, name or path."""
    everything = sorted((root / NOTEBOOKS).glob("*.ipynb"))
    if not everything:
        raise BookError(f"There are no notebooks in {root / NOTEBOOKS}. Is this a whole checkout?")
    chosen = []
    for name in names:
        stem = Path(name).stem
        matches = [path for path in everything if stem in (path.stem, path.stem.split("_")[0])]
        matches = matches or [path for path in everything if path.stem.startswith(f"0{stem}_")]
        if not matches:
            known = ", ".join(path.stem for path in everything)
            raise BookError(f"There is no chapter {name!r}. The chapters are: {known}.")
        chosen += matches
    return list(dict.fromkeys(chosen)) or everything


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whatever happens meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_format(found: object, supported: int, source: object) -> None:
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise BookError(f"{source} is damaged: it has no format version. Restore or remove it.")
    if found > supported:
        raise BookError(
            f"{source} has format {found}, and this checkout reads up to {supported}. "
            "Update the checkout."
        )
