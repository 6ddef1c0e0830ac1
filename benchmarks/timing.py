"""How often `compare` and `torch.utils.benchmark` reach the right verdict.

Both tools get the same functions, thread count and two seconds, and take turns in random order.
The truth is known by construction: the baseline repeats one matrix product 21 times, and the
rival repeats it either 21 or 20 times.
"""

import argparse
import contextlib
import random
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch.utils.benchmark import Measurement, Timer

import stepwatch as sw
from stepwatch._core.display import format_estimate, format_ratio
from stepwatch.measuring.machine import describe_machine
from stepwatch.measuring.statistics import Estimate, ratio_of, verdict_of
from stepwatch.teaching.neighbour import noisy_neighbour

SECONDS = 2.0
MARGIN = 0.02
BASELINE_PRODUCTS = 21
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE = 1024 if DEVICE.type == "cuda" else 128

Work = Callable[[], object]


def products(count: int, matrix: torch.Tensor, out: torch.Tensor) -> None:
    for _ in range(count):
        torch.mm(matrix, matrix, out=out)


def autorange(fn: Work, seconds: float) -> Measurement:
    timer = Timer("fn()", globals={"fn": fn}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=seconds)


def by_stepwatch(old: Work, new: Work) -> Estimate:
    result = sw.compare({"old": old, "new": new}, seconds=SECONDS)["new"]
    return Estimate(result.speedup, result.interval)


def by_timer(old: Work, new: Work) -> Estimate:
    """Timer gives no interval, so this bootstraps the ratio of its medians."""
    first, second = (autorange(fn, SECONDS / 2).times for fn in (old, new))
    low, high = stats.bootstrap(
        (first, second),
        lambda a, b, axis: np.median(a, axis=axis) / np.median(b, axis=axis),
        n_resamples=1000,
        method="percentile",
    ).confidence_interval
    return Estimate(float(np.median(first) / np.median(second)), (low, high))


def verdict_rates(work: Callable[[int], Work], trials: int, label: str) -> pd.DataFrame:
    tools = {"compare": by_stepwatch, "Timer": by_timer}
    cases = [
        (tool, count) for tool in tools for count in (BASELINE_PRODUCTS, BASELINE_PRODUCTS - 1)
    ]
    rows = []
    for trial in range(trials):
        print(f"\r{label}: trial {trial + 1} of {trials}", end="", file=sys.stderr)
        for tool, count in random.sample(cases, len(cases)):
            low, high = tools[tool](work(BASELINE_PRODUCTS), work(count)).interval
            covered = low <= BASELINE_PRODUCTS / count <= high
            verdict = verdict_of((low, high), MARGIN)
            if count == BASELINE_PRODUCTS:
                outcomes = {
                    "identical: a winner": verdict in ("faster", "slower"),
                    "identical: called the same": verdict == "same",
                    "identical: interval covers the truth": covered,
                }
            else:
                outcomes = {
                    "5% apart: found": verdict == "faster",
                    "5% apart: interval covers the truth": covered,
                }
            rows += [(name, tool, int(outcome)) for name, outcome in outcomes.items()]
    print(file=sys.stderr)
    frame = pd.DataFrame(rows, columns=["outcome", "tool", "trials"])
    return frame.pivot_table("trials", "outcome", "tool", aggfunc="sum")[list(tools)]


def median_agreement(fn: Work, trials: int) -> Estimate:
    tools: dict[str, Callable[[], float]] = {
        "measure": lambda: sw.measure(fn, seconds=SECONDS / 4).median,
        "Timer": lambda: autorange(fn, SECONDS / 4).median,
    }
    medians: dict[str, list[float]] = {name: [] for name in tools}
    for _ in range(trials):
        for name in random.sample(list(tools), len(tools)):
            medians[name].append(tools[name]())
    return ratio_of(medians["measure"], medians["Timer"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="about 17 s each (default: 100)")
    trials = parser.parse_args().trials
    if trials < 1:
        parser.error("--trials must be 1 or more")
    matrix = torch.randn(SIZE, SIZE, device=DEVICE)
    out = torch.empty_like(matrix)

    def work(count: int) -> Work:
        return partial(products, count, matrix, out)

    print(describe_machine(DEVICE))
    loads: dict[str, contextlib.AbstractContextManager[object]] = {
        "quiet": contextlib.nullcontext(),
        "bursty load": noisy_neighbour(burst_seconds=0.1),
    }
    tables = {}
    for label, load in loads.items():
        with load:
            tables[label] = verdict_rates(work, trials, label)
    print(f"\nOut of {trials} trials:\n{pd.concat(tables, axis='columns').to_string()}\n")

    one, large = torch.ones(1, device=DEVICE), torch.randn(8 * SIZE, 8 * SIZE, device=DEVICE)
    functions: dict[str, Work] = {
        "one-element addition": lambda: one + one,
        f"{BASELINE_PRODUCTS} small products": work(BASELINE_PRODUCTS),
        "one large product": lambda: large @ large,
    }
    for name, fn in functions.items():
        ratio = median_agreement(fn, min(trials, 20))
        summary = format_estimate(ratio.value, ratio.interval, format_ratio)
        print(f"measure / Timer, quiet, {name}: {summary}")


if __name__ == "__main__":
    main()
