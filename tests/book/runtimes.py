"""Pythons that lack stepwatch, as a reader's does, and notebooks run in them."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from packaging.requirements import Requirement

from book._tools.checkout import ROOT


def bare_python(folder, *wanted):
    """A new Python with links to these packages of ours and what they require, and no others."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted, seen = list(wanted), set()
    if sys.version_info < (3, 12):
        # `python -m venv` installs it there, and torch 2.6 imports it without requiring it.
        wanted.append("setuptools")
    while wanted:
        needed = Requirement(wanted.pop())
        if (key := (needed.name, *needed.extras)) in seen:
            continue
        seen.add(key)
        package = importlib.metadata.distribution(needed.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(package.locate_file(top))
        for need in map(Requirement, package.requires or []):
            if not need.marker or any(need.marker.evaluate({"extra": e}) for e in ["", *key[1:]]):
                wanted.append(str(need).partition(";")[0])
    return folder / "bin/python"


def packages_of(python):
    site = sysconfig.get_path("purelib", vars={"base": python.parents[1]})
    return {each.name: each.version for each in importlib.metadata.distributions(path=[site])}


def environment(**more):
    hidden = ("PYTHONPATH", "MPLBACKEND", "STEPWATCH_QUICK")
    return {name: value for name, value in os.environ.items() if name not in hidden} | more


def run_alone(notebook, python, folder, **variables):
    """Run all its cells in a new, empty folder. The outputs are left in `notebook`."""

    class OnlyKernel(KernelSpecManager):
        def get_kernel_spec(self, name):
            launch = ["-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
            return KernelSpec(argv=[str(python), *launch], language="python")

    folder.mkdir()
    client = NotebookClient(
        notebook.node,
        km=AsyncKernelManager(kernel_spec_manager=OnlyKernel()),
        timeout=300,
        resources={"metadata": {"path": str(folder)}},
    )
    client.execute(env=environment(**variables), cleanup_kc=True)
    # A result that cannot be displayed leaves an error, and its cell still counts as run.
    outputs = [output for cell in notebook.node.cells for output in cell.get("outputs", [])]
    assert [output.evalue for output in outputs if output.output_type == "error"] == []


def text_of(cell):
    outputs = (each.get("text") or each.get("data", {}).get("text/plain") for each in cell.outputs)
    return "\n".join(filter(None, outputs))


def copy_checkout(root):
    for name in ("src", "book", "notebooks"):
        shutil.copytree(
            ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", "_config.yml", "_toc.yml"):
        shutil.copy(ROOT / name, root)
    return root


def commit_all(root):
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.run([*git, *step], check=True)
