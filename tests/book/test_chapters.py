"""The book itself: its stored outputs, records, pages and layout."""

import re

import pytest

import stepwatch
from book._tools.checkout import RECORDS, ROOT, find_chapters
from book._tools.records import read_records, record_of, record_path
from book._tools.stored import Notebook, duplicate_ids

NOTEBOOKS = [Notebook.read(path) for path in find_chapters(ROOT)]
each_chapter = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)


@each_chapter
def test_stored_outputs_are_fit_to_publish(notebook):
    assert list(notebook.problems()) == []


def test_claim_ids_are_unique():
    assert duplicate_ids(NOTEBOOKS) == []


@each_chapter
def test_the_stored_run_is_in_its_hardwares_record(notebook):
    records = {record["hardware"]: record for record in read_records(ROOT / RECORDS)}
    entry = records[notebook.run["hardware"]]["chapters"][notebook.name]
    stored = record_of(notebook)["chapters"][notebook.name]
    assert entry == stored or entry["date"] > stored["date"]


def test_records_are_named_after_their_hardware():
    folder = ROOT / RECORDS
    expected = [record_path(folder, record["hardware"]) for record in read_records(folder)]
    assert sorted(expected) == sorted(folder.glob("*.json"))


def test_the_readme_says_whether_a_gpu_has_run_the_book():
    on_gpu = any(record["gpu"] for record in read_records(ROOT / RECORDS))
    assert ("run on a CPU only" in (ROOT / "README.md").read_text()) != on_gpu


@each_chapter
def test_a_chapter_has_its_parts(notebook):
    prose = notebook.prose
    for part in (
        "**Predict.**",
        "## On your own code",
        "## Exercises",
        "## Takeaways",
        "## Sources",
    ):
        assert part in prose
    assert not re.search(r"```\{|:::|\{\w+\}`", prose), "Colab does not render MyST"
    assert f"notebooks/{notebook.name}\n" in (ROOT / "_toc.yml").read_text()


@each_chapter
def test_figures_have_alt_text(notebook):
    for cell in notebook.code_cells:
        if any("image/png" in output.get("data", {}) for output in cell.outputs):
            assert cell.metadata["mystnb"]["image"]["alt"]


@pytest.mark.parametrize("page", ["README.md", "book/reference.md"])
def test_examples_run(page, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example, {})
    assert "speed" in capsys.readouterr().out


def test_the_reference_covers_the_public_names():
    reference = (ROOT / "book/reference.md").read_text()
    assert sorted(re.findall(r":: stepwatch\.(\w+)$", reference, re.M)) == stepwatch.__all__


LAYERS = ["measuring", "inspecting", "techniques"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    for path in (ROOT / "src/stepwatch" / layer).rglob("*.py"):
        imported = set(re.findall(r"(?:from|import) stepwatch\.(\w+)", path.read_text()))
        assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])
