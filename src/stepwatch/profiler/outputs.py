"""The files that `--json` and `--html` name."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stepwatch._core import saving
from stepwatch.profiler.result import Run

DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    html: Path | None

    def check(self, inputs: Iterable[str | Path]) -> None:
        """Refuse now, and not after hours of training, what would fail or would replace work."""
        taken = [*inputs]
        for option, path in (("--json", self.json), ("--html", self.html)):
            if path is None:
                continue
            if path.suffix == ".py" or any(_is_same_file(path, other) for other in taken):
                raise ValueError(
                    f"The report would replace {path}. {option} takes the name of the file to "
                    f"write, as in `{option} report.{option[2:]}`."
                )
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
            saving.check_replaceable(path, "json" if option == "--json" else "html")
            taken.append(path)

    def check_against_saved(self, run: Run) -> None:
        """Refuse to replace a saved run, which `report --json run*.json` names by mistake."""
        if not (self.json and self.json.is_file() and self.json.stat().st_size):
            return
        earlier: Run = saving.read(self.json, [Run])
        is_newer_job = len(earlier._records) == len(run._records) > 1
        if earlier._records != run._records and not is_newer_job:
            raise ValueError(
                f"The report would replace the run that is saved in {self.json}. --json takes the "
                "name of a new file, as in `stepwatch report --json job.json run.rank*.json`."
            )

    def of_rank(self, rank: int, ranks: int) -> "Outputs":
        """Return one rank's outputs: a JSON file of its own, and for rank 0 the page."""
        json = self.json
        if json and ranks > 1 and not is_stream(json):
            json = json.with_name(f"{json.stem}.rank{rank}{json.suffix}")
        return Outputs(json, None if rank else self.html)


def is_stream(path: Path) -> bool:
    """Return whether a path is a pipe, a terminal or the like, which can be written only once."""
    return (path.exists() and not path.is_file()) or str(path).startswith(DESCRIPTORS)


def _is_same_file(path: Path, other: str | Path) -> bool:
    if is_stream(path):
        return False
    try:
        return path.samefile(other)
    except (OSError, ValueError):  # One of them does not exist, or is no path at all.
        return os.path.abspath(path) == os.path.abspath(other)
