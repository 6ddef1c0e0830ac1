"""What a deck's `@` lines take from its chapter: code, figures, outputs, claims and exercises."""

import base64
import inspect
import io
import shlex
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from bs4 import BeautifulSoup
from PIL import Image

from book._tools.checkout import BookError
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.outputs import html_of
from book._tools.evidence.runs import Run
from book._tools.evidence.views import opening_run, view_of
from book._tools.links import relinked
from book._tools.slides.markup import MARKDOWN, highlighted
from stepwatch.teaching.claims import Claim

MOST_LINES = 12


@dataclass(frozen=True)
class Exhibit:
    """`source` says which machine and which code made it, and `notes` are for the speaker."""

    html: str
    source: str = ""
    notes: str = ""


class Exhibits:
    """With the outputs that the chapter's page opens on."""

    def __init__(self, chapter: Notebook, runs: Sequence[Run]) -> None:
        self._chapter = chapter
        self._view = view_of(chapter, runs, opening_run(chapter, runs)) if runs else {}

    def for_line(self, line: str) -> Exhibit:
        """For example `@code honest-timer "def " return`, or `@figure figure-drift --top=50`."""
        kinds: dict[str, Callable[..., Exhibit]] = {
            "@code": self._code,
            "@figure": self._figure,
            "@drawing": self._drawing,
            "@output": self._output,
            "@claim": self._claim,
            "@predict": self._predict,
            "@exercise": self._exercise,
        }
        kind, *words = shlex.split(line)
        if kind not in kinds:
            raise BookError(f"there is no {kind}. Choose from {', '.join(kinds)}.")
        settings = [word for word in words if word.startswith("--")]
        arguments = [word for word in words if word not in settings]
        options = {name[2:]: int(value) for name, _, value in (s.partition("=") for s in settings)}
        try:
            inspect.signature(kinds[kind]).bind(*arguments, **options)
        except TypeError as error:
            raise BookError(f"{error}. See 'A deck' in book/contributing.md.") from None
        return kinds[kind](*arguments, **options)

    def _code(self, id: str, first: str = "", last: str = "") -> Exhibit:
        cell = self._cell(id)
        code, language = cell.source, "python"
        if cell.cell_type == "markdown":
            fences = [it for it in MARKDOWN.parse(code) if it.type == "fence"]
            if not (fence := next((it for it in fences if first in it.content), None)):
                raise BookError(f"the cell {id} has no block of code with {first!r} in it.")
            code, language = fence.content, fence.info
        return Exhibit(highlighted(_excerpt(code, first, last), language))

    def _figure(self, id: str, *, top: int = 0, bottom: int = 100) -> Exhibit:
        """`top` and `bottom` cut one panel out, in per cent of the figure's height."""

        def url_of(png: bytes) -> str:
            image, cropped = Image.open(io.BytesIO(png)), io.BytesIO()
            upper, lower = (image.height * edge // 100 for edge in (top, bottom))
            image.crop((0, upper, image.width, lower)).save(cropped, "png")
            return f"data:image/png;base64,{base64.b64encode(cropped.getvalue()).decode()}"

        return Exhibit(*self._pick(id, ["figure"], 1, url_of))

    def _drawing(self, id: str, *, top: int = 0, bottom: int = 100) -> Exhibit:
        """A figure that measures nothing on the machine that drew it, and so does not name it."""
        return Exhibit(self._figure(id, top=top, bottom=bottom).html)

    def _output(
        self,
        id: str,
        first: str = "",
        last: str = "",
        *,
        number: int = 1,
        rows: int | None = None,
        width: int | None = None,
    ) -> Exhibit:
        """A table without its notices, or a part of a text, cut to `rows` and `width`."""
        html, source = self._pick(id, ["html", "text"], number, lambda png: "")
        soup = BeautifulSoup(html, "html.parser")
        if soup.table:
            return Exhibit(str(soup.table), source)
        lines = _excerpt(soup.get_text(), first, last, rows).splitlines()
        text = "\n".join(line[:width].rstrip() for line in lines)
        return Exhibit(f'<pre class="printed">{escape(text)}</pre>', source)

    def _claim(self, id: str) -> Exhibit:
        for shown in self._view.values():
            for claim in shown.outputs:
                if isinstance(claim, Claim) and claim.id == id:
                    findings = claim.findings.partition("; claimed")[0]
                    html = f"<p>{escape(claim.text)}</p><p>{claim.badge()} {escape(findings)}</p>"
                    return Exhibit(f'<div class="claim">{html}</div>', shown.source)
        raise BookError(f"the chapter makes no claim {id}. Name one that it does.")

    def _predict(self) -> Exhibit:
        return Exhibit(f'<div class="predict">{_rendered(self._chapter.prediction)}</div>')

    def _exercise(self, id: str) -> Exhibit:
        """The task and its signature. The hint and the solution go to the notes."""
        cells = self._chapter.body
        place = cells.index(stub := self._cell(id))
        if "exercise" not in stub.metadata.get("tags", []):
            raise BookError(f"the cell {id} is not tagged as an exercise. Name one that is.")
        before = next(it for it in reversed(cells[:place]) if it.cell_type == "markdown")
        task = before.source.rpartition("### ")[2].partition("\n")[2]
        help = cells[place + 1].source.partition("\n#")[0].replace("<details>", "<details open>")
        signature = highlighted(stub.source.partition("\n    raise")[0])
        return Exhibit(
            f'<div class="task">{_rendered(task)}{signature}</div>', notes=_rendered(help)
        )

    def _cell(self, id: str) -> Any:
        for cell in self._chapter.body:
            if cell.id == id:
                return cell
        raise BookError(f"the chapter has no cell {id}. Name the cell that took its place.")

    def _pick(
        self, id: str, kinds: list[str], number: int, url_of: Callable[[bytes], str]
    ) -> tuple[str, str]:
        cell, shown = self._cell(id), self._view.get(id)
        found = [
            (html, each.source)
            for each in ([shown.above or shown] if shown else [])
            for kind, html in html_of(each, cell, url_of)
            if kind in kinds
        ]
        if not 1 <= number <= len(found):
            raise BookError(f"the cell {id} has {len(found)} such outputs. Name another cell.")
        return found[number - 1]


def _excerpt(text: str, first: str, last: str, rows: int | None = None) -> str:
    """From the first line that has `first` in it, to the next that has `last`, or to the end."""
    lines = text.strip("\n").splitlines()
    lines = lines[_place_of(first, lines) :][:rows]
    lines = lines[: _place_of(last, lines) + 1] if last else lines
    if len(lines) > MOST_LINES:
        raise BookError(
            f"that is {len(lines)} lines, and a slide takes {MOST_LINES}. "
            "Quote the first and the last line of a shorter part."
        )
    return textwrap.dedent("\n".join(lines))


def _place_of(quoted: str, lines: list[str]) -> int:
    for place, line in enumerate(lines):
        if quoted in line:
            return place
    raise BookError(f"no line has {quoted!r} in it. Quote one that is there now.")


def _rendered(markdown: str) -> str:
    return str(MARKDOWN.render(relinked(markdown, lambda _: None)))
