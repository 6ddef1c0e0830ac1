"""What a mined step costs, and whether mining reaches a tuned baseline's error sooner."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

import stepwatch as sw
from stepwatch.measuring import display
from stepwatch.measuring.statistics import median_of
from stepwatch.teaching.fields import Field, Rings
from stepwatch.teaching.models import mlp
from stepwatch.teaching.race import TUNING_SEED, Method, best_of, race, time_to, train

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
BATCH, FRACTION, ALLOWANCE, SEEDS = 2**18, 0.3, 0.05, 5
POINTS = 2**22 if ON_GPU else 2**18
SIZES = [2**power for power in ((11, 13, 14, 15, 17) if ON_GPU else (8, 9, 10, 11, 12))]
RATES = (0.002, 0.005, 0.012, 0.03)


def cost(seconds: float, graphed: bool) -> None:
    inputs, targets = torch.randn(2, BATCH, 3, device=DEVICE)
    models = {name: mlp(3, 64, 64, 64, 3).to(DEVICE) for name in ("plain", "mined", "forward")}

    def stepper(model: nn.Module, learns: bool = True) -> Callable[[], object]:
        optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True, capturable=ON_GPU)

        def step() -> None:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            if learns:
                loss.backward()
                optimizer.step()

        run = sw.graph_step(step, optimizer) if graphed else step
        for _ in range(2):
            run()
        return run

    steps = {
        "plain": stepper(models["plain"]),
        "forward": stepper(models["forward"], learns=False),
        "mined": stepper(sw.mine_hard_samples(models["mined"], fraction=FRACTION)),
    }
    result = sw.compare(steps, seconds=seconds, peak_memory=not graphed)
    print(f"\n{'As CUDA graphs' if graphed else 'Eager'}, batch {BATCH:,}\n{result}")
    plain, forward, mined = (np.array(result[name].samples) for name in steps)
    for name, shares in {
        "forward share": forward / plain,
        "target": forward / plain + FRACTION + ALLOWANCE,
        "mined step over plain": mined / plain,
        "mined step over target": mined / (forward + (FRACTION + ALLOWANCE) * plain),
    }.items():
        print(f"{name}: {display.format_estimate(median_of(shares), display.format_ratio)}")
    if (whole := result["plain"].peak_memory) and (part := result["mined"].peak_memory):
        print(f"peak memory saved: {1 - part / whole:.0%} (target: at least 40%)")


def plain(task: Field, model: nn.Module, size: int) -> Callable[[], Tensor]:
    def loss() -> Tensor:
        rows = torch.randint(len(task), (size,), device=DEVICE)
        return task.losses(model(task.inputs[rows]), task.targets[rows]).mean()

    return loss


def mined(task: Field, model: nn.Module, size: int) -> Callable[[], Tensor]:
    return plain(task, sw.mine_hard_samples(model, fraction=0.1), size)


def cached(task: Field, model: nn.Module, size: int) -> Callable[[], Tensor]:
    sampler = sw.HardSampleSampler(len(task), size, device=DEVICE)

    def loss() -> Tensor:
        rows, weights = sampler.sample()
        losses = task.losses(model(task.inputs[rows]), task.targets[rows])
        sampler.update(rows, losses.detach().sqrt())
        return (weights * losses).mean()

    return loss


def time_to_quality(seconds: float) -> None:
    task = Rings.of(POINTS, DEVICE)
    methods: dict[str, Method] = {"plain": plain, "mined": mined, "cached scores": cached}
    entrants = {}
    for name, method in methods.items():
        run = partial(train, task, method, seconds=seconds, seed=TUNING_SEED)
        tries = {setting: run(setting).error for setting in product(SIZES, RATES)}
        print(f"\n{name}: held-out error (%) in {seconds:g} s, at the rates {RATES}")
        for size in SIZES:
            print(f"{size:>8}", *(f"{100 * tries[size, rate]:7.3f}" for rate in RATES), flush=True)
        entrants[name] = method, best_of(tries)
    table = race(task, entrants, [seconds / 4, seconds / 2, seconds], SEEDS)
    errors = table.set_index(["method", "seed", "seconds"])["error"].sort_index()
    print(f"\nHeld-out error (%)\n{(100 * errors).unstack().round(3)}")
    print("\nShare of the baseline's time to reach its final error, by seed (target: 0.5)")
    for name in list(methods)[1:]:
        shares = [
            time_to(errors["plain", seed, seconds], errors[name, seed].to_dict()) / seconds
            for seed in range(SEEDS)
        ]
        print(f"{name} {entrants[name][1]}: {np.round(shares, 2)}, median {np.median(shares):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "race"])
    parser.add_argument("--seconds", type=float, default=0.5 if ON_GPU else 6, help="for each run")
    options = parser.parse_args()
    if options.only != "race":
        for graphed in (False, True)[: 1 + ON_GPU]:
            cost(6 * options.seconds, graphed)
    if options.only != "cost":
        time_to_quality(options.seconds)


if __name__ == "__main__":
    main()
