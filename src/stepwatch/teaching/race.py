"""Training against the clock, under the same rules for every method."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor, nn

from stepwatch.measuring.devices import wait_for
from stepwatch.measuring.state import preserved_randomness
from stepwatch.teaching.fields import Field
from stepwatch.techniques.graphs.step import graph_step

# Given a task, a model and a batch size, it makes a function that returns a fresh batch's loss.
Method = Callable[[Field, nn.Module, int], Callable[[], Tensor]]
Setting = tuple[int, float]  # a batch size and a learning rate
TUNING_SEED = 1000


@dataclass(frozen=True)
class Finish:
    error: float
    steps: int
    model: nn.Module


def train(task: Field, method: Method, setting: Setting, seconds: float, seed: int) -> Finish:
    """Adam for this long, with a rate that falls to zero in a straight line.

    On a GPU every method's step is replayed as a CUDA graph, or the race would only time Python.
    """
    (batch_size, rate), device = setting, task.inputs.device
    on_gpu = device.type == "cuda"
    with preserved_randomness(), _without_denormals():
        torch.manual_seed(seed)
        model, now = task.model(), torch.tensor(rate, device=device)
        optimizer = torch.optim.Adam(model.parameters(), now, fused=True, capturable=on_gpu)
        loss_of_a_batch = method(task, model, batch_size)

        def step() -> None:
            optimizer.zero_grad()
            loss_of_a_batch().backward()
            optimizer.step()

        run = graph_step(step, optimizer) if on_gpu else step
        for _ in range(2):  # What happens only once is not timed.
            run()
        wait_for([device])
        start, steps = time.perf_counter(), 0
        while (spent := (time.perf_counter() - start) / seconds) < 1:
            now.fill_(rate * (1 - spent))
            for _ in range(16 if on_gpu else 1):
                run()
                steps += 1
            wait_for([device])
    return Finish(task.held_out_error(model), steps, model)


def tune(
    error_of: Callable[[Setting], float], sizes: Sequence[int], rates: Sequence[float]
) -> dict[Setting, float]:
    """Try each size at the middle rate, then each rate at the best size. Returns every try."""
    middle = rates[len(rates) // 2]
    tries = {(size, middle): error_of((size, middle)) for size in dict.fromkeys(sizes)}
    size, _ = best_of(tries)
    return tries | {
        (size, rate): error_of((size, rate)) for rate in rates if (size, rate) not in tries
    }


def best_of(tries: Mapping[Setting, float]) -> Setting:
    return min(tries, key=lambda setting: (math.isnan(tries[setting]), tries[setting]))


def race(
    task: Field,
    entrants: Mapping[str, tuple[Method, Setting]],
    budgets: Sequence[float],
    seeds: int,
) -> pd.DataFrame:
    """A run of its own for each entrant, budget and seed, in random order within each seed."""
    rows = []
    for seed in range(seeds):
        heats = [(name, seconds) for name in entrants for seconds in budgets]
        for name, seconds in random.Random(seed).sample(heats, len(heats)):
            finish = train(task, *entrants[name], seconds, seed)
            rows.append((name, seconds, seed, finish.error, finish.steps))
    return pd.DataFrame(rows, columns=["method", "seconds", "seed", "error", "steps"])


def time_to(goal: float, errors: Mapping[float, float]) -> float:
    """The budget at which the error reaches the goal, read off a straight line on log axes.

    It is infinite if no budget does, and the shortest budget if that one already does.
    """
    ladder = sorted(errors.items())
    if ladder[0][1] <= goal:
        return ladder[0][0]
    for (short, before), (long, after) in pairwise(ladder):
        if after <= goal:
            way = math.log(before / goal) / math.log(before / after) if after else 1
            return float(short * (long / short) ** way)
    return math.inf


@contextlib.contextmanager
def _without_denormals() -> Iterator[None]:
    """A dead unit's moments decay into numbers that a CPU handles a hundred times more slowly."""
    was_on = torch.tensor(1e-30).mul(1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_on)
