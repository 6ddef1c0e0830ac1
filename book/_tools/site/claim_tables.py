"""The records as Markdown: the evidence page, and the table of what has run where."""

import html
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from book._tools.evidence.matching import Run
from book._tools.evidence.notebook import Notebook, is_contradicted
from book._tools.evidence.runs import gpus_first
from book._tools.evidence.views import name_of
from stepwatch._core.display import badge, html_table
from stepwatch.teaching.claims import FAILS, HOLDS, INCONCLUSIVE, NEEDS, TONES, Claim

# Each chapter, with the run that is in each machine's record.
Book = Sequence[tuple[Notebook, Sequence[Run]]]

TALLIED = {HOLDS: "held", INCONCLUSIVE: "inconclusive", FAILS: "did not hold"}


class Result(NamedTuple):
    run: Run
    claim: Claim
    cell_has_changed: bool


# Each claim that a chapter makes today, with what each machine found of it.
Results = list[tuple[Claim, list[Result]]]


def summary(book: Book) -> str:
    """A table that counts each chapter's claims and their verdicts."""
    rows = [["Chapter", "Claims", "Results on GPUs", "Results on CPUs", "Unmeasured"]]
    for chapter, _ in book:
        claims = _results_of(chapter, book)
        results = [result for _, found in claims for result in found]
        on_gpus = _tally([result for result in results if result.run.gpu])
        on_cpus = _tally([result for result in results if not result.run.gpu])
        unmeasured = sum(_is_unmeasured(found) for _, found in claims)
        title = f"{chapter.number}. {_text(chapter.title)}"
        rows.append([title, str(len(claims)), on_gpus, on_cpus, str(unmeasured)])
    return f'<div class="sw-evidence sw-summary">{html_table(rows)}</div>'


def evidence_page(book: Book) -> str:
    """Every claim with each machine's verdict, those that did not hold first."""
    results = [(chapter, _results_of(chapter, book)) for chapter, _ in book]
    parts = ["## Claims that did not hold", _disagreements(results)]
    for chapter, found in results:
        listed = "".join(_claim_block(chapter, *each) for each in found)
        parts += [f"## {chapter.title}", _folded(f"Its {len(found)} claims", listed)]
    return "\n\n".join([*parts, "## The runs", _folded("Dates and versions", _runs_table(book))])


def coverage(book: Book) -> str:
    """A table of the hardware that has run each chapter."""
    rows = [["Hardware", "Chapters run as they stand", "Run with earlier code"]]
    for machine in _machines(book).values():
        ran = _runs_on(machine.hardware, book)
        current = _ranges(chapter for chapter, run in ran if run.is_current)
        earlier = _ranges(chapter for chapter, run in ran if not run.is_current)
        rows.append([_text(name_of(machine)), current, earlier])
    never_run, only_earlier = [], []
    for chapter, runs in book:
        if not any(run.gpu for run in runs):
            never_run.append(chapter)
        elif not any(run.gpu and run.is_current for run in runs):
            only_earlier.append(chapter)
    remarks = []
    if never_run:
        remarks.append(f"**No GPU has run** these chapters: {_ranges(never_run)}.")
    if only_earlier:
        remarks.append(f"A GPU has run **only earlier code** of these: {_ranges(only_earlier)}.")
    return f'<div class="sw-evidence">{html_table(rows)}</div>\n\n{" ".join(remarks)}'


def _results_of(chapter: Notebook, book: Book) -> Results:
    """Each of a chapter's claims, with the result of each machine that could test it."""
    # A machine may have checked a claim while it stood in another chapter.
    homes = [chapter.name, *chapter.moved_cells]
    runs_by_chapter = {each.name: runs for each, runs in book}
    runs = [run for home in homes for run in runs_by_chapter.get(home, [])]
    results = []
    for asked in chapter.claims:
        found: dict[str, Result] = {}
        for run in gpus_first(runs):
            claim, cell_has_changed = run.verdict_on(asked.id)
            if claim and (claim.verdict != NEEDS or claim.stand_in):
                found.setdefault(run.hardware, Result(run, claim, cell_has_changed))
        results.append((asked, [*found.values()]))
    return results


def _is_unmeasured(results: list[Result]) -> bool:
    return all(result.claim.verdict == NEEDS for result in results)


def _tally(results: list[Result]) -> str:
    """Such as "3 held, 1 inconclusive (2 †)"."""
    counts = Counter(result.claim.verdict for result in results)
    words = [f"{counts[verdict]} {word}" for verdict, word in TALLIED.items() if counts[verdict]]
    text = ", ".join(words) or "none"
    changed = sum(result.cell_has_changed for result in results if result.claim.verdict in TALLIED)
    return f'{text} <span class="sw-muted">({changed} †)</span>' if changed else text


def _disagreements(results: list[tuple[Notebook, Results]]) -> str:
    listed = [
        _claim_block(chapter, asked, found)
        for chapter, each in results
        for asked, found in each
        if any(is_contradicted(result.claim) for result in found)
    ]
    return "".join(listed) or "No recorded machine contradicts a claim that the book makes today."


def _claim_block(chapter: Notebook, asked: Claim, found: list[Result]) -> str:
    link = f'<a href="../notebooks/{chapter.name}.html#{asked.id}">{_text(asked.text)}</a>'
    lines = [_result_line(result) for result in found]
    if _is_unmeasured(found):
        lines.insert(0, f"Not yet measured. It needs {_text(asked.hardware)}.")
    items = "".join(f"<li>{line}</li>" for line in lines)
    return f'<div class="sw-results">{link}<ul>{items}</ul></div>'


def _result_line(result: Result) -> str:
    claim, machine = result.claim, _text(name_of(result.run))
    if result.cell_has_changed:
        machine += " †"
    label = "" if claim.stand_in else badge(" ".join(claim.label.split()), TONES[claim.verdict])
    return f'{machine} {label} <span class="sw-muted">{_text(claim.findings)}</span>'


def _machines(book: Book) -> dict[str, Run]:
    """One run of each machine, those of GPUs first."""
    runs = (run for _, runs in book for run in runs)
    return {run.hardware: run for run in gpus_first(runs)}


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


def _ranges(chapters: Iterable[Notebook]) -> str:
    """The chapters' numbers, such as "1 to 4, 7, 8"."""
    numbers = [chapter.number for chapter in chapters]
    said = []
    # Consecutive numbers are all the same distance from their places in the list.
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        span = [str(number) for _, number in pairs]
        said += [f"{span[0]} to {span[-1]}"] if len(span) > 2 else span
    return ", ".join(said)


def _folded(label: str, content: str) -> str:
    return f"<details><summary>{label}</summary>{content}</details>"


def _text(text: str) -> str:
    """Escape text and put it on one line, since a blank line would end the HTML in Markdown."""
    return html.escape(" ".join(text.split()))
