"""Checking a notebook that a reader ran elsewhere, and making a run of the book from it."""

import base64
import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output

from book._tools.checkout import BookError, check_format
from book._tools.evidence.fingerprint import code_hash
from book._tools.evidence.keeping import ids_by_code, released_ids, restore_ids
from book._tools.evidence.notebook import ORIGIN, STAMP, Notebook, read_chapters
from book._tools.evidence.records import Record, parse_record, record_of
from book._tools.evidence.runs import kept_notebooks
from stepwatch.teaching.chapter import MIME_TYPE as MACHINE_TYPE
from stepwatch.teaching.claims import MIME_TYPE as CLAIM_TYPE

# The metadata in which a stand-alone notebook says what code it was made from.
DOWNLOAD_ORIGIN = "stepwatch_origin"
DOWNLOAD_FORMAT = 1
NO_CODE = code_hash([])
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
RERUN = "Restart the kernel, run all the cells, and save or download it again."


def origin_of(chapter: Notebook) -> dict[str, Any]:
    """The metadata by which a download of this chapter is recognised when it comes back."""
    return {
        "format": DOWNLOAD_FORMAT,
        "code": chapter.code_hash,
        "experiments": _hash_of(_experiments(chapter)),
        "cells": ids_by_code(chapter),  # since some editors drop the ids
    }


