"""What a notebook's first cell does: add what its chapter lacks, and replace nothing."""

import importlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from stepwatch.measuring import extras
from stepwatch.teaching.contents import CHAPTERS

# A system's Python has packages such as "0.1ubuntu2", and pip refuses a file that names one.
VALID_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*(\+[a-z\d.]+)?")


class SetUpError(RuntimeError):
    """This Python cannot run the chapter. The message says what to do."""


def prepare(chapter: str) -> None:
    """Readers keep copies of the notebooks that call this, so it has to go on working."""
    if chapter not in CHAPTERS:
        raise ValueError(f"There is no chapter {chapter!r}. Choose from {list(CHAPTERS)}.")
    needs = CHAPTERS[chapter]
    if sys.platform == "win32" and not needs.windows:
        raise SetUpError(f"{needs.title} does not run on Windows. Use WSL, or Colab.")
    if old := extras.too_old(needs.modules):
        found = ", ".join(f"{extras.install_name(each)} {extras.version_of(each)}" for each in old)
        raise SetUpError(
            f"This chapter needs newer packages than {found}, and replaces none of yours. Use "
            f"another environment, or run this and restart the kernel: {pip_line(old)}"
        )
    if absent := extras.missing(needs.modules):
        add([extras.requirement(module) for module in absent])
        if extras.missing(absent):
            raise SetUpError("The packages are installed. Restart the kernel, and run this again.")
    if shutil.which("nvidia-smi") and (useful := extras.missing(needs.on_gpu)):
        try:
            add([extras.requirement(module) for module in useful])
        except SetUpError:
            print(f"That failed, so some GPU figures will be missing. Try: {pip_line(useful)}")


def pip_line(modules: Sequence[str]) -> str:
    return "pip install " + " ".join(f'"{extras.requirement(module)}"' for module in modules)


def add(requirements: Sequence[str]) -> None:
    """Install these with pip, while every package that is there is held at its version."""
    print(f"Installing {', '.join(requirements)} ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        held = Path(folder, "held.txt")
        held.write_text("\n".join(_installed()))
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--retries=1"]
        command += ["--constraint", str(held), *requirements]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    importlib.invalidate_caches()
    if done.returncode:
        raise SetUpError(
            f"pip could not add {', '.join(requirements)} beside the packages that you have. "
            "Connect to a network and run this cell again, or use a fresh environment. It said:\n"
            + "\n".join(done.stderr.strip().splitlines()[-8:])
        )
    print("Done.")


def _installed() -> list[str]:
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        # Of two copies, the first on the path is the one that gets imported.
        if name := package.name:
            versions.setdefault(re.sub(r"[-_.]+", "-", name).lower(), package.version or "")
    return [f"{name}=={it}" for name, it in versions.items() if VALID_VERSION.fullmatch(it)]
