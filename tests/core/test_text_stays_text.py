"""A name is never obeyed: not as an escape by a terminal, nor as a formula by a spreadsheet."""

import contextlib
import csv
import io
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import stepwatch as sw
from stepwatch._core import progress
from stepwatch._core.reports import new_frame
from stepwatch.inspecting.syncs import Sync, Syncs
from stepwatch.teaching.claims import Claim
from stepwatch.teaching.cluster import results

RELEASE_2 = Path(__file__).parents[1] / "release_2"
ESCAPES, SPELT_OUT = "a\x1b[2J\x07\x9b\r\u202eb", r"a\x1b[2J\x07\x9b\r\u202eb"


def comparison(name, folder):
    variant = sw.Variant(1.0, (1.0,), 1, 1.0, (), None, (), 1.0, (0.9, 1.1), "same")
    machine = sw.Machine("Xeon", 2, 2, None, {})
    return sw.Comparison({"plain": variant, name: variant}, "plain", 0.02, (), "here", machine)


def syncs(name, folder):
    return Syncs([Sync(name, 1, "waits", 1, code=name), Sync("b.py", 2, "waits", 1, code="b()")])


def trace(name, folder):
    found = sw.load(RELEASE_2 / "diagnosis.json").trace
    return replace(found, top_kernels=(sw.Kernel(name, 1, 1.0),), evidence=name, notices=(name,))


def with_a_finding(file, name):
    found = sw.load(RELEASE_2 / file)
    return replace(found, findings=[replace(found.findings[0], evidence=name, function=name)])


def diagnosis(name, folder):
    return with_a_finding("diagnosis.json", name)


def run(name, folder):
    return with_a_finding("run.json", name)


def sweep(name, folder):
    fields = {"experiment": name, "task": 0, "tasks": 1, "status": "failed", "reason": name}
    results.update(folder / "result-0.json", **fields, settings={"data": name})
    return results.gather(folder)


def claim(name, folder):
    return Claim("id", name, "exact", "a CPU", "holds", name, {})


WITH_TABLES = [comparison, syncs, trace, diagnosis, run, sweep]


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("make", [*WITH_TABLES, claim])
def test_a_printed_result_spells_escapes_out(make, tmp_path):
    printed = repr(make(ESCAPES, tmp_path))
    assert SPELT_OUT in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(("make", "column"), [(comparison, "1.00 s"), (syncs, "waits")])
def test_a_table_stays_aligned(make, column, tmp_path):
    first, second = repr(make(f"{ESCAPES}\n\t", tmp_path)).splitlines()[1:3]
    assert first.index(column) == second.index(column)


@pytest.mark.parametrize("make", [sweep, claim])
def test_a_name_cannot_add_a_line(make, tmp_path):
    assert len(repr(make("one\ntwo", tmp_path)).splitlines()) == 1


def test_the_progress_line_spells_escapes_out(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with contextlib.closing(progress.Progress(10)) as line:
        line.update(5, ESCAPES)
        assert capsys.readouterr().err == f"\rstepwatch: {SPELT_OUT}, 5 s of about 10 s"


def test_the_progress_line_leaves_no_thread_and_no_start_method():
    code = (
        "import multiprocessing, sys, threading; from stepwatch._core.progress import Progress;"
        "sys.stderr.isatty = lambda: True; line = Progress(10); line.update(5, 'a'); line.close();"
        "print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, "of about 10 s" in done.stderr) == ("1 None\n", True)


@pytest.mark.parametrize("make", WITH_TABLES)
def test_a_results_csv_holds_no_formula(make, tmp_path):
    frame = make("=1+1", tmp_path).to_frame()
    cells = [cell for row in rows_of(frame.to_csv()) for cell in row]
    assert "'=1+1" in cells
    assert "=1+1" not in cells
    assert "=1+1" in frame.reset_index().to_numpy(dtype=object).ravel().tolist()


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-O2", "'-O2"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("\tx", "'\tx"),
        (" =1", "' =1"),
        ("\r=1", r"\r=1"),
        ("a\r=1", r"a\r=1"),
        ("a-b=c", "a-b=c"),
    ],
)
def test_cells_labels_and_their_names_are_written_as_text(text, written):
    frame = new_frame({text: [text]}, index=[text]).rename_axis(text)
    assert rows_of(frame.to_csv()) == [[written, written], [written, written]]
    assert (frame.loc[text, text], frame.index.name) == (text, text)


def test_numbers_and_gaps_are_written_as_pandas_writes_them():
    columns = {
        "float": [-1.5, float("nan")],
        "int": [-1, 2],
        "object": pd.array([-3, None], dtype=object),
        "nullable": pd.array([-4, None], dtype="Int64"),
        "text": ["a", None],
    }
    expected = pd.DataFrame(columns, index=[-1, -1]).to_csv(float_format="%.2f", na_rep="?")
    assert new_frame(columns, index=[-1, -1]).to_csv(float_format="%.2f", na_rep="?") == expected


OPERATIONS = {
    "pickle": lambda frame: pickle.loads(pickle.dumps(frame)),
    "copy and sort": lambda frame: frame.copy().sort_values("time"),
    "filter": lambda frame: frame[frame["time"] < 0],
    "a column": lambda frame: frame["name"],
    "a row": lambda frame: frame.iloc[0],
    "a column's table": lambda frame: frame["name"].to_frame(),
    "transpose": lambda frame: frame.T,
    "concat": lambda frame: pd.concat([frame, frame]),
    "merge": lambda frame: frame.merge(frame, on="kind"),
    "groupby": lambda frame: frame.groupby("name")["time"].mean(),
    "two levels": lambda frame: frame.set_index(["kind", "name"]),
    "pivot": lambda frame: frame.pivot(index="kind", columns="name"),
    "categories": lambda frame: frame.astype({"name": "category"}),
    "paths": lambda frame: frame.assign(name=frame["name"].map(Path)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_what_is_made_from_a_table_is_as_safe(name):
    frame = new_frame({"name": ["=x", "y"], "kind": ["a", "a"], "time": [-1.5, 2.0]})
    text = OPERATIONS[name](frame).to_csv()
    assert text.count("'=x") == text.count("=x") > 0


def test_columns_are_chosen_by_their_own_names(tmp_path):
    path = tmp_path / "table.csv"
    new_frame({"-O2": [-1], "-O3": [-2]}).to_csv(path, columns=["-O3"], index=False)
    assert path.read_text().split() == ["'-O3", "-2"]


def test_pandas_is_imported_only_for_a_table():
    code = "import sys, stepwatch.teaching.cluster.results; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
