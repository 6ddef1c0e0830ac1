"""Files that the first release wrote, frozen in release_1/, still open whole.

They are two real runs of chapter 12: one by node.sh, and one of a reader's download. To keep them
small and free of paths, the archive has lost its log of the tests, and the download its wheel.
"""

import json
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest

from book._tools.checkout import NOTEBOOKS, RECORDS, ROOT, RUNS
from book._tools.evidence import archive
from book._tools.evidence.keeping import released_ids
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.records import read_records, record_of
from book._tools.evidence.runs import runs_of
from book._tools.take_in import LOGS, take_in_archive, take_in_notebook
from stepwatch.teaching.claims import Claim
from stepwatch.teaching.recorded import figures_of
from tests.book.runtimes import text_of
from tests.book.tiny import kept, made_up_run

FROZEN, NAME = Path(__file__).with_name("release_1"), "12_diagnose_your_own"
RECORD = "amd-epyc-2-cores.json"


@pytest.fixture
def root(tmp_path):
    """A checkout with the present chapter, and no runs."""
    chapter = Notebook.read(ROOT / NOTEBOOKS / f"{NAME}.ipynb")
    chapter.node.metadata.clear()
    chapter.write(tmp_path / NOTEBOOKS / chapter.source.name)
    return tmp_path


@pytest.fixture
def recorded():
    """The notebook as the release's recorder stamped it."""
    with zipfile.ZipFile(FROZEN / archive.NAME) as packed:
        return Notebook(packed.read(f"notebooks/{NAME}.ipynb"), Path(f"{NAME}.ipynb"))


def images(notebook):
    outputs = (output for cell in notebook.code_cells for output in cell.outputs)
    return [
        each.data["image/png"].strip() for each in outputs if "image/png" in each.get("data", {})
    ]


def check_it_is_whole(root, original):
    [path] = root.glob("book/runs/*/*.ipynb")
    now = Notebook.read(path)
    assert list(now.code) == list(released_ids(NAME).values())
    assert (now.claims, now.run_info) == (original.claims, original.run_info)
    assert images(now) == images(original)
    assert [*map(text_of, now.code_cells)] == [*map(text_of, original.code_cells)]
    [record] = read_records(root / RECORDS)
    assert record["chapters"][NAME]["claims"] == [asdict(claim) for claim in original.claims]
    chapter = Notebook.read(root / NOTEBOOKS / path.name)
    [run] = runs_of(root, chapter)
    shown = {id for id, cell in zip(now.code, now.code_cells, strict=True) if cell.outputs}
    assert run.outputs.keys() == shown & chapter.code.keys() - {"start"}
    return now


def test_a_stamped_notebook(recorded):
    assert recorded.node.metadata.stepwatch.format == 1
    assert list(recorded.problems()) == []
    assert record_of(recorded) == json.loads((FROZEN / RECORD).read_bytes())


def test_a_stamped_chapter_shows_its_run_and_keeps_it_when_another_comes(tmp_path, recorded):
    [run] = runs_of(tmp_path, recorded)
    assert (run.is_current, len(run.outputs)) == (True, 13)
    kept(tmp_path, recorded, made_up_run(name=NAME))
    assert images(Notebook.read(tmp_path / RUNS / run.slug / f"{NAME}.ipynb")) == images(recorded)


def test_a_record(root):
    (root / RECORDS).mkdir(parents=True)
    shutil.copy(FROZEN / RECORD, root / RECORDS)
    [record] = read_records(root / RECORDS)
    [run] = runs_of(root, Notebook.read(root / NOTEBOOKS / f"{NAME}.ipynb"))
    claims = [Claim(**data) for data in record["chapters"][NAME]["claims"]]
    assert len(claims) == 4
    for claim in claims:
        assert run.verdict_on(claim.id)[0].figures == claim.figures
        assert figures_of(claim.id, root / RECORDS) == {record["hardware"]: claim.figures}


def test_a_nodes_archive(root, recorded):
    assert take_in_archive(FROZEN / archive.NAME, root)
    now = check_it_is_whole(root, recorded)
    assert [cell.outputs for cell in now.code_cells] == [
        cell.outputs for cell in recorded.code_cells
    ]
    assert read_records(root / RECORDS) == [json.loads((FROZEN / RECORD).read_bytes())]
    assert (root / LOGS / f"{NAME}.log").is_file()


@pytest.mark.parametrize("has_ids", [True, False], ids=["Jupyter", "Colab"])
def test_a_readers_notebook(root, has_ids):
    saved = json.loads((FROZEN / "download.json").read_bytes())
    if not has_ids:
        saved["nbformat_minor"] = 0
        for cell in saved["cells"]:
            del cell["id"]
    (path := root / "Copy of it.ipynb").write_text(json.dumps(saved))
    take_in_notebook(path, root)
    assert check_it_is_whole(root, Notebook.read(path)).origin["by"] == "reader"


def test_a_notebook_that_a_reader_recorded_in_their_own_checkout(root, recorded):
    recorded.write(path := root / "theirs.ipynb")
    take_in_notebook(path, root)
    check_it_is_whole(root, recorded)
