"""Running `stepwatch` as a user does, and comparing folders."""

import os
import subprocess
import sys
from pathlib import Path

STEPWATCH = [sys.executable, "-m", "stepwatch"]
TRAIN = """
import os, random, sys, time
loaded = [name for name in ("torch", "numpy") if name in sys.modules]
random.seed(0)
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

def step(batch=None):
    model(torch.randn(4) if batch is None else batch).sum().backward()
    optimizer.step()
"""


def run(command, folder, variables=None, **options):
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (variables or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def stepwatch(folder, *words, **options):
    return run([*STEPWATCH, *map(str, words)], folder, **options)


def make(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content)


def contents(folder, with_times=False):
    """Each entry's kind and mode, and its bytes or its link's target."""
    found = {}
    for path in sorted(Path(folder).rglob("*")):
        state = path.lstat()
        held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = state.st_mode, held
        if with_times and not path.is_dir():
            found[str(path.relative_to(folder))] += (state.st_mtime_ns, state.st_ctime_ns)
    return found
