"""The cell that opens every notebook, and gets it the package. It is no part of the code's hash."""

import base64
import json
from typing import Any

import nbformat

TITLE = "# @title Set up: run this first"

# For the committed notebooks, while the project has no address.
FROM_HERE = """{title}
try:
    from stepwatch.teaching.runtime import prepare
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "This copy needs the book's package, which is not on PyPI. Run "
        "`pip install .` in the repository's folder, or use the stand-alone "
        "notebook from this chapter's page of the site."
    ) from None

prepare("{chapter}")"""

FROM_GIT = """{title}
# @markdown To switch on a GPU in Colab: *Runtime > Change runtime type*.
def set_up():
    import importlib.util
    import subprocess
    import sys

    source = {source}  # fmt: skip  # noqa: E501
    if importlib.util.find_spec("stepwatch") is None:
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", source]
        done = subprocess.run(pip, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                "The book's package could not be installed. It needs git, a "
                "network, and Python 3.11 or newer. Or use the stand-alone "
                f"notebook from the site. pip said:\\n{{done.stderr}}"
            )
        importlib.invalidate_caches()
    from stepwatch.teaching.runtime import prepare

    prepare("{chapter}")


set_up()"""

# The wheel stands well away from any line that can raise, or a traceback would print it.
FROM_WHEEL = """{title}
# The book's package, stepwatch, as a wheel in base64:
WHEEL = "{wheel}"


def set_up():
    import atexit
    import base64
    import io
    import os
    import shutil
    import sys
    import tempfile
    import zipfile

    if sys.version_info < (3, 11):
        raise RuntimeError("The book needs Python 3.11 or newer. Choose another kernel.")
    # It is unpacked for this kernel and the programs that it starts, and not installed.
    if "stepwatch" not in sys.modules:
        folder = tempfile.mkdtemp(prefix="stepwatch-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        zipfile.ZipFile(io.BytesIO(base64.b64decode(WHEEL))).extractall(folder)
        sys.path.insert(0, folder)
        paths = [folder, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
{prepare}

set_up()"""
PREPARE = """    from stepwatch.teaching.runtime import prepare

    prepare("{chapter}")  # Adds what this chapter lacks, and replaces nothing.
"""


def committed(chapter: str, source: str | None) -> Any:
    """The first cell of a committed chapter. If the package is missing, pip installs `source`."""
    template = FROM_GIT if source else FROM_HERE
    return _cell(template.format(title=TITLE, chapter=chapter, source=json.dumps(source)))


def with_wheel(chapter: str | None, wheel: bytes) -> Any:
    """The first cell of a stand-alone notebook, which carries the package inside it."""
    prepare = PREPARE.format(chapter=chapter) if chapter else ""
    encoded = base64.b64encode(wheel).decode()
    return _cell(FROM_WHEEL.format(title=TITLE, wheel=encoded, prepare=prepare))


def is_first_cell(cell: Any) -> bool:
    # It is known by its text, since some editors drop a cell's id and metadata.
    return bool(cell.cell_type == "code" and cell.source.startswith(TITLE))


def fold(cell: Any) -> None:
    """Hide a cell's code in JupyterLab and VS Code, and in Colab, which shows its `@title`."""
    cell.metadata.update(cellView="form", jupyter={"source_hidden": True})


def _cell(source: str) -> Any:
    cell = nbformat.v4.new_code_cell(source, id="set-up")
    fold(cell)
    return cell
