"""Running a copy of the sweep script from chapter 11, in the current folder."""

import json
import shutil
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
from IPython.display import display

from stepwatch.teaching.processes import child_environment, kill_with_descendants


def copy_script() -> None:
    Path("conf").mkdir(exist_ok=True)
    for name in ("model.py", "train.py", "conf/config.yaml"):
        shutil.copyfile(Path(__file__).with_name("script") / name, name)


def sweep(name: str, overrides: str, seconds: float = 900) -> pd.DataFrame:
    """Run `python train.py --multirun` into the folder `name`, and return a row for each job."""
    shutil.rmtree(name, ignore_errors=True)
    arguments = ["train.py", "--multirun", *overrides.split(), f"hydra.sweep.dir={name}"]
    variables = child_environment()
    progress, start = display({"text/plain": ""}, raw=True, display_id=True), time.monotonic()
    with open("log.txt", "w") as log:
        launcher = psutil.Popen([sys.executable, *arguments], env=variables, stdout=log, stderr=log)
    try:
        while launcher.poll() is None and (elapsed := time.monotonic() - start) < seconds:
            line = f"{name}: {len(_result_files(name))} jobs have finished after {elapsed:.0f} s"
            progress.update({"text/plain": line}, raw=True)
            time.sleep(1)
        succeeded = launcher.poll() == 0
    finally:
        kill_with_descendants(launcher)
    progress.update({"text/plain": ""}, raw=True)
    if not succeeded:
        output = Path("log.txt").read_text(errors="replace")[-3000:]
        raise RuntimeError(f"The sweep failed, or took over {seconds} s:\n{output}")
    return pd.DataFrame([json.loads(path.read_text()) for path in _result_files(name)])


def _result_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*/result.json"), key=lambda path: int(path.parent.name))
