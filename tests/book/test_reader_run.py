"""Taking in a notebook that a reader ran, in the shapes in which it can come back."""

import json

import pytest
from nbformat.v4 import new_code_cell, new_output

from book._tools.checkout import RECORDS, ROOT, BookError, find_chapters
from book._tools.reader_run import ORIGIN, origin_of
from book._tools.records import merge_record, read_records, record_of
from book._tools.stored import Notebook
from book._tools.take_in import take_in_notebook
from stepwatch.measuring.claims import MIME_TYPE
from tests.book.tiny import claim_output, contents, made_up_run, run_tool

CODE = 'claims.timed("tiny.a")\nclaims.timed("tiny.b")'
LATER = "2027-01-01T00:00:00+00:00"


def with_exercise(notebook, answer):
    notebook.node.cells.append(new_code_cell(answer))
    return Notebook(notebook.content, notebook.source)


def chapter(code=CODE):
    outputs = map(claim_output, ["tiny.a", "tiny.b"])
    return with_exercise(made_up_run(*outputs, code=code), "raise NotImplementedError")


@pytest.fixture
def root(tmp_path):
    chapter().write(tmp_path / "checkout/notebooks/01_tiny.ipynb")
    other = made_up_run(claim_output("other.a"), code='claims.timed("other.a")')
    other.write(tmp_path / "checkout/notebooks/00_other.ipynb")
    merge_record(tmp_path / "checkout" / RECORDS, record_of(chapter()))
    return tmp_path / "checkout"


@pytest.fixture
def ran():
    outputs = [claim_output("tiny.a", "does not hold here"), claim_output("tiny.b")]
    for output in outputs:
        output.data[MIME_TYPE]["run"] = "theirs"
    run = made_up_run(*outputs, code=CODE, hardware="Tesla T4", gpu=True, date=LATER, run="theirs")
    del run.node.metadata["stepwatch"]
    run.node.metadata[ORIGIN] = origin_of(chapter())
    return with_exercise(run, "I agree with the claims. That is not even Python")


def take_in(ran, root):
    ran.write(path := root.parent / "Copy_of_tiny (2).ipynb")
    take_in_notebook(path, root)
    return read_records(root / RECORDS)[0]["chapters"]["01_tiny"]


def test_a_run_adds_one_record_and_changes_nothing_else(ran, root, capsys):
    before = contents(root)
    ran.node.cells.insert(0, new_code_cell("# Which card?\n!nvidia-smi"))
    ran.node.metadata.clear()
    entry = take_in(ran, root)
    assert (entry["code"], entry["date"]) == (chapter().code_hash, LATER)
    assert [claim["verdict"] for claim in entry["claims"]] == ["does not hold here", "holds"]
    assert [path.name for path, _ in contents(root).items() - before.items()] == ["tesla-t4.json"]
    assert "01_tiny on Tesla T4: does not hold here: 1, holds: 1" in capsys.readouterr().out


def test_a_file_as_colab_and_windows_save_it(ran, root):
    saved = json.loads(ran.content) | {"nbformat_minor": 0}
    for cell in saved["cells"]:
        cell["metadata"] = {"id": cell.pop("id"), "outputId": "x"}
    path = root.parent / "my run.json"
    path.write_bytes(json.dumps(saved, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    done = run_tool("take_in", root, path)
    assert (done.returncode, done.stderr) == (0, "")
    assert read_records(root / RECORDS)[0]["hardware"] == "Tesla T4"


def test_a_download_from_an_earlier_release_is_marked_as_older_code(ran, root):
    chapter(f"size = 2\n{CODE}").write(root / "notebooks/01_tiny.ipynb")
    assert take_in(ran, root)["code"] == chapter().code_hash


def test_older_code_does_not_replace_a_run_of_todays(ran, root):
    (today := chapter(f"size = 2\n{CODE}")).write(root / "notebooks/01_tiny.ipynb")
    earlier = record_of(today) | {"hardware": "Tesla T4", "gpu": True}
    merge_record(root / RECORDS, earlier)
    assert take_in(ran, root) == earlier["chapters"]["01_tiny"]


@pytest.mark.parametrize("path", find_chapters(ROOT), ids=lambda path: path.stem)
def test_every_claim_of_the_book_is_guarded_and_no_exercise_is(path):
    def changed(choose):
        notebook = Notebook.read(path)
        choose(notebook).source += "\nmine = 1"
        return origin_of(notebook)["experiments"] != origin_of(Notebook.read(path))["experiments"]

    last = f'"{Notebook.read(path).claims[-1].id}"'
    assert changed(lambda it: next(cell for cell in it.code_cells if last in cell.source))
    assert not changed(lambda it: it.exercises[0][0])


def test_a_later_run_is_kept(ran, root, capsys):
    newer = record_of(chapter()) | {"hardware": "Tesla T4", "gpu": True}
    newer["chapters"]["01_tiny"]["date"] = "2028"
    merge_record(root / RECORDS, newer)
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


def test_a_missing_file_is_named(root):
    done = run_tool("take_in", root, "nowhere.ipynb")
    assert (done.returncode, done.stderr[:25]) == (1, "Cannot read nowhere.ipynb")
