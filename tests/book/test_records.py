"""Record files, and the pages that are made of them."""

import json
import os

import pytest

from book._tools import evidence
from book._tools.checkout import BookError
from book._tools.records import merge_record, read_records, record_of
from tests.book.tiny import claim_output, contents, made_up_run


def record(*outputs, **run):
    return record_of(made_up_run(*outputs or [claim_output()], **run))


def test_a_record_keeps_its_other_chapters_and_leaves_other_hardware_alone(tmp_path):
    gpu = merge_record(tmp_path, record(hardware="NVIDIA H100 80GB/HBM3", gpu=True))
    before = gpu.read_bytes()
    merge_record(tmp_path, record(name="02_other"))
    merge_record(tmp_path, record())
    assert (gpu.name, gpu.read_bytes()) == ("nvidia-h100-80gb-hbm3.json", before)
    assert list(read_records(tmp_path)[1]["chapters"]) == ["01_tiny", "02_other"]


def test_an_older_run_does_not_replace_a_newer(tmp_path):
    newer = record(date="2027-01-01T00:00:00+00:00")
    merge_record(tmp_path, newer)
    merge_record(tmp_path, record())
    assert read_records(tmp_path) == [newer]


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


def test_the_evidence_page_shows_gaps_disagreement_and_older_code():
    notebook = made_up_run(claim_output("a"), claim_output("b"))
    gpu = record(claim_output("a", "does not hold here"), code="x = 0", hardware="<GPU>", gpu=True)
    records = [gpu, record_of(notebook)]
    header, first, second = evidence.claims_table(notebook, records).split("<tr>")[1:]
    assert "&lt;GPU&gt;" in header
    _, on_gpu, on_cpu = first.split("<td")[1:]
    assert ("does not hold here" in on_gpu, "older code" in on_gpu) == (True, True)
    assert ("holds" in on_cpu, "older code" in on_cpu) == (True, False)
    assert "not yet measured" in second.split("<td")[2]

    section = evidence.chapter_section(notebook, records)
    assert ("&lt;GPU&gt;" in section, "Test CPU" in section) == (True, False)
    assert evidence.coverage([notebook], records).splitlines()[2:] == [
        "| &lt;GPU&gt; | 1† | 2 |",
        "| Test CPU, no GPU | 1 | 2 |",
        "",
        "A † marks a run from before the chapter's code last changed.",
    ]


def test_the_lack_of_a_gpu_is_shown():
    notebook = made_up_run(claim_output())
    records = [record_of(notebook)]
    assert "not yet measured" in evidence.evidence_page([notebook], records)
    assert "No GPU has been recorded** for *Tiny*" in evidence.coverage([notebook], records)
    assert "not yet been recorded on any other" in evidence.chapter_section(notebook, records)
