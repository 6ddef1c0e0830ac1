"""The recorder, with real kernels."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from book._tools.checkout import RECORDS, ROOT, RUNS, BookError, commit_of, find_chapters
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.records import read_records
from tests.book.runtimes import commit_all
from tests.book.tiny import CLAIM, START, contents, run_tool, tool_command, write_chapter

SHOWS_PROGRESS = """
from stepwatch._core.progress import Progress
progress = Progress(60)
progress.update(30, "round 1")
assert progress._display is not None
progress.close()
"""


@pytest.mark.integration
def test_failing_chapters_change_nothing_and_stop_no_other(tmp_path):
    false = CLAIM.replace("expected=False", "expected=True")
    failing = [
        write_chapter(tmp_path, "01_false", START, false),
        write_chapter(tmp_path, "02_dies", "import os; os._exit(1)"),
        write_chapter(tmp_path, "03_no_start", "1"),
        write_chapter(tmp_path, "04_syntax", "def"),
    ]
    good = write_chapter(tmp_path, "05_good", START, CLAIM, SHOWS_PROGRESS)
    commit_all(tmp_path)
    before = contents(tmp_path)
    quick = {"STEPWATCH_QUICK": "1", "STEPWATCH_SIZE": "quick"}
    result = run_tool("record", tmp_path, env=os.environ | quick)
    assert "Its kernel died in the cell part-1" in result.stdout
    assert result.returncode == 1
    assert "Failed: 01_false, 02_dies, 03_no_start, 04_syntax\n" in result.stderr
    assert all(path.read_bytes() == before[path] for path in failing)
    [record] = read_records(tmp_path / RECORDS)
    assert list(record["chapters"]) == ["05_good"]
    notebook = Notebook.read(good)
    assert list(notebook.problems()) == []
    assert [cell.execution_count for cell in notebook.code_cells] == [1, 2, 3]
    assert notebook.code_cells[-1].outputs == []
    [run] = map(Notebook.read, (tmp_path / RUNS).glob("*/*"))
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    assert run.origin == {"format": 1, "by": "recorder", "commit": head, "modified": False}
    assert (run.code_cells, run.matches_stamp) == (notebook.code_cells, True)


def test_a_copy_without_git_can_be_told_its_commit(tmp_path, monkeypatch):
    monkeypatch.delenv("STEPWATCH_COMMIT", raising=False)
    assert commit_of(tmp_path)["commit"] is None
    monkeypatch.setenv("STEPWATCH_COMMIT", "abc1234")
    assert commit_of(tmp_path)["commit"] == "abc1234"
    write_chapter(tmp_path, "01_a")
    commit_all(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/new.py").touch()
    assert (len(commit_of(tmp_path)["commit"]), commit_of(tmp_path)["modified"]) == (40, True)


@pytest.mark.integration
def test_an_interruption_keeps_what_was_recorded_and_ends_the_kernel(tmp_path):
    write_chapter(tmp_path, "01_good", START, CLAIM)
    hang = "import os\nopen('p', 'w').write(str(os.getpid()))\nos.rename('p', 'pid')"
    slow = write_chapter(tmp_path, "02_slow", hang, "import time\ntime.sleep(600)")
    before = slow.read_bytes()
    write_chapter(tmp_path, "03_never", START, CLAIM)
    pid = tmp_path / "notebooks/pid"
    with subprocess.Popen(
        tool_command("record", tmp_path), cwd=ROOT, stderr=subprocess.PIPE
    ) as run:
        while not pid.exists() and run.poll() is None:
            time.sleep(0.05)
        run.send_signal(signal.SIGTERM)
        assert b"Interrupted" in run.communicate(timeout=60)[1]
    assert list(read_records(tmp_path / RECORDS)[0]["chapters"]) == ["01_good"]
    assert slow.read_bytes() == before
    assert not psutil.pid_exists(int(pid.read_text()))


@pytest.mark.integration
def test_a_damaged_record_is_found_before_anything_runs(tmp_path):
    write_chapter(tmp_path, "01_good", START, CLAIM)
    (tmp_path / RECORDS).mkdir(parents=True)
    (tmp_path / RECORDS / "gpu.json").write_text("{")
    result = run_tool("record", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "gpu.json is damaged" in result.stderr


def test_chapters_are_named_by_number_name_or_path(tmp_path):
    first, tenth = (write_chapter(tmp_path, name) for name in ("01_a", "10_b"))
    for name in ("1", "01", "01_a", "notebooks/01_a.ipynb"):
        assert find_chapters(tmp_path, [name]) == [first]
    assert find_chapters(tmp_path) == [first, tenth]
    with pytest.raises(BookError, match=r"no chapter '7'.*01_a, 10_b"):
        find_chapters(tmp_path, ["7"])
