"""The forms that a trace file takes, and the command that reads one."""

import codecs
import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest

import stepwatch as sw
from stepwatch.cli import main
from stepwatch.inspecting.traces import chrome_json, files
from tests.inspecting import made_traces as made

RUN = made.Run().steps(made.data)
GOOD = RUN.text().encode()
OLD = {"kernel": "Kernel", "cuda_runtime": "Runtime"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def result_of(path, content):
    path.write_bytes(content)
    return sw.read_trace(path).to_dict()


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(GOOD),
        gzip.compress(GOOD[:99]) + gzip.compress(GOOD[99:]),
        codecs.BOM_UTF8 + GOOD,
        gzip.compress(codecs.BOM_UTF8 + GOOD.replace(b"\n", b"\r\n")),
        GOOD.decode().encode("utf-16"),
        json.dumps(
            [each | {"cat": OLD.get(each["cat"], "Operator")} for each in RUN.events]
        ).encode(),
        json.dumps([each | {"ts": str(each["ts"])} for each in RUN.events[::-1]]).encode(),
    ],
    ids=["gzip", "two members", "BOM", "CRLF", "UTF-16", "old list", "shuffled strings"],
)
def test_each_form_gives_the_same_result(path, content):
    assert result_of(path, content) == result_of(path, GOOD)


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        rb"C:\Users\me\train.py(3): step",
        b"C:\\temp\\",
        b'say "hi", twice\nand again',
        b'f({"a": "b", "c": "d"})',
        b'ends in "quotes"',
        b"bell\x07",
        b"bytes \xff\xfe",
    ],
)
def test_a_name_that_pytorch_did_not_escape_changes_no_total(path, name, sort_keys):
    good = json.dumps({"traceEvents": RUN.events}, sort_keys=sort_keys).encode()
    found, expected = result_of(path, good.replace(b"gemm", name, 3)), result_of(path, good)
    assert "mended" in found.pop("notices")[0]
    assert [each["count"] for each in found.pop("top_kernels")] == [37, 3]
    assert found == {key: expected[key] for key in found}


def test_a_path_that_parses_by_accident_is_shown_as_it_was_written(path):
    found = result_of(path, GOOD.replace(b"gemm", rb"C:\temp\new"))
    assert found["top_kernels"][0]["name"] == r"C:\temp\new"


@pytest.mark.parametrize("value", [b"inf", b"-nan", b"", rb'"C:\Users"', b'"a "b" c"'])
def test_broken_values_elsewhere_are_mended(path, value):
    broken = GOOD.replace(b'"correlation"', b'"extra": ' + value + b', "correlation"')
    assert result_of(path, broken)["shares"] == result_of(path, GOOD)["shares"]


