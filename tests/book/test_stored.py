"""The checks on stored outputs can fail, and outputs are replaced only when that is right."""

import pytest
from nbformat.v4 import new_output

from book._tools.checkout import BookError
from book._tools.evidence.fingerprint import code_hash
from book._tools.evidence.notebook import Notebook, duplicate_ids
from tests.book.tiny import claim_output, made_up_run


def printed(text, name="stdout"):
    return new_output("stream", name=name, text=text)


def only_problem(notebook):
    [problem] = notebook.problems()
    return problem


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        (claim_output("b", "does not hold here"), "contradict b"),
        (
            claim_output(
                "b", "needs", {"name": "a model", "verdict": "does not hold here", "evidence": ""}
            ),
            "contradict b",
        ),
        (claim_output("b", "inconclusive", evidence="(too few samples)"), "min_rounds"),
        (new_output("error", ename="KeyError", evalue="", traceback=[]), "error: KeyError"),
        (printed("careful", "stderr"), "warning"),
        (printed("x.py:3: UserWarning: careful"), "warning"),
        (printed('File "/srv/someone/x.py"'), "absolute path"),
        (printed("at file:///srv/someone"), "absolute path"),
        (printed(r"in C:\Users\someone"), "absolute path"),
        (new_output("display_data", {"text/html": "<td>/srv/data</td>"}), "absolute path"),
    ],
)
def test_unfit_outputs_are_found(output, problem):
    assert problem in only_problem(made_up_run(claim_output(), output))


def test_harmless_outputs_pass():
    text = printed("3 calls/s/core, https://example.org/a/b, src/a/b.py, ../a/b, <b>x</b>")
    assert list(made_up_run(claim_output(verdict="inconclusive"), text).problems()) == []


def test_a_chapter_needs_a_claim_and_the_full_size():
    assert "no claim" in only_problem(made_up_run())
    assert "quick size" in only_problem(made_up_run(claim_output(), quick=True))


def test_duplicates_are_found_within_and_across_chapters():
    first = made_up_run(*map(claim_output, "aab"))
    assert duplicate_ids([first, made_up_run(*map(claim_output, "bc"))]) == ["a", "b"]


def test_changed_code_and_changed_outputs_are_found():
    notebook = made_up_run(claim_output(), printed("1.0"))
    cell = notebook.code_cells[0]
    cell.source = "x   =   (1)  # the same code"
    assert notebook.matches_stamp
    cell.outputs[-1].text = "2.0"
    assert "outputs have changed" in only_problem(notebook)
    cell.source = "x = 2"
    assert "other code" in only_problem(notebook)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 0", "x = False"),
        ("x = 1", "x = 1.0"),
        ("x = ''", "x = None"),
        ("%timeit f()", "%timeit g()"),
        ("a + b", "a - b"),
    ],
)
def test_the_hash_tells_code_apart(one, other):
    assert code_hash([one]) != code_hash([other])


def test_the_hash_is_the_same_on_every_python():
    # Records store this hash, so a change to it would mark them all as taken with older code.
    cell = 'def f(x, *, y=0):\n    """Doc."""\n    return f"{x:>{y}} µs {x!r}" "!"\nclass A: pass'
    assert code_hash([cell, "# only a comment"]) == "7904d3da452f0c47"


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"nbformat": 4}', b"\xff"])
def test_a_damaged_notebook_is_named(tmp_path, content):
    with pytest.raises(BookError, match=r"01_x\.ipynb is not a valid notebook"):
        Notebook(content, tmp_path / "01_x.ipynb")
