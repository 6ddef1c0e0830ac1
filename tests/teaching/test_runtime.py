"""The first cell adds what is missing and replaces nothing, with the real pip and tiny wheels."""

import os
import re
import subprocess
import tomllib
import zipfile

import pytest

from book._tools.checkout import ROOT, find_chapters
from book._tools.evidence.notebook import Notebook
from stepwatch._core import packages
from stepwatch.teaching import claims, runtime
from stepwatch.teaching.contents import CHAPTERS
from tests.book.runtimes import bare_python, environment, packages_of


def write_wheel(folder, name, version, *requires):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        "Provides-Extra: more",
    ]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(
            f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requires])
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.mark.integration
def test_pip_picks_what_fits_and_never_replaces(tmp_path):
    python = bare_python(tmp_path / "python", "pip")
    for wheel in [("base", 1), ("base", 2), ("fits", 1, "base"), ("fits", 2, "base>=2")]:
        write_wheel(tmp_path, *wheel)
    write_wheel(tmp_path, "greedy", 1, "base>=2")
    (odd := tmp_path / "system/odd-0.1ubuntu2.dist-info").mkdir(parents=True)
    (odd / "METADATA").write_text("Metadata-Version: 2.1\nName: odd\nVersion: 0.1ubuntu2")
    variables = environment(
        PIP_NO_INDEX="1",
        PIP_FIND_LINKS=str(tmp_path),
        PYTHONPATH=os.pathsep.join([str(ROOT / "src"), str(odd.parent)]),
    )

    def add(requirement):
        program = f"from stepwatch.teaching.runtime import add; add([{requirement!r}])"
        return subprocess.run(
            [python, "-c", program], env=variables, capture_output=True, text=True
        )

    assert add("base==1").returncode == add("fits").returncode == 0
    before = packages_of(python)
    assert (before["base"], before["fits"]) == ("1", "1")
    assert "could not add greedy beside the packages that you have" in add("greedy").stderr
    assert packages_of(python) == before

    # As on Colab, where torch asks for other CUDA libraries than those that are there.
    unmet = write_wheel(tmp_path, "unmet", 1, "base==2", 'helper; extra == "more"')
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", unmet], check=True)
    write_wheel(tmp_path, "helper", 1)
    write_wheel(tmp_path, "trainer", 1, "unmet[more]")
    assert add("trainer").stderr == ""
    assert packages_of(python) == before | dict.fromkeys(["unmet", "helper", "trainer"], "1")


@pytest.fixture
def added(monkeypatch):
    calls = []
    monkeypatch.setattr(runtime, "add", calls.append)
    return calls


def test_nothing_is_installed_where_nothing_is_missing(added, capsys):
    for name in CHAPTERS:
        runtime.prepare(name)
    assert (added, capsys.readouterr().out) == ([], "")


def test_only_this_chapters_packages_are_added(added, monkeypatch):
    monkeypatch.setattr(packages, "_is_installed", lambda module: added or module != "lightning")
    runtime.prepare("01_async_timing")
    assert added == []
    runtime.prepare("11_sweeps_and_clusters")
    assert added == [["lightning>=2.2"]]


def test_an_old_torch_is_named_and_left_alone(added, monkeypatch):
    versions = {"torch": "2.5.1+cu121", "numpy": "1.26.0", "scipy": "1.100"}
    monkeypatch.setattr(packages, "version_of", versions.get)
    with pytest.raises(runtime.SetUpError, match=r'than torch 2\.5\.1\+cu121, and.*"torch>=2\.6"$'):
        runtime.prepare("01_async_timing")
    assert added == []


def test_a_chapter_may_need_newer_versions_than_the_package(added, monkeypatch):
    monkeypatch.setattr(packages, "version_of", {"torch": "2.9.0"}.get)
    runtime.prepare("15_torch_compile")
    with pytest.raises(runtime.SetUpError, match=r'than torch 2\.9\.0, and.*"torch>=2\.11"$'):
        runtime.prepare("16_ddp_and_fsdp")


def test_a_chapter_goes_on_without_the_gpus_optional_package(monkeypatch, capsys):
    def fail(requirements):
        raise runtime.SetUpError

    monkeypatch.setattr(runtime, "add", fail)
    monkeypatch.setattr(runtime.shutil, "which", lambda name: name)
    monkeypatch.setattr(packages, "_is_installed", lambda module: module != "pynvml")
    runtime.prepare("10_filling_the_gpu")
    assert "nvidia-ml-py" in capsys.readouterr().out


def test_the_book_extra_holds_what_the_chapters_use():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    core = [it.split(">=")[0] for it in project["dependencies"]]
    assert packages.requirement("matplotlib") == "matplotlib>=3.9"  # The extra's is the higher.
    used = {module for needs in CHAPTERS.values() for module in (*needs.modules, *needs.on_gpu)}
    for_the_book = {*core, *(it.split(">=")[0] for it in optional["book"])}
    # Only a report's page needs Jinja, and torch brings it.
    assert for_the_book == {"jinja2", *map(packages.install_name, used)}


def test_the_contents_match_the_notebooks():
    notebooks = [*map(Notebook.read, find_chapters(ROOT))]
    assert {it.name: it.title for it in notebooks} == {n: it.title for n, it in CHAPTERS.items()}
    scopes = {wording: scope for scope, (wording, _) in claims.SCOPES.items()}
    for notebook in notebooks:
        used = {scopes[claim.hardware] for claim in notebook.claims} - {"any", "cpu", "cpu-run"}
        assert used == set(CHAPTERS[notebook.name].without), notebook.name
        code = "\n".join(cell.source for cell in notebook.code_cells)
        imported = set(re.findall(r"^(?:from|import) (\w+)", code, re.M))
        known = {name for name in imported if packages.install_name(name) in packages.bounds()}
        assert known <= set(CHAPTERS[notebook.name].modules)
