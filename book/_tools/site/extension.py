"""A Sphinx extension that fills in the pages, and writes the downloads and slides beside them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import nbformat
from sphinx.application import Sphinx
from sphinx.errors import ConfigError

from book._tools.checkout import (
    DOWNLOADS,
    LEARNER,
    NOTEBOOKS,
    RECORDS,
    SLIDES,
    BookError,
    find_chapters,
)
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.records import read_records
from book._tools.evidence.runs import runs_of
from book._tools.site import downloads, search, switch
from book._tools.site.address import check_first_cells, read_address
from book._tools.site.parts import Parts
from book._tools.slides.deck import write_decks


@contextlib.contextmanager
def _stopping_the_build() -> Iterator[None]:
    try:
        yield
    except BookError as error:
        raise ConfigError(str(error)) from None


@_stopping_the_build()
def begin(app: Sphinx) -> None:
    root, site = Path(app.srcdir), Path(app.outdir)
    check_first_cells(root)  # Otherwise a Colab button would open a broken chapter.
    read_records(root / RECORDS)
    if app.builder.format == "html":  # First, so that a slide that is broken fails at once.
        chapters = map(Notebook.read, find_chapters(root))
        write_decks(root, [(each, runs_of(root, each)) for each in chapters], site / SLIDES)
    parts = Parts(root, site)
    app.connect("source-read", lambda app, name, source: fill_in(parts, name, source))


@_stopping_the_build()
def fill_in(parts: Parts, name: str, source: list[str]) -> None:
    if Path(name).parent == NOTEBOOKS:
        source[0] = _chapter_page(Notebook(source[0].encode(), Path(f"{name}.ipynb")), parts)
    else:
        source[0] = parts.fill_in(source[0])


def write_extras(app: Sphinx, failure: Exception | None) -> None:
    if failure or app.builder.format != "html":
        return
    root, site = Path(app.srcdir), Path(app.outdir)
    link = read_address(root).url_of
    _, wheel = downloads.build_wheel(root)
    downloads.offer(downloads.check_notebook(wheel), site / DOWNLOADS / downloads.CHECK)
    for path in find_chapters(root):
        chapter = Notebook.read(path)
        downloads.offer(downloads.stand_alone(chapter, wheel, link), site / DOWNLOADS / path.name)
        downloads.offer(downloads.for_learners(chapter, wheel, link), site / LEARNER / path.name)
    search.write_entries(site, app.env.found_docs)


def _chapter_page(notebook: Notebook, parts: Parts) -> str:
    runs = runs_of(parts.root, notebook)
    first, *cells = switch.cells_with_outputs(notebook, runs, parts.url_of)
    title, _, first.source = first.source.partition("\n")
    top = nbformat.v4.new_markdown_cell(f"{title}\n\n{parts.actions(notebook)}")
    control = [switch.html_cell(switch.switch(notebook, runs))] if runs else []
    notebook.node.cells = [top, *control, first, *cells]
    return notebook.content.decode()


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_config_value("github_address", "", "env")
    app.connect("builder-inited", begin)
    # Sphinx does not know that a new run changes the pages, so each build reads them all.
    app.connect("env-get-outdated", lambda app, env, *_: env.found_docs)
    app.connect("build-finished", write_extras)
    return {"parallel_read_safe": True}
