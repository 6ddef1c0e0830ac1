"""On a node: say what this Python has, and find the chapters that most need recording."""

import argparse
import json
import platform
import sys
from pathlib import Path

import torch

from book._tools.checkout import BookError, find_chapters
from book._tools.evidence import execute as execute  # Fail now if this Python could not record.
from book._tools.evidence.keeping import restore_ids
from book._tools.evidence.matching import run_of
from book._tools.evidence.notebook import Notebook
from book._tools.evidence.runs import runs_of
from stepwatch.teaching.chapter import size_asked_for, size_suited_to

# How well the GPUs' runs cover a chapter, from the worst to the best.
NO_GPU_RUN, EARLIER_GPU_RUN, PRESENT_GPU_RUN, DONE = range(4)


def neediest_first(root: Path, results: Path, size: str, only_this_size: bool) -> list[str]:
    """The chapters, by how well the GPUs' runs cover them. Those done in `results` are left out."""
    coverage = {}
    for path in find_chapters(root):
        try:
            chapter = Notebook.read(path)
            coverage[path.stem] = _coverage(root, results, chapter, size, only_this_size)
        except BookError as error:  # One damaged chapter must not cost the others their slot.
            print(error)
            coverage[path.stem] = PRESENT_GPU_RUN
    to_do = [name for name in coverage if coverage[name] != DONE]
    return sorted(to_do, key=lambda name: coverage[name])


def _coverage(root: Path, results: Path, chapter: Notebook, size: str, only_this_size: bool) -> int:
    earlier_slots = [*map(Notebook.read, sorted(results.rglob(chapter.source.name)))]
    for executed in earlier_slots:
        restore_ids(executed, chapter)
    done = [run_of(executed, chapter) for executed in earlier_slots]
    if any(run.is_current and run.size == size for run in done):
        return DONE
    # A record alone has no outputs to show, and another chapter's run has only a few.
    runs = [run for run in runs_of(root, chapter) if run.executed and not run.from_chapter] + done
    runs = [run for run in runs if run.gpu and (run.size == size or not only_this_size)]
    covers = (PRESENT_GPU_RUN if run.is_current else EARLIER_GPU_RUN for run in runs)
    return max(covers, default=NO_GPU_RUN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    parser.add_argument("results", type=Path, help="what earlier slots left")
    parser.add_argument("plan", type=Path, help="where to write the answer, as JSON")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else "no CUDA GPU"
    print(f"Python {platform.python_version()}, and torch {torch.__version__} with {gpu}")
    try:
        asked = size_asked_for()
        is_forced = asked not in (None, "quick")  # Recording ignores the quick size.
        size = str(asked) if is_forced else size_suited_to(device)
        found = neediest_first(options.root, options.results, size, only_this_size=is_forced)
    except (BookError, ValueError) as error:
        sys.exit(str(error))
    options.plan.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
