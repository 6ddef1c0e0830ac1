"""A chapter's page: the switch between machines, and every machine's outputs under each cell."""

from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import nbformat
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from book._tools.evidence.notebook import Notebook
from book._tools.evidence.outputs import html_of
from book._tools.evidence.runs import Run
from book._tools.evidence.views import Shown, name_of, opening_run, view_of
from stepwatch._core.display import format_seconds
from stepwatch.teaching.claims import Claim

# The tag of a cell whose claims stand in a fold.
FOLDED = "fold-claims"
# The classes that the theme gives each kind of output.
WRAPPERS = {
    "claim": '<div class="output text_html">{}</div>',
    "html": '<div class="output text_html">{}</div>',
    "text": '<div class="output text_plain"><div class="highlight">{}</div></div>',
    "figure": "{}",
}


def switch(chapter: Notebook, runs: Sequence[Run]) -> str:
    """The control, and a line about each run."""
    opening = opening_run(chapter, runs)
    options = "".join(
        f'<option value="{escape(run.slug)}"{" selected" * (run is opening)}>'
        f"{escape(name_of(run))}{' (verdicts only)' * (not run.origin)}"
        f"{' (in part)' * bool(run.of_chapter)}</option>"
        for run in runs
    )
    about = "".join(_for_machines([run], opening, _about(run)) for run in runs)
    return (
        '<div class="sw-switch"><label for="sw-machine">Outputs from</label>'
        f'<select id="sw-machine" autocomplete="off">{options}</select></div>'
        f'<div class="sw-source" aria-live="polite">{about}</div>'
    )


def cells_with_outputs(
    chapter: Notebook, runs: Sequence[Run], url_of: Callable[[bytes], str]
) -> list[Any]:
    """The chapter's cells, with the runs' outputs in a cell of HTML after each, and not its own."""
    views = [(run, view_of(chapter, runs, run)) for run in runs]
    cells = []
    for cell in chapter.body:
        if cell.cell_type != "code":
            cells.append(cell)
            continue
        cells.append(nbformat.from_dict({**cell, "outputs": []}))
        if _has_no_result(cell):
            continue
        # Machines often show the same thing, which the page then holds once.
        machines: dict[str, list[Run]] = {}
        for run, view in views:
            if cell.id in view:
                machines.setdefault(_outputs(view[cell.id], cell, url_of), []).append(run)
        if machines:
            opening = opening_run(chapter, runs)
            claims = filter(None, map(chapter.claim_in, cell.outputs))
            parts = [f'<span id="{escape(claim.id)}"></span>' for claim in claims]
            parts += [_for_machines(each, opening, html) for html, each in machines.items()]
            cells.append(
                html_cell(
                    f'<div class="sw-outputs" data-cell="{escape(cell.id)}">{"".join(parts)}</div>'
                )
            )
    return cells


def _has_no_result(cell: Any) -> bool:
    """Its output, "Writing train.py" or "your turn", speaks only to someone who runs the cell."""
    return cell.source.startswith("%%writefile") or "exercise" in cell.metadata.get("tags", [])


def html_cell(html: str) -> Any:
    # On one line, since after a blank one Markdown would stop treating it as HTML.
    return nbformat.v4.new_markdown_cell(html.replace("\r", "").replace("\n", "&#10;"))


def _for_machines(runs: Sequence[Run], opening: Run, html: str) -> str:
    hidden = "" if any(run is opening for run in runs) else " hidden"
    return f'<div data-machines="{escape(" ".join(run.slug for run in runs))}"{hidden}>{html}</div>'


def _about(run: Run) -> str:
    versions, commit = run.entry["versions"], run.origin.get("commit")
    whose = "A reader's run" if run.by_reader else "Run"
    sentences = [
        f"{whose} on {'a GPU' if run.gpu else 'a CPU, with no GPU,'} on {run.date[:10]}, "
        f"with torch {versions['torch']} and Python {versions['python']}"
        + (f", at commit {commit[:7]}" if commit else "")
        + (" with changes to the package." if run.origin.get("modified") else ".")
    ]
    if seconds := run.entry.get("operator_seconds"):
        sentences.append(f"Its overhead was {format_seconds(seconds)} for each operator.")
    if not run.origin:
        sentences.append("Only its verdicts were kept, so the other outputs are another machine's.")
    if run.of_chapter:
        sentences.append(f"It ran only the cells that were then in chapter {run.of_chapter}.")
    if run.earlier:
        sentences.append("A † marks each output whose code has changed since.")
    return escape(" ".join(sentences))


def _outputs(shown: Shown, cell: Any, url_of: Callable[[bytes], str]) -> str:
    parts = [WRAPPERS[kind].format(html) for kind, html in html_of(shown, cell, url_of)]
    if shown.earlier_code is not None:
        parts.insert(0, _earlier(shown.earlier_code))
    if FOLDED in cell.metadata.get("tags", []):
        parts = [
            f'<details class="sw-more"><summary>{_tally(shown)}</summary>{"".join(parts)}</details>'
        ]
    if shown.borrowed:
        label = (
            f'<p class="sw-borrowed">From another machine, <b>{escape(name_of(shown.run))}</b>, '
            "since the chosen one has no output here.</p>"
        )
        parts.insert(0, label)
    above = _outputs(shown.above, cell, url_of) if shown.above else ""
    return f'{above}<div class="cell_output{" sw-framed" * shown.borrowed}">{"".join(parts)}</div>'


def _tally(shown: Shown) -> str:
    labels = Counter(it.label for it in shown.outputs if isinstance(it, Claim))
    counts = ", ".join(f"{label}: {count}" for label, count in labels.most_common())
    return escape(f"Show the verdicts ({counts})") + " †" * (shown.earlier_code is not None)


def _earlier(code: str) -> str:
    if not code:
        return '<p class="sw-earlier">† Made by earlier code, which was not kept.</p>'
    marked = highlight(code, get_lexer_by_name("python"), HtmlFormatter())
    return (
        '<details class="sw-earlier"><summary>† Made by earlier code</summary>'
        f"<p>The code of this run, where it differs from the page's:</p>{marked}</details>"
    )
