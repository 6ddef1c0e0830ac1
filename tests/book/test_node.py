"""The offline node: gathering wheels, the script, the archive, and taking it in."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from book._tools import archive
from book._tools.checkout import RECORDS, ROOT, BookError
from book._tools.records import merge_record, read_records, record_of
from book._tools.stored import Notebook
from book._tools.take_in import LOGS, take_in
from tests.book.runtimes import bare_python
from tests.book.tiny import (
    CLAIM,
    START,
    claim_output,
    contents,
    made_up_run,
    run_tool,
    write_chapter,
)

TESTS = """
import pytest

@pytest.mark.cuda
def test_marked():
    assert sum([1, 1]) == 2

def test_unmarked():
    raise AssertionError
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    write_chapter(root, "01_tiny", START, CLAIM)
    (root / "tests").mkdir()
    (root / "tests/test_it.py").write_text(TESTS)
    (root / "pytest.ini").write_text("[pytest]\nmarkers = cuda")
    return root


def start_node(root, folder, *arguments, **environment):
    script = [shutil.which("bash"), ROOT / "book/_tools/node.sh", f"--root={root}"]
    environment = environment or os.environ | {"PYTHON": sys.executable}
    return subprocess.Popen([*script, folder.name, *arguments], cwd=folder.parent, env=environment)


def steps_in(folder):
    return archive.unpack(folder / archive.NAME)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")
def test_the_round_trip_needs_only_bash_and_the_nodes_python(checkout, tmp_path):
    python = bare_python(tmp_path / "node", "torch", "numpy", "scipy", "pandas", "matplotlib")
    only_python = {"PATH": str(python.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    assert start_node(checkout, tmp_path / "no wheels", **only_python).wait() == 1
    assert "make wheels NODE_PYTHON=3." in steps_in(tmp_path / "no wheels")["stopped"]

    version = f"--python={sys.version_info.major}.{sys.version_info.minor}"
    gathered = run_tool("wheels", checkout, version, f"--arch={os.uname().machine}")
    if gathered.returncode and not os.environ.get("CI"):
        pytest.skip("needs a package index, to gather the wheels")
    assert gathered.returncode == 0, gathered.stderr
    write_chapter(checkout, "02_not_asked_for", "1 / 0")
    before = contents(checkout)
    assert start_node(checkout, tmp_path / "out", "01", **only_python).wait() == 0
    assert contents(checkout) == before
    [packed] = (tmp_path / "out").iterdir()

    assert run_tool("take_in", checkout, packed).returncode == 0
    assert list(Notebook.read(checkout / "notebooks/01_tiny.ipynb").problems()) == []
    [record] = read_records(checkout / RECORDS)
    assert record["chapters"]["01_tiny"]["claims"][0]["verdict"] == "holds"
    assert "1 passed, 1 deselected" in (checkout / LOGS / "cuda-tests.log").read_text()


def test_failures_and_the_schedulers_signal_still_leave_an_archive(checkout, tmp_path):
    (checkout / "tests/test_it.py").write_text(TESTS.replace("== 2", "== 3"))
    write_chapter(checkout, "00_fails", "1 / 0")
    write_chapter(checkout, "02_hangs", "open('hanging', 'w')\nimport time\ntime.sleep(600)")
    write_chapter(checkout, "03_never", START, CLAIM)
    node = start_node(checkout, tmp_path / "out")
    while not (checkout / "notebooks/hanging").exists() and node.poll() is None:
        time.sleep(0.05)
    assert steps_in(tmp_path / "out")["01_tiny"] == "ok"  # what a SIGKILL would leave
    node.send_signal(signal.SIGTERM)
    assert node.wait() == 1
    assert list(steps_in(tmp_path / "out").values()) == [
        *("ok", "failed", "failed", "ok", "interrupted", "not run"),
        "interrupted",
    ]
    assert not take_in(tmp_path / "out" / archive.NAME, checkout)
    assert list(read_records(checkout / RECORDS)[0]["chapters"]) == ["01_tiny"]
    assert "ZeroDivisionError" in (checkout / LOGS / "00_fails.log").read_text()


def test_running_out_of_time_leaves_an_archive_that_is_not_overwritten(checkout, tmp_path):
    (hanging := tmp_path / "site").mkdir()
    (hanging / "torch.py").write_text("import time\ntime.sleep(600)")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(hanging)}
    assert start_node(checkout, tmp_path / "out", "--seconds=11", **environment).wait(60) == 1
    assert steps_in(tmp_path / "out") == dict.fromkeys(
        ["python", "cuda-tests", "01_tiny"], "out of time"
    )
    before = contents(tmp_path / "out")
    assert start_node(checkout, tmp_path / "out").wait() == 1
    assert contents(tmp_path / "out") == before


@pytest.fixture
def results(tmp_path):
    run = made_up_run(claim_output(), hardware="Test GPU", gpu=True)
    run.write(tmp_path / "results/notebooks/01_tiny.ipynb")
    merge_record(tmp_path / "results" / RECORDS, record_of(run))
    (tmp_path / "results/logs").mkdir()
    return tmp_path / "results"


def test_the_archive_stays_under_its_limit(results, tmp_path):
    noise = random.Random(0).randbytes(17 * 2**20)
    (results / "notebooks/02_huge.ipynb").write_bytes(noise)
    (results / "logs/huge.log").write_bytes(noise + b"the end")
    archive.pack(results, {}, packed := tmp_path / "run.zip")
    steps, members = archive.unpack(packed)
    assert packed.stat().st_size < 16 * 2**20
    assert list(steps) == ["notebooks/02_huge.ipynb"]
    assert "notebooks/01_tiny.ipynb" in members
    assert members["logs/huge.log"].endswith(b"the end")


def test_results_of_older_code_enter_the_record_alone(checkout, results, tmp_path):
    archive.pack(results, {}, packed := tmp_path / "run.zip")
    with zipfile.ZipFile(packed, "a") as extra:
        extra.writestr("logs/../../stray.log", "")
    before = contents(tmp_path)
    assert take_in(packed, checkout)
    assert contents(tmp_path).items() - before.items() == contents(checkout / RECORDS).items()
    assert read_records(checkout / RECORDS)[0]["hardware"] == "Test GPU"


@pytest.mark.parametrize("damage", ["truncated", "missing", "newer", "notebook", "record"])
def test_a_bad_archive_is_named_and_changes_nothing(
    checkout, results, tmp_path, monkeypatch, damage
):
    packed = tmp_path / "run.zip"
    if damage == "notebook":
        (results / "notebooks/01_tiny.ipynb").write_text("{")
    if damage == "record":
        (results / RECORDS / "test-gpu.json").write_text("{")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", 2 if damage == "newer" else 1)
        if damage != "missing":
            archive.pack(results, {}, packed)
    if damage == "truncated":
        packed.write_bytes(packed.read_bytes()[:-40])
    before = contents(checkout)
    with pytest.raises(BookError, match=r"run\.zip"):
        take_in(packed, checkout)
    assert contents(checkout) == before
