"""Tiny checkouts and notebooks, for testing the book's tools."""

import subprocess
import sys
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from book._tools.checkout import ROOT
from book._tools.evidence.keeping import keep
from book._tools.evidence.notebook import ORIGIN, Notebook
from book._tools.evidence.records import record_of
from stepwatch.teaching import chapter, claims

START = "from stepwatch.teaching import claims, start_chapter\nchapter = start_chapter()"
CLAIM = 'claims.exact("tiny.full-size", "It is full size.", found=chapter.quick, expected=False)'


def write_chapter(root, name, *cells):
    path = root / "notebooks" / f"{name}.ipynb"
    path.parent.mkdir(parents=True, exist_ok=True)
    named = (new_code_cell(cell, id=f"part-{n}") for n, cell in enumerate(cells, 1))
    nbformat.write(new_notebook(cells=[new_markdown_cell("# Tiny"), *named]), path)
    return path


def carrying(mime_type, **data):
    return new_output("display_data", {"text/plain": str(data), mime_type: {"format": 1, **data}})


def claim_output(id="tiny.claim", verdict="holds", stand_in=None, **more):
    fields = {"text": "It is so.", "kind": "timed", "hardware": "any device", "figures": {}}
    fields |= {"evidence": "2×", **more}
    return carrying(claims.MIME_TYPE, id=id, verdict=verdict, stand_in=stand_in, **fields)


def made_up_run(*outputs, code="x = 1", name="01_tiny", **run):
    """A notebook as the recorder would return it, without running anything."""
    machine = {"hardware": "Test CPU", "gpu": False, "cpu": "Test CPU", "cores": 2, "quick": False}
    machine |= {"date": "2026-01-02T00:00:00+00:00", "versions": {"torch": "2", "python": "3"}}
    outputs = [carrying(chapter.MIME_TYPE, **machine | run), *outputs]
    cell = new_code_cell(code, id="first", outputs=outputs, execution_count=1)
    node = new_notebook(cells=[new_markdown_cell("# Tiny"), cell])
    notebook = Notebook(nbformat.writes(node).encode(), Path(f"{name}.ipynb"))
    notebook.note(ORIGIN, by="recorder", commit=None, modified=None)
    notebook.stamp()
    return notebook


def kept(root, chapter, executed):
    return keep(root, chapter, record_of(executed), executed)


def tool_command(name, root, *arguments):
    return [sys.executable, "-m", f"book._tools.{name}", f"--root={root}", *map(str, arguments)]


def run_tool(name, root, *arguments, **options):
    command = tool_command(name, root, *arguments)
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
