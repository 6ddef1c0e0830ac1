"""The records as Markdown: the evidence page, and the table of what has run where."""

import html
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from book._tools.evidence.notebook import Notebook, is_contradicted
from book._tools.evidence.runs import Run
from book._tools.evidence.views import name_of
from stepwatch._core.display import badge, html_table
from stepwatch.teaching.claims import FAILS, HOLDS, INCONCLUSIVE, NEEDS, TONES, Claim

Book = Sequence[tuple[Notebook, Sequence[Run]]]

TALLIED = {HOLDS: "held", INCONCLUSIVE: "inconclusive", FAILS: "did not hold"}


class Result(NamedTuple):
    run: Run
    claim: Claim
    is_earlier: bool


# Each claim that a chapter makes today, with what each machine found of it.
Results = list[tuple[Claim, list[Result]]]


def summary(book: Book) -> str:
    rows = [["Chapter", "Claims", "Results on GPUs", "Results on CPUs", "Unmeasured"]]
    for chapter, _ in book:
        found = _results_of(chapter, book)
        every = [result for _, each in found for result in each]
        tallies = (_tally([it for it in every if it.run.gpu == gpu]) for gpu in (True, False))
        unmeasured = sum(all(it.claim.verdict == NEEDS for it in each) for _, each in found)
        title = f"{_number_of(chapter)}. {_text(chapter.title)}"
        rows.append([title, str(len(found)), *tallies, str(unmeasured)])
    return f'<div class="sw-evidence sw-summary">{html_table(rows)}</div>'


def evidence_page(book: Book) -> str:
    results = [(chapter, _results_of(chapter, book)) for chapter, _ in book]
    parts = ["## Claims that did not hold", _disagreements(results)]
    for chapter, found in results:
        listed = "".join(_listed(chapter, *each) for each in found)
        parts += [f"## {chapter.title}", _folded(f"Its {len(found)} claims", listed)]
    return "\n\n".join([*parts, "## The runs", _folded("Dates and versions", _runs_table(book))])


def coverage(book: Book) -> str:
    """A table of the hardware that has run each chapter."""
    rows = [["Hardware", "Chapters run as they stand", "Run with earlier code"]]
    for machine in _machines(book).values():
        numbers: dict[bool, list[int]] = {True: [], False: []}
        for chapter, run in _runs_on(machine.hardware, book):
            numbers[run.is_current].append(_number_of(chapter))
        rows.append([_text(name_of(machine)), *map(_ranges, numbers.values())])
    gpus = [(each, [run for run in runs if run.gpu]) for each, runs in book]
    remarks = []
    if unrun := [_number_of(each) for each, runs in gpus if not runs]:
        remarks.append(f"**No GPU has run** these chapters: {_ranges(unrun)}.")
    if old := [each for each, runs in gpus if runs and not any(run.is_current for run in runs)]:
        numbers_of_old = _ranges(map(_number_of, old))
        remarks.append(f"A GPU has run **only earlier code** of these: {numbers_of_old}.")
    return f'<div class="sw-evidence">{html_table(rows)}</div>\n\n{" ".join(remarks)}'


def _results_of(chapter: Notebook, book: Book) -> Results:
    """A machine that lacked the hardware for a claim, and had no stand-in for it, is left out."""
    # A machine may have checked a claim while it stood in another chapter.
    homes = [chapter.name, *chapter.moved_cells]
    runs = [run for home in homes for each, runs in book if each.name == home for run in runs]
    results = []
    for asked in chapter.claims:
        found: dict[str, Result] = {}
        for run in sorted(runs, key=lambda run: (not run.gpu, run.slug)):
            claim, is_earlier = run.verdict_on(asked.id)
            if claim and (claim.verdict != NEEDS or claim.stand_in):
                found.setdefault(run.hardware, Result(run, claim, is_earlier))
        results.append((asked, [*found.values()]))
    return results


def _tally(results: list[Result]) -> str:
    counts = Counter(it.claim.verdict for it in results)
    said = [f"{counts[verdict]} {word}" for verdict, word in TALLIED.items() if counts[verdict]]
    earlier = sum(it.is_earlier for it in results if it.claim.verdict in TALLIED)
    return (", ".join(said) or "none") + f' <span class="sw-muted">({earlier} †)</span>' * bool(
        earlier
    )


def _disagreements(results: list[tuple[Notebook, Results]]) -> str:
    listed = [
        _listed(chapter, asked, found)
        for chapter, each in results
        for asked, found in each
        if any(is_contradicted(result.claim) for result in found)
    ]
    return "".join(listed) or "No recorded machine contradicts a claim that the book makes today."


def _listed(chapter: Notebook, asked: Claim, found: list[Result]) -> str:
    link = f'<a href="../notebooks/{chapter.name}.html#{asked.id}">{_text(asked.text)}</a>'
    lines = [_line(result) for result in found]
    if all(result.claim.verdict == NEEDS for result in found):
        lines.insert(0, f"Not yet measured. It needs {_text(asked.hardware)}.")
    items = "".join(f"<li>{line}</li>" for line in lines)
    return f'<div class="sw-results">{link}<ul>{items}</ul></div>'


def _line(result: Result) -> str:
    claim, machine = result.claim, _text(name_of(result.run)) + " †" * result.is_earlier
    label = "" if claim.stand_in else badge(" ".join(claim.label.split()), TONES[claim.verdict])
    return f'{machine} {label} <span class="sw-muted">{_text(claim.findings)}</span>'


def _machines(book: Book) -> dict[str, Run]:
    """One run of each machine, those of GPUs first."""
    runs = (run for _, runs in book for run in runs)
    return {run.hardware: run for run in sorted(runs, key=lambda run: (not run.gpu, run.slug))}


def _runs_on(hardware: str, book: Book) -> list[tuple[Notebook, Run]]:
    return [(chapter, run) for chapter, runs in book for run in runs if run.hardware == hardware]


def _runs_table(book: Book) -> str:
    rows = [["Hardware", "Chapter", "Date and commit", "Versions"]]
    for hardware in _machines(book):
        for chapter, run in _runs_on(hardware, book):
            entry = run.entry
            host = f", with {entry['cpu']}, {entry['cores']} cores" if run.gpu else ""
            when = f"{run.date[:10]} {(run.origin.get('commit') or '')[:7]}"
            versions = ", ".join(f"{library} {v}" for library, v in entry["versions"].items())
            url = f"../notebooks/{chapter.name}.html?machine={run.slug}"
            link = f'<a href="{url}">{_text(chapter.title)}</a>'
            rows.append([_text(name_of(run) + host), link, _text(when), _text(versions)])
    return f'<div class="sw-evidence">{html_table(rows)}</div>'


def _number_of(chapter: Notebook) -> int:
    return int(chapter.name[:2])


def _ranges(numbers: Iterable[int]) -> str:
    """Such as "1 to 4, 7, 8"."""
    said = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        said += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return ", ".join(said)


def _folded(label: str, content: str) -> str:
    return f"<details><summary>{label}</summary>{content}</details>"


def _text(text: str) -> str:
    """On one line, since after a blank one Markdown would stop treating the page as HTML."""
    return html.escape(" ".join(text.split()))
