"""What a mined step costs, and whether mining trains a radiance field sooner."""

import argparse
import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import stepwatch as sw
from stepwatch._core import display
from stepwatch.measuring.statistics import median_of
from stepwatch.teaching.models import mlp
from stepwatch.teaching.race import Method, Setting, race, tune_for
from stepwatch.teaching.radiance import Spheres, render
from stepwatch.techniques.mining.selection import select

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
BATCH, SMALL_BATCH, FRACTION, ALLOWANCE, SEEDS = 2**18, 16, 0.3, 0.05, 5
RAYS = 2**22 if ON_GPU else 2**19
START: Setting = {"rays": 1024 if ON_GPU else 128, "points": 32, "lr": 0.008}


def new_model() -> nn.Module:
    return mlp(3, 64, 64, 64, 3).to(DEVICE)


def make_step(model: nn.Module, size: int, graphed: bool, learns: bool = True) -> Callable[[], Any]:
    inputs, targets = torch.randn(2, size, 3, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True, capturable=graphed)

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


def cost(seconds: float, graphed: bool) -> None:
    steps = {
        "plain": make_step(new_model(), BATCH, graphed),
        "forward": make_step(new_model(), BATCH, graphed, learns=False),
        "mined": make_step(sw.mine_hard_samples(new_model(), fraction=FRACTION), BATCH, graphed),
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
        median = median_of(shares)
        estimate = display.format_estimate(median.value, median.interval, display.format_ratio)
        print(f"{name}: {estimate}")
    plain_peak, mined_peak = result["plain"].peak_memory, result["mined"].peak_memory
    if plain_peak and mined_peak:
        print(f"peak memory saved: {1 - mined_peak / plain_peak:.0%} (target: at least 40%)")


class BareTwoPasses(nn.Sequential):
    """The same two passes and the same draws as the wrapper, with none of its checks."""

    class Passes(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, inputs: Tensor, model: nn.Module) -> Any:
            ctx.inputs, ctx.model = inputs.detach(), model
            return model(inputs)

        @staticmethod
        def backward(ctx: Any, grads: Tensor) -> tuple[None, None]:
            rows, weights = select("importance", grads.norm(dim=1), round(FRACTION * len(grads)))
            assert weights is not None
            with torch.enable_grad():
                outputs = ctx.model(ctx.inputs[rows])
            outputs.backward(weights[:, None] * grads[rows])
            return None, None

    def forward(self, input: Tensor) -> Any:
        return self.Passes.apply(input.detach().requires_grad_(), self[0])


def overhead(seconds: float) -> None:
    models = {
        "bare two passes": BareTwoPasses(new_model()),
        "mine_hard_samples": sw.mine_hard_samples(new_model(), fraction=FRACTION),
        "plain": new_model(),
    }
    steps = {name: make_step(model, SMALL_BATCH, graphed=False) for name, model in models.items()}
    print(f"\nEager, batch {SMALL_BATCH}\n{sw.compare(steps, seconds=seconds)}")


def plain(task: Spheres, model: nn.Module, rays: int, points: int) -> Callable[[], Tensor]:
    def loss() -> Tensor:
        batch, colours = task.batch(rays)
        return nn.functional.mse_loss(render(model, batch, points), colours)

    return loss


def mined(
    task: Spheres, model: nn.Module, rays: int, points: int, **mining: Any
) -> Callable[[], Tensor]:
    return plain(task, sw.mine_hard_samples(model, **mining), rays, points)


def time_to_quality(longest: float) -> None:
    task, budgets = Spheres.of(RAYS, DEVICE), [longest / 4, longest / 2, longest]
    entrants: dict[str, tuple[Method, Setting]] = {
        "plain": (plain, START),
        "importance": (mined, START | {"fraction": 0.125}),
        "top-k": (partial(mined, selection="topk"), START | {"fraction": 0.25}),
    }
    heats = {}
    for name, (method, setting) in entrants.items():
        for seconds in budgets:
            print(f"Tuning {name} for {seconds:g} s", flush=True)
            setting = tune_for(task, method, setting, seconds)
            heats[name, seconds] = method, setting
    print("\nThe best settings")
    for heat, (_, setting) in heats.items():
        print(heat, setting)
    table = race(task, heats, SEEDS).set_index(["method", "seconds", "seed"]).sort_index()
    psnr, errors = table["psnr"].unstack(), table["error"]
    print(f"\nHeld-out PSNR (dB), by seed\n{psnr.assign(median=psnr.median(axis=1)).round(2)}")
    for name in list(entrants)[1:]:
        gains = psnr.loc[name] - psnr.loc["plain"]
        print(f"\n{name}: dB over plain training in equal time (target: 1)")
        print(gains.assign(median=gains.median(axis=1)).round(2))
        sooner = [
            longest / time_to(errors["plain", longest, seed], errors[name, :, seed].to_dict())
            for seed in range(SEEDS)
        ]
        print("How much sooner it reaches plain training's last PSNR, or 0 for never (target: 2)")
        print(f"{np.round(sooner, 2)}, median {np.median(sooner):.2f}")


def time_to(goal: float, errors: Mapping[float, float]) -> float:
    """Return the budget at which the error reaches the goal, read off a straight line on log axes.

    That is infinity if no budget does, and the shortest budget if that one already does.
    """
    by_budget = sorted(errors.items())
    if by_budget[0][1] <= goal:
        return by_budget[0][0]
    for (short, before), (long, after) in pairwise(by_budget):
        if after <= goal:
            share = math.log(before / goal) / math.log(before / after) if after else 1
            return float(short * (long / short) ** share)
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "race"])
    parser.add_argument("--seconds", type=float, default=1 if ON_GPU else 16, help="longest run")
    options = parser.parse_args()
    if options.only != "race":
        cost(2 * options.seconds, graphed=False)
        if ON_GPU:
            cost(2 * options.seconds, graphed=True)
        overhead(options.seconds)
    if options.only != "cost":
        time_to_quality(options.seconds)


if __name__ == "__main__":
    main()
