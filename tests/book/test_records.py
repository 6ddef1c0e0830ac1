"""Record files, and the pages that are made of them."""

import json
import os
import re

import pytest

from book._tools.checkout import BookError
from book._tools.evidence.records import put_entry, read_records, record_of, record_path
from book._tools.evidence.runs import verdicts_of
from book._tools.site import claim_tables
from tests.book.tiny import claim_output, contents, kept, made_up_run


def record(*outputs, **run):
    return record_of(made_up_run(*outputs or [claim_output()], **run))


def merge_record(folder, new):
    put_entry(folder, new, *new["chapters"])
    return record_path(folder, new["hardware"])


def test_an_interrupted_write_loses_nothing(tmp_path, monkeypatch):
    merge_record(tmp_path, record())
    before = contents(tmp_path)

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        merge_record(tmp_path, record(name="02_other"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[]", "no format version"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2.*Update"),
        (lambda text: text.replace('"holds"', '"maybe"'), "verdict"),
        (lambda text: text.replace('"claims"', '"clams"'), "'claims' is a required"),
    ],
)
def test_a_bad_record_is_named_and_not_overwritten(tmp_path, damage, message):
    path = merge_record(tmp_path, record())
    path.write_text(damage(path.read_text()))
    before = contents(tmp_path)
    for use in (lambda: read_records(tmp_path), lambda: merge_record(tmp_path, record())):
        with pytest.raises(BookError, match=rf"test-cpu\.json.*{message}"):
            use()
    assert contents(tmp_path) == before


def test_a_record_saved_on_windows_opens(tmp_path):
    text = json.dumps(record(), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "test-cpu.json").write_bytes(text.encode("utf-8-sig"))
    assert read_records(tmp_path) == [record()]


def test_a_duplicate_id_is_not_recorded():
    with pytest.raises(BookError, match="Rename: a"):
        record(claim_output("a"), claim_output("a"))


def cells_of(table):
    return [re.sub("<.*?>", "", cell) for cell in re.findall(r"<td.*?>(.*?)</td>", table)]


def book_of(root, chapter, *runs):
    for each in runs:
        kept(root, chapter, each)
    return [(chapter, verdicts_of(root, chapter))]


def test_the_evidence_page_shows_gaps_disagreement_and_earlier_code(tmp_path):
    chapter = made_up_run(claim_output("a"), claim_output("b"))
    failed = claim_output("a", "does not hold here")
    gpu = made_up_run(failed, code="x = 0", hardware="<GPU>", gpu=True)
    book = book_of(tmp_path, chapter, gpu, chapter)
    disagreeing, listed = claim_tables.evidence_page(book).split("## ")[1:3]
    first, second = (each.split("<li>")[1:] for each in listed.split('class="sw-results"')[1:])
    on_gpu, on_cpu = first
    assert (on_gpu.startswith("&lt;GPU&gt; †"), "does not hold here" in on_gpu) == (True, True)
    assert (on_cpu.startswith("CPU: Test CPU <"), "holds" in on_cpu) == (True, True)
    assert [line.partition(" <")[0] for line in second] == ["CPU: Test CPU"]
    assert re.findall(r'html#(\w+)"', disagreeing) == ["a"]
    assert cells_of(claim_tables.summary(book)) == [
        "1. Tiny",
        "2",
        "1 did not hold (1 †)",
        "2 held",
        "0",
    ]

    table, remark = claim_tables.coverage(book).split("\n\n")
    assert cells_of(table) == ["&lt;GPU&gt;", "", "1", "CPU: Test CPU", "1", ""]
    assert remark == "A GPU has run **only earlier code** of these: 1."


def test_the_lack_of_a_gpu_is_shown_and_a_stand_in_is_not_counted(tmp_path):
    model = {"name": "a model", "verdict": "holds", "evidence": "3×", "figures": {}}
    chapter = made_up_run(claim_output("a", "needs", model, hardware="a CUDA GPU"))
    book = book_of(tmp_path, chapter, chapter)
    page = claim_tables.evidence_page(book)
    assert "Not yet measured. It needs a CUDA GPU." in page
    assert ("On a model, not a GPU: holds" in page, "sw-badge" in page) == (True, False)
    assert cells_of(claim_tables.summary(book)) == ["1. Tiny", "1", "none", "none", "1"]
    assert "**No GPU has run** these chapters: 1." in claim_tables.coverage(book)


def test_chapters_in_a_row_are_a_range(tmp_path):
    runs = [made_up_run(claim_output(), name=f"0{number}_tiny") for number in (1, 2, 3, 5, 6, 8)]
    book = [book_of(tmp_path, run, run)[0] for run in runs]
    assert cells_of(claim_tables.coverage(book))[1] == "1 to 3, 5, 6, 8"
