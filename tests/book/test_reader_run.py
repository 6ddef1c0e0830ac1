"""Taking in a notebook that a reader ran, in the shapes in which it can come back."""

import base64
import json
import math
import shutil

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from book._tools.checkout import RECORDS, ROOT, RUNS, BookError, find_chapters
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.reader_run import DOWNLOAD_ORIGIN, origin_of
from book._tools.evidence.records import read_records
from book._tools.evidence.runs import runs_of
from book._tools.take_in import main, take_in_notebook
from stepwatch.teaching.chapter import MIME_TYPE as MACHINE_TYPE
from stepwatch.teaching.claims import MIME_TYPE
from tests.book.tiny import claim_output, contents, kept, made_up_run

CODE = 'claims.timed("tiny.a")\nclaims.timed("tiny.b")'
LATER = "2027-01-01T00:00:00+00:00"


def with_exercise(notebook, answer):
    notebook.node.cells.append(
        new_code_cell(answer, id="exercise", metadata={"tags": ["exercise"]})
    )
    notebook.node.cells.append(new_markdown_cell("A hint."))
    return Notebook(notebook.content, notebook.source)


def chapter(code=CODE, **machine):
    outputs = map(claim_output, ["tiny.a", "tiny.b"])
    run = made_up_run(*outputs, code=code, **machine)
    (notebook := with_exercise(run, "raise NotImplementedError")).stamp()
    return notebook


@pytest.fixture
def root(tmp_path):
    chapter().write(tmp_path / "checkout/notebooks/01_tiny.ipynb")
    other = made_up_run(claim_output("other.a"), code='claims.timed("other.a")')
    other.write(tmp_path / "checkout/notebooks/00_other.ipynb")
    kept(tmp_path / "checkout", chapter(), chapter())
    return tmp_path / "checkout"


@pytest.fixture
def ran():
    outputs = [claim_output("tiny.a", "does not hold here"), claim_output("tiny.b")]
    for output in outputs:
        output.data[MIME_TYPE]["run"] = "theirs"
    run = made_up_run(*outputs, code=CODE, hardware="Tesla T4", gpu=True, date=LATER, run="theirs")
    run.node.metadata.clear()
    run.node.metadata[DOWNLOAD_ORIGIN] = origin_of(chapter()) | {"commit": "c0ffee" + "0" * 34}
    return with_exercise(run, "I agree with the claims. That is not even Python")


def take_in(ran, root):
    ran.write(path := root.parent / "Copy_of_tiny (2).ipynb")
    take_in_notebook(path, root)
    return read_records(root / RECORDS)[0]["chapters"]["01_tiny"]


def test_a_run_adds_itself_and_its_record_and_changes_nothing_else(ran, root, capsys):
    before = contents(root)
    ran.node.cells.insert(0, new_code_cell("# Which card?\n!nvidia-smi"))
    ran.node.metadata.clear()
    entry = take_in(ran, root)
    assert (entry["code"], entry["date"]) == (chapter().code_hash, LATER)
    assert [claim["verdict"] for claim in entry["claims"]] == ["does not hold here", "holds"]
    added = {path for path, _ in contents(root).items() - before.items()}
    assert added == {root / RECORDS / "tesla-t4.json", root / RUNS / "tesla-t4/01_tiny.ipynb"}
    run = runs_of(root, chapter())[0]
    assert (run.is_current, run.earlier_code) == (True, {}), "an answer is no change to the code"
    assert "01_tiny on Tesla T4: does not hold here: 1, holds: 1" in capsys.readouterr().out


def run_tool(monkeypatch, root, path):
    monkeypatch.setattr("sys.argv", ["take_in", f"--root={root}", str(path)])
    main()


def test_only_images_plain_text_and_claims_are_kept(ran, root):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n and so on").decode()
    script = "<script>alert(1)</script>"
    rich = {"text/html": script, "image/svg+xml": script, "application/javascript": script}
    ran.code_cells[0].outputs += [
        new_output("execute_result", {"text/plain": "a table", **rich}, execution_count=1),
        new_output("display_data", {"image/png": png}, metadata={"x": script}),
        new_output("display_data", {"image/png": base64.b64encode(script.encode()).decode()}),
        new_output("stream", name="stderr", text="/home/reader/x.py:1: UserWarning"),
        new_output("stream", text="printed"),
    ]
    ran.code_cells[0].outputs[1].data["text/html"] = script
    ran.node.cells[0].source = script
    ran.node.cells.insert(
        0, new_code_cell("!hostname", outputs=[new_output("stream", text="mine")])
    )
    ran.node.metadata.update(
        colab={"user": "reader"}, stepwatch_run={"format": 1, "by": "recorder"}
    )
    take_in(ran, root)
    copy = Notebook.read(root / RUNS / "tesla-t4/01_tiny.ipynb")
    [cell] = copy.node.cells
    assert [sorted(output.get("data", output)) for output in cell.outputs] == [
        [MACHINE_TYPE, "text/plain"],
        *[[MIME_TYPE, "text/plain"]] * 2,
        ["text/plain"],
        ["image/png"],
        ["name", "output_type", "text"],
    ]
    assert copy.origin == {"format": 1, "by": "reader", "commit": "c0ffee" + "0" * 34}
    assert [word for word in (b"script", b"colab", b"mine", b"agree") if word in copy.content] == []