def test_an_event_with_no_usable_time_is_left_out_and_said_so(path):
    found = result_of(path, GOOD.replace(b'"dur": 1000,', b'"dur": -1,', 1))
    assert found["kernel_count"] == 39
    assert "1 kernels have no usable time" in found["notices"][0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (gzip.compress(b" \n"), "is empty"),
        (GOOD[:-40], "truncated"),
        (GOOD[: GOOD.index(b"gemm") + 2], "truncated"),
        (GOOD.replace(b"gemm", b'"', 1)[:-40], "truncated"),
        (gzip.compress(GOOD)[:-40], "truncated"),
        (gzip.compress(GOOD)[:-8] + bytes(8), "damaged gzip"),
        (GOOD.replace(b'"pid": 1,', b'"pid": 1 @', 1), "near line 8"),
        (GOOD + GOOD, "more than one trace"),
        (gzip.compress(GOOD) * 2, "more than one trace"),
        (gzip.compress(GOOD + b"\n" + GOOD), "more than one trace"),
        (GOOD[:-40] + GOOD, "more than one trace"),
        ((GOOD.rstrip()[:-1] + b', "traceName": "C:\\Users"}') * 2, "more than one trace"),
        (json.dumps(RUN.events).encode() * 2, "more than one trace"),
        (gzip.compress(gzip.compress(GOOD)), "compressed twice"),
        (b"name,seconds\n", "not JSON"),
        (b"[INFO] started\n", "not a trace"),
        (b"PK\x03\x04", "checkpoint"),
        (b'{"cells": []}', "no traceEvents"),
        (b"[1, 2]", "not a Chrome trace"),
        (b'{"a":' * 10**5, "not a Chrome trace"),
        (b'{"traceEvents": []}', "no PyTorch operator"),
        (b'[{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]', "no PyTorch operator"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(path, capsys, content, words):
    path.write_bytes(content)
    assert main(["trace", str(path), "--json"]) == 1
    printed, error = capsys.readouterr()
    assert (printed, words in error, str(path) in error) == ("", True, True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_on_the_unpacked_size(path, pack):
    path.write_bytes(pack(GOOD))
    assert sw.read_trace(path, max_bytes=len(GOOD)).kernel_count == 40
    with pytest.raises(ValueError, match="more than the limit"):
        sw.read_trace(path, max_bytes=len(GOOD) - 1)


@pytest.mark.parametrize(
    ("end", "limit", "words"),
    [(b"]", 2**24, "limit of 16.0 MiB"), (b'{"na', 2**30, "truncated")],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_bad_file_is_refused_without_being_held(path, monkeypatch, pack, end, limit, words):
    monkeypatch.setattr(files, "FIRST_READ_BYTES", 2**20)
    monkeypatch.setattr(files, "CHUNK_BYTES", 2**20)
    path.write_bytes(pack(b"[" + b" " * 2**25 + end))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=words):
            sw.read_trace(path, max_bytes=limit)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content", [GOOD, gzip.compress(GOOD.decode().encode("utf-16"))], ids=["plain", "UTF-16"]
)
def test_a_large_file_reads_as_a_small_one_does(path, monkeypatch, content):
    expected = result_of(path, content)
    monkeypatch.setattr(files, "FIRST_READ_BYTES", 2**13)
    assert result_of(path, content) == expected


def test_a_truncated_file_is_not_repaired_and_a_lack_of_memory_is_explained(path, monkeypatch):
    def exhausted(content):
        raise MemoryError

    monkeypatch.setattr(chrome_json, "repaired", exhausted)
    with pytest.raises(ValueError, match="truncated"):
        result_of(path, GOOD[: GOOD.index(b"},") + 1])
    with pytest.raises(ValueError, match="not enough memory"):
        result_of(path, GOOD.replace(b"gemm", b"\x07"))


def test_the_command_prints_text_or_json_and_plots(path, capsys):
    path.write_bytes(GOOD)
    assert main(["trace", str(path)]) == 0
    assert "Bottleneck: data" in capsys.readouterr().out
    assert main(["trace", str(path), "--json", "--plot", str(path.with_suffix(".png"))]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["kernel_count"], found["busy_seconds"]) == (1, 40, 0.04)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_the_command_explains_bad_paths_and_never_plots_over_the_trace(path, capsys):
    assert main(["trace", str(path)]) == main(["trace", str(path.parent)]) == 1
    path.write_bytes(GOOD)
    assert main(["trace", str(path), "--plot", str(path)]) == 1
    missing, folder, plot = capsys.readouterr().err.splitlines()
    assert ("No such file" in missing, "is a folder" in folder, ".png" in plot) == (True,) * 3
    assert path.read_bytes() == GOOD


@pytest.mark.parametrize("size", ["0", "nan", "inf"])
def test_the_command_explains_a_limit_that_is_no_size(path, capsys, size):
    assert main(["trace", str(path), "--max-gib", size]) == 1
    assert "--max-gib must be a positive size" in capsys.readouterr().err


def test_reading_a_file_does_not_import_torch(path):
    path.write_bytes(GOOD)
    code = "import sys, stepwatch; print(stepwatch.read_trace(sys.argv[1]), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).endswith(
        "False\n"
    )
