"""What does it cost a trial that its files are protected?

A supervisor answers each system call that names a file, so the cost is for each file, and not for
each byte. Each workload is timed inside a plain process and inside a trial, in turn.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from stepwatch._core.display import format_estimate, format_ratio, format_seconds, text_table
from stepwatch.measuring.statistics import ratio_of


def time_workloads() -> dict[str, float]:
    import torch
    from PIL import Image

    Path("log.txt").write_text("With no change at all, a trial's reads are cheaper.")
    model, inputs = torch.nn.Linear(512, 512), torch.randn(256, 512)
    weights = torch.randn(2**23)
    workloads: dict[str, tuple[int, Callable[[], object]]] = {
        "a forward and a backward pass": (200, lambda: model(inputs).sum().backward()),
        "read a file of 4 KiB": (3000, Path("small").read_bytes),
        "decode a JPEG file, 640 by 427": (100, lambda: Image.open("photo.jpg").convert("RGB")),
        "save 32 MiB": (5, lambda: torch.save(weights, "last.pt")),
    }
    seconds = {}
    for name, (calls, work) in workloads.items():
        work()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        seconds[name] = (time.perf_counter() - start) / calls
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        print(json.dumps(time_workloads()))
        return
    from PIL import Image
    from sklearn.datasets import load_sample_image

    trial = [sys.executable, "-m", "stepwatch", "run", "--steps", "1"]
    commands = {"allowed": [*trial, "--allow-writes"], "protected": trial}
    times: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small").write_bytes(bytes(4096))
        Image.fromarray(load_sample_image("china.jpg")).save(Path(folder, "photo.jpg"))
        for _ in range(options.rounds):
            for name in random.sample(list(commands), 2):
                command = [*commands[name], str(Path(__file__).resolve()), "--inside"]
                done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
                times[name].append(json.loads(done.stdout))
    rows = [["", *commands, "ratio"]]
    for workload in times["allowed"][0]:
        allowed, protected = ([each[workload] for each in times[name]] for name in commands)
        ratio = ratio_of(protected, allowed)
        medians = (format_seconds(median(each)) for each in (allowed, protected))
        rows.append(
            [workload, *medians, format_estimate(ratio.value, ratio.interval, format_ratio)]
        )
    print(text_table(rows))


if __name__ == "__main__":
    main()