def test_a_file_as_colab_and_windows_save_it(ran, root, monkeypatch):
    saved = json.loads(ran.content) | {"nbformat_minor": 0}
    for cell in saved["cells"]:
        cell["metadata"] = {"id": cell.pop("id"), "outputId": "x"}
    path = root.parent / "my run.json"
    path.write_bytes(json.dumps(saved, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    chapter(f"size = 2\n{CODE}").write(root / "notebooks/01_tiny.ipynb")
    run_tool(monkeypatch, root, path)
    run, _ = runs_of(root, chapter())
    assert (run.hardware, list(run.outputs)) == ("Tesla T4", ["first"])


def test_a_chapter_that_was_run_in_place_beside_other_notebooks(ran, root):
    ran.code_cells[1].source = "answer = 1"
    del ran.code_cells[1]["outputs"]
    ran.node.metadata = chapter().node.metadata
    (path := root / "notebooks/01_tiny.ipynb").write_text(json.dumps(ran.node))
    shutil.copy(path, root / "notebooks/01_tiny-Copy1.ipynb")
    (root / "notebooks/Untitled.ipynb").write_text("{")
    take_in_notebook(path, root)
    assert read_records(root / RECORDS)[0]["hardware"] == "Tesla T4"


def test_the_books_own_outputs_are_not_a_readers_run(root):
    with pytest.raises(BookError, match="the book's own outputs"):
        take_in(chapter(), root)


def test_a_download_from_an_earlier_release_is_marked_as_older_code(ran, root):
    chapter(f"size = 2\n{CODE}").write(root / "notebooks/01_tiny.ipynb")
    assert take_in(ran, root)["code"] == chapter().code_hash
    assert runs_of(root, chapter(f"size = 2\n{CODE}"))[0].earlier_code == {"first": CODE}


def test_older_code_does_not_replace_a_run_of_todays(ran, root):
    (today := chapter(f"size = 2\n{CODE}")).write(root / "notebooks/01_tiny.ipynb")
    kept(root, today, chapter(f"size = 2\n{CODE}", hardware="Tesla T4", gpu=True))
    before = contents(root)
    take_in(ran, root)
    after = contents(root)
    assert after.pop(root / RUNS / "tesla-t4-reader/01_tiny.ipynb")
    assert after == before


@pytest.mark.parametrize("path", find_chapters(ROOT), ids=lambda path: path.stem)
def test_every_claim_of_the_book_is_guarded_and_no_exercise_is(path):
    def changed(choose):
        notebook = Notebook.read(path)
        choose(notebook).source += "\nmine = 1"
        return origin_of(notebook)["experiments"] != origin_of(Notebook.read(path))["experiments"]

    last = f'"{Notebook.read(path).claims[-1].id}"'
    assert changed(
        lambda notebook: next(cell for cell in notebook.code_cells if last in cell.source)
    )
    assert not changed(lambda notebook: notebook.exercises[0][0])


def test_a_later_run_is_kept(ran, root, capsys):
    kept(root, chapter(), chapter(hardware="Tesla T4", gpu=True, date="2028"))
    assert take_in(ran, root)["date"] == "2028"
    data(ran.code_cells[0], 0)["date"] = "2026-06-01T00:00:00+00:00"
    capsys.readouterr()
    assert take_in(ran, root)["date"] == "2028"
    assert "keeps its run" in capsys.readouterr().out


def data(cell, index):
    return next(value for value in cell.outputs[index].data.values() if isinstance(value, dict))


ERROR = new_output("error", ename="OutOfMemoryError", evalue="full", traceback=[])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda cell: cell.outputs.clear(), "Omit code cell output"),
        (lambda cell: cell.outputs.pop(), "no result for tiny.b"),
        (lambda cell: cell.outputs.append(ERROR), r"stopped at an error \(OutOfMemoryError"),
        (lambda cell: data(cell, 0).update(quick=True), "quick size"),
        (lambda cell: data(cell, 0).pop("run"), "the book's own outputs"),
        (lambda cell: data(cell, 2).pop("run"), "mixes outputs"),
        (lambda cell: data(cell, 2).update(run="on the CPU, earlier"), "mixes outputs"),
        (lambda cell: data(cell, 1).pop("verdict"), "damaged output"),
        (lambda cell: data(cell, 1).update(verdict="maybe"), "damaged"),
        (lambda cell: data(cell, 1).update(figures={"value": math.nan}), "damaged output"),
        (lambda cell: data(cell, 0).update(hardware="GPU " * 99), "damaged"),
        (lambda cell: data(cell, 1).update(format=2), "Update the checkout"),
        (lambda cell: cell.update(source=f"size = 1\n{CODE}"), "changed:\nsize = 1"),
        (lambda cell: cell.update(source=f"def\n{CODE}"), "differ from those of 01_tiny"),
        (lambda cell: cell.update(source="1 + 1"), "not a chapter of this book"),
    ],
)
def test_a_run_that_is_no_evidence_is_refused_and_changes_nothing(ran, root, spoil, message):
    before = contents(root)
    spoil(ran.code_cells[0])
    with pytest.raises(BookError, match=rf"(?s)Copy_of_tiny.*{message}"):
        take_in(ran, root)
    assert contents(root) == before


def test_a_missing_file_is_named(root, monkeypatch):
    with pytest.raises(SystemExit, match=r"^Cannot read nowhere\.ipynb"):
        run_tool(monkeypatch, root, "nowhere.ipynb")
