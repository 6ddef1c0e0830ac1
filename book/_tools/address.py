"""Set the project's GitHub address, and write it into the first cell of every chapter."""

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from book._tools import first_cell
from book._tools.checkout import ROOT, BookError, find_chapters, write_atomically
from book._tools.stored import Notebook

CONFIG = Path("_config.yml")
SETTING = re.compile(r"""^( +github_address:) *["']?([^\s"'#]*)["']?""", re.MULTILINE)
GITHUB = re.compile(
    r"(?:https://(?:www\.)?github\.com/|git@github\.com:)([\w-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/tree/([\w./-]+?))?/?"
)
LOCAL = re.compile(r"""file:///[^\s"'#\\]+""")


@dataclass(frozen=True)
class Address:
    """`source` is for pip. `files` is OWNER/REPO/blob/BRANCH, and only GitHub has it."""

    source: str | None = None
    files: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not text:
            return cls()
        if LOCAL.fullmatch(text):
            return cls(f"git+{text}")
        if not (match := GITHUB.fullmatch(text)):
            raise BookError(
                f"{text!r} is not a GitHub address. Write https://github.com/OWNER/REPO, and add "
                "/tree/BRANCH unless the branch is main. A file:/// URL does for a trial."
            )
        repository, branch = match[1], match[2] or "main"
        return cls(f"git+https://github.com/{repository}@{branch}", f"{repository}/blob/{branch}")

    def url_of(self, path: str) -> str | None:
        """Where a file of the checkout opens: a notebook on Colab, and the rest on GitHub."""
        is_notebook = path.partition("#")[0].endswith(".ipynb")
        host = "colab.research.google.com/github" if is_notebook else "github.com"
        return f"https://{host}/{self.files}/{path}" if self.files else None


def read_address(root: Path) -> Address:
    return Address.parse(_setting(root)[2])


def set_address(root: Path, text: str | None) -> list[str]:
    """With None, the setting stays as it is. Returns the chapters that were rewritten."""
    setting = _setting(root)
    address = Address.parse(setting[2] if text is None else text)
    outdated = _outdated(root, address)  # Find a damaged notebook before writing anything.
    if text is not None:
        before, after = setting.string[: setting.end(1)], setting.string[setting.end() :]
        write_atomically(root / CONFIG, f"{before} {json.dumps(text)}{after}".encode())
    for notebook in outdated:
        notebook.open_with(first_cell.committed(notebook.name, address.source))
        notebook.node.metadata.pop("accelerator", None)
        if address.files:
            notebook.node.metadata["accelerator"] = "GPU"  # Colab then asks for one.
        notebook.write(notebook.source)
    return [notebook.name for notebook in outdated]


def check_first_cells(root: Path) -> None:
    if names := [notebook.name for notebook in _outdated(root, read_address(root))]:
        raise BookError(
            f"The first cell does not match github_address in {CONFIG}: {', '.join(names)}. "
            "Run `make address`, and commit the notebooks."
        )


def _outdated(root: Path, address: Address) -> list[Notebook]:
    return [
        notebook
        for notebook in map(Notebook.read, find_chapters(root))
        if notebook.node.cells[0].source
        != first_cell.committed(notebook.name, address.source).source
    ]


def _setting(root: Path) -> re.Match[str]:
    if match := SETTING.search((root / CONFIG).read_text("utf-8")):
        return match
    raise BookError(f'{CONFIG} has lost its github_address. Add `github_address: ""` under config.')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help=f'"none" removes it (default: as in {CONFIG})')
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    options = parser.parse_args()
    try:
        changed = set_address(options.root, "" if options.url == "none" else options.url)
    except BookError as error:
        sys.exit(str(error))
    print(f"Rewrote {len(changed)} first cells. Commit and push them." if changed else "No change.")


if __name__ == "__main__":
    main()
