"""A Sphinx extension that fills in the pages, and writes the downloads and slides beside them."""

import re
from html import escape
from pathlib import Path

import nbformat
from sphinx.application import Sphinx
from sphinx.errors import ConfigError

from book._tools import downloads, evidence
from book._tools.address import Address, check_first_cells, read_address
from book._tools.checkout import DOWNLOADS, NOTEBOOKS, RECORDS, SLIDES, BookError, find_chapters
from book._tools.records import read_records
from book._tools.slides.deck import write_decks
from book._tools.stored import Notebook
from stepwatch.measuring import claims
from stepwatch.teaching import chapter


def check_checkout(app: Sphinx) -> None:
    try:
        check_first_cells(Path(app.srcdir))  # Otherwise a Colab button would open a broken chapter.
        read_records(Path(app.srcdir) / RECORDS)
    except BookError as error:
        raise ConfigError(str(error)) from None


def fill_in(app: Sphinx, name: str, source: list[str]) -> None:
    root = Path(app.srcdir)
    try:
        if Path(name).parent == NOTEBOOKS:
            source[0] = _chapter_page(Notebook(source[0].encode(), Path(f"{name}.ipynb")), root)
        else:
            source[0] = re.sub(
                r"<!-- (\w+) ?(\d*) -->", lambda it: _part(root, *it.groups()), source[0]
            )
    except BookError as error:
        raise ConfigError(str(error)) from None


def write_extras(app: Sphinx, failure: Exception | None) -> None:
    if failure or app.builder.format != "html":
        return
    root, site = Path(app.srcdir), Path(app.outdir)
    chapters, address = [*map(Notebook.read, find_chapters(root))], read_address(root)
    _, wheel = downloads.build_wheel(root)
    downloads.check_notebook(wheel).write(site / DOWNLOADS / downloads.CHECK)
    for each in chapters:
        alone = downloads.stand_alone(each, wheel, address.url_of)
        alone.write(site / DOWNLOADS / each.source.name)
    write_decks(chapters, site / SLIDES)


def actions(notebook: Notebook, address: Address) -> str:
    """The row of buttons under a chapter's title."""
    file = notebook.source.name
    links = [f'<a href="../{DOWNLOADS}/{file}" download>Download the notebook</a>']
    if colab := address.url_of(f"{NOTEBOOKS}/{file}"):
        links.append(f'<a href="{escape(colab)}">Open in Colab</a>')
    links.append(f'<a href="../{SLIDES}/{notebook.name}.html">Slides</a>')
    return f'<p class="sw-actions">{" ".join(links)}</p>'


def _chapter_page(notebook: Notebook, root: Path) -> str:
    first, *_ = notebook.node.cells = notebook.body
    title, _, rest = first.source.partition("\n")
    first.source = f"{title}\n\n{actions(notebook, read_address(root))}\n{rest}"
    section = evidence.chapter_section(notebook, read_records(root / RECORDS))
    notebook.node.cells.append(nbformat.v4.new_markdown_cell(section))
    # These are there for the recorder, and myst-nb warns of every type that it cannot show.
    for cell in notebook.code_cells:
        for output in cell.outputs:
            for mime_type in (claims.MIME_TYPE, chapter.MIME_TYPE):
                output.get("data", {}).pop(mime_type, None)
    return notebook.content.decode()


def _part(root: Path, name: str, number: str) -> str:
    """What stands for a comment such as `<!-- coverage -->` or `<!-- objectives 03 -->`."""
    notebooks = [*map(Notebook.read, find_chapters(root, number.split()))]
    records = read_records(root / RECORDS)
    match name:
        case "coverage":
            return evidence.coverage(notebooks, records)
        case "evidence":
            return evidence.evidence_page(notebooks, records)
        case "objectives":
            return _objectives(notebooks[0], read_address(root))
    raise BookError(f"A page asks for <!-- {name} -->. Choose coverage, evidence or objectives.")


def _objectives(notebook: Notebook, address: Address) -> str:
    listed = notebook.prose.partition("After this chapter you can:")[2].split("\n\n")[1]
    question = notebook.prose.partition("> **Predict.**")[2].partition("\n")[0]
    return (
        f"{actions(notebook, address)}\n\n**Objectives.** Afterwards, they can:\n\n{listed}\n\n"
        f"> **Predict.**{question}"
    )


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_config_value("github_address", "", "env")
    app.connect("builder-inited", check_checkout)
    app.connect("source-read", fill_in)
    app.connect("build-finished", write_extras)
    return {"parallel_read_safe": True}
