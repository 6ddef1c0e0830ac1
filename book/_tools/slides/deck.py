"""Slides as a web page that needs no network."""

import re
import shutil
from html import escape
from pathlib import Path

from pygments.formatters import HtmlFormatter

from book._tools.checkout import ROOT, BookError, write_atomically
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.runs import Run
from book._tools.slides.exhibits import Exhibit, Exhibits
from book._tools.slides.markup import MARKDOWN
from book._tools.slides.source import Slide, read_deck

ASSETS = Path(__file__).with_name("assets")
PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} | Measure Twice</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="assets/reveal/reveal.css">
<link rel="stylesheet" href="assets/slides.css">
<style>{colours}</style>
</head>
<body class="fitting">
<div class="reveal"><div class="slides">
{slides}
</div></div>
<script src="assets/reveal/reveal.js"></script>
<script src="assets/reveal/notes.js"></script>
<script src="assets/slides.js"></script>
<script src="assets/mathjax/tex-svg.js"></script>
</body>
</html>
"""
KEYS = "→ next &emsp; S speaker's notes &emsp; F full screen &emsp; O overview"


def write_decks(root: Path, chapters: list[tuple[Notebook, list[Run]]], folder: Path) -> None:
    """The folder is complete in itself."""
    shutil.copytree(ASSETS, folder / "assets", dirs_exist_ok=True)
    shutil.copytree(ROOT / "book/_static/mathjax", folder / "assets/mathjax", dirs_exist_ok=True)
    for chapter, runs in chapters:
        page = page_of(read_deck(root, chapter.name), chapter, runs)
        write_atomically(folder / f"{chapter.name}.html", page.encode())


def page_of(deck: list[Slide], chapter: Notebook, runs: list[Run]) -> str:
    exhibits = Exhibits(chapter, runs)
    sections = [_section(slide, exhibits, is_title=slide is deck[0]) for slide in deck]
    colours = HtmlFormatter(style="a11y-light", nobackground=True).get_style_defs(".code")
    return PAGE.format(title=escape(chapter.title), colours=colours, slides="\n".join(sections))


def _section(slide: Slide, exhibits: Exhibits, is_title: bool) -> str:
    parts = []
    for piece in re.split(r"^(@.*)", slide.body, flags=re.M):
        if not piece.startswith("@"):
            parts.append(Exhibit(MARKDOWN.render(piece)))
            continue
        try:
            parts.append(exhibits.for_line(piece))
        except (BookError, ValueError) as error:
            raise BookError(f"{slide.place}, at `{piece}`: {error}") from None
    sources = "; ".join(dict.fromkeys(part.source for part in parts if part.source))
    footer = KEYS if is_title else escape(sources and f"From {sources}")
    notes = MARKDOWN.render(slide.notes) + "".join(part.notes for part in parts)
    return (
        f'<section{" class=title" * is_title}><div class="frame">'
        f"<h2>{MARKDOWN.renderInline(slide.title)}</h2>"
        f"<main>{''.join(part.html for part in parts)}</main><footer>{footer}</footer></div>"
        f'<aside class="notes">{notes}</aside></section>'
    )