def check_reader_run(ran: Notebook, root: Path) -> tuple[Notebook, Record, Notebook]:
    """The chapter that was run, the run's record, and what may be kept of its notebook.

    It raises unless `ran` holds one whole run, at full size, of a chapter's own experiments.
    """
    try:
        chapter = _chapter_of(ran, read_chapters(root))
        _check_outputs(ran, chapter)
        _check_it_is_new(ran, [chapter, *kept_notebooks(root, chapter.name)])
        record = record_of(ran, chapter.name, _original_hash(ran, chapter))
        content = json.dumps(record, allow_nan=False).encode()
        return chapter, parse_record(content, ran.source, RERUN), _plain_copy(ran, chapter)
    except (TypeError, KeyError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise BookError(f"{ran.source} has a damaged output ({error}). {RERUN}") from None


def plain_output(output: Any) -> Any:
    """An output's data, image or plain text alone, or None. Warnings go, since they hold paths."""
    if output.output_type == "stream":
        return new_output("stream", text=output.text) if output.name == "stdout" else None
    data = output.get("data", {})
    kept = {kind: data[kind] for kind in ("text/plain", CLAIM_TYPE, MACHINE_TYPE) if data.get(kind)}
    image = base64.b64decode(data.get("image/png", ""))
    if image.startswith(PNG_SIGNATURE):
        kept["image/png"] = base64.b64encode(image).decode()
    return new_output("display_data", kept) if kept else None


def _plain_copy(ran: Notebook, chapter: Notebook) -> Notebook:
    """The book's cells with plain outputs, and none that the reader wrote or any metadata."""
    origin = ran.node.metadata.get(DOWNLOAD_ORIGIN, {})
    restore_ids(ran, chapter, origin.get("cells"))
    experiments = {cell.id for cell in _experiments(ran)}
    book_cells = ids_by_code(chapter) | released_ids(chapter.name) | origin.get("cells", {})
    cells = [
        new_code_cell(
            cell.source, id=cell.id, outputs=[*filter(None, map(plain_output, cell.outputs))]
        )
        for cell in ran.code_cells
        if not _is_harmless(cell.source)
        and (cell.id in experiments or _hash_of([cell]) in book_cells)
    ]
    copy = Notebook(nbformat.writes(new_notebook(cells=cells)).encode(), ran.source)
    commit = re.fullmatch("[0-9a-f]{40}", str(origin.get("commit")))
    copy.note(ORIGIN, by="reader", commit=commit and commit[0])
    copy.stamp()
    return copy


def _chapter_of(ran: Notebook, chapters: Sequence[Notebook]) -> Notebook:
    """The chapter that was run, known by its claims, since browsers and Colab rename files."""
    named = _quoted_names(ran)
    topics = {claim.id.partition(".")[0] for claim in ran.claims if claim.id in named}

    def likeness(chapter: Notebook) -> tuple[int, int]:
        # A chapter that has been rewritten may keep none of its claims' ids, but keeps their topic.
        ids = [claim.id for claim in chapter.claims]
        return sum(id in named for id in ids), sum(id.partition(".")[0] in topics for id in ids)

    best = max(chapters, key=likeness)
    if likeness(best) == (0, 0):
        raise BookError(f"{ran.source} is not a chapter of this book. Give one that you have run.")
    return best


def _check_outputs(ran: Notebook, chapter: Notebook) -> None:
    run = ran.run_info
    if run is None:
        raise BookError(
            f"{ran.source} does not hold the output that names its machine. {RERUN} In Colab, "
            '"Omit code cell output" has to be off, under Edit > Notebook settings.'
        )
    if run["quick"]:
        raise BookError(f"{ran.source} ran at the quick size. Unset STEPWATCH_QUICK. {RERUN}")
    expected = _quoted_names(ran) & {claim.id for claim in chapter.claims}
    absent = sorted(expected - {claim.id for claim in ran.claims})
    # Once every claim is there, an error further down is in the reader's own work.
    for cell in ran.code_cells if absent else _experiments(ran):
        if errors := [each for each in cell.outputs if each.output_type == "error"]:
            raise BookError(
                f"{ran.source} stopped at an error ({errors[0].ename}: {errors[0].evalue[:200]}). "
                f"{RERUN} If it comes back, please report it."
            )
    # The earliest outputs do not name their run, so only the recorder's stamp can vouch for them.
    if not run.get("run") and not ran.matches_stamp:
        raise BookError(f"{ran.source} holds the book's own outputs, from an old release. {RERUN}")
    if ran.run_ids_of_claims - {run.get("run")}:
        raise BookError(
            f"{ran.source} mixes outputs from several runs, perhaps on other hardware. {RERUN}"
        )
    if absent:
        raise BookError(f"{ran.source} has no result for {', '.join(absent[:3])}. {RERUN}")


def _check_it_is_new(ran: Notebook, others: Sequence[Notebook]) -> None:
    for other in others:
        # A chapter that was run and saved in place no longer matches its stamp.
        is_the_books = (other.origin or {}).get("by") != "reader" and other.matches_stamp
        if is_the_books and other.run_info == ran.run_info:
            raise BookError(f"{ran.source} holds the book's own outputs. {RERUN}")


def _original_hash(ran: Notebook, chapter: Notebook) -> str:
    """The hash that the chapter had when the reader's copy was made."""
    known = [origin_of(chapter)]
    if origin := ran.node.metadata.get(DOWNLOAD_ORIGIN):
        check_format(origin.get("format"), DOWNLOAD_FORMAT, ran.source)
        known.append(origin)
    for each in known:
        if each.get("experiments") == _hash_of(_experiments(ran)):
            return str(each["code"])
    # A committed notebook of an earlier release, with its exercises untouched.
    with contextlib.suppress(BookError):  # from a cell that is not Python
        if ran.node.metadata.get(STAMP, {}).get("code") == ran.code_hash:
            return ran.code_hash
    own = [_hash_of([cell]) for cell in _experiments(chapter)]
    where = "A cell is missing, or has moved."
    for cell in _experiments(ran):
        if _hash_of([cell]) not in [*own, NO_CODE]:
            where = f"This cell is new or changed:\n{cell.source.strip()[:120]}"
            break
    raise BookError(
        f"The experiments in {ran.source} differ from those of {chapter.name}, so their results "
        "are not the book's claims. Run a fresh copy, and change nothing above its exercises. "
        + where
    )


def _experiments(notebook: Notebook) -> list[Any]:
    """The code cells up to the last that showed a claim. Readers write in those that follow."""
    cells = list(notebook.code_cells)
    while cells and not any(CLAIM_TYPE in output.get("data", {}) for output in cells[-1].outputs):
        cells.pop()
    return cells


def _hash_of(cells: Sequence[Any]) -> str | None:
    try:
        return code_hash(cell.source for cell in cells if not _is_harmless(cell.source))
    except SyntaxError:
        return None


def _is_harmless(source: str) -> bool:
    """Whether a cell is one such as `!nvidia-smi`, which changes no experiment."""
    return all(re.match(r"\s*(!|#|%pip (list|show)|$)", line) for line in source.splitlines())


def _quoted_names(notebook: Notebook) -> set[str]:
    """The strings in a notebook's code that could be the ids of claims."""
    return {id for cell in notebook.code_cells for id in re.findall(r'"([\w.-]+)"', cell.source)}
