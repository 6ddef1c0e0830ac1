"""Editing and running a chapter's scripts."""

import os
import sys
from pathlib import Path

import pytest
import torch

from stepwatch.teaching.scripts import edit, evaluate_in_new_process, run_here, run_stepwatch


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_edit_saves_a_copy_and_prints_only_the_changed_lines(capsys):
    Path("old.py").write_text("a = 1\nb = 2\n")
    edit("old.py", "new.py", {"2": "3"})
    assert Path("old.py").read_text() == "a = 1\nb = 2\n"
    assert Path("new.py").read_text() == "a = 1\nb = 3\n"
    assert capsys.readouterr().out == "-b = 2\n+b = 3\n"


def test_an_edit_that_does_not_apply_is_refused():
    Path("old.py").write_text("a = 1\n")
    with pytest.raises(ValueError, match="does not have 'b'"):
        edit("old.py", "new.py", {"b": "c"})
    assert not Path("new.py").exists()


def test_a_script_that_runs_here_gets_its_arguments_and_leaves_no_setting_changed():
    threads, argv = torch.get_num_threads(), list(sys.argv)
    Path("script.py").write_text(
        "import sys, torch\n"
        "torch.set_num_threads(int(sys.argv[1]))\n"
        "torch.autograd.set_detect_anomaly(True)\n"
        "threads = torch.get_num_threads()\n"
    )
    assert run_here("script.py", threads + 1)["threads"] == threads + 1
    assert (torch.get_num_threads(), torch.is_anomaly_enabled(), sys.argv) == (threads, False, argv)


def test_a_command_that_fails_raises_with_its_message():
    with pytest.raises(RuntimeError, match=r"missing\.py"):
        run_stepwatch("run", "missing.py")


def describe_process():
    print("This line is not the result.")
    return {"pid": os.getpid(), "colour": os.environ["COLOUR"]}


def test_a_new_process_gets_the_functions_and_the_environment():
    environment = os.environ | {"COLOUR": "blue"}
    found = evaluate_in_new_process(
        "describe_process()", ["import os"], [describe_process], environment
    )
    assert found["colour"] == "blue"
    assert found["pid"] != os.getpid()


def test_an_error_in_a_new_process_is_shown():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        evaluate_in_new_process("1 / 0", [], [], os.environ)
