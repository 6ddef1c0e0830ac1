"""How much work a step of each compared command does, in a unit that holds for both."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from stepwatch.trials.observed import Training

# Two amounts are the same if they differ by no more than this share, or than chance explains.
TOLERANCE, STANDARD_ERRORS = 0.005, 3


@dataclass(frozen=True)
class Amount:
    """A mean over the steps, summed over the ranks, and its standard error as a share of it."""

    mean: float
    error: float

    def per(self, other: "Amount") -> "Amount":
        return Amount(self.mean / other.mean, self.error)

    def matches(self, other: "Amount") -> bool:
        if not (self.mean and other.mean):
            return False
        chance = STANDARD_ERRORS * math.hypot(self.error, other.error)
        return abs(math.log(self.mean / other.mean)) <= max(TOLERANCE, chance)


@dataclass(frozen=True)
class StepSizes:
    unit: str  # "samples", "tokens", or "steps" where both do the same work in each
    amounts: tuple[float, float]  # in a step of A, and of B
    error: float = 0.0  # of their ratio, as a share of it


SAME = StepSizes("steps", (1, 1))


def step_sizes(first: list[Training], second: list[Training]) -> StepSizes | None:
    """The size of each side's step, or None if the steps differ in a way that no unit captures."""

    def both(name: str) -> tuple[Amount, Amount]:
        return _amount_of(first, name), _amount_of(second, name)

    samples, tokens, loaded = both("samples"), both("tokens"), both("loaded_samples")
    inputs, outputs, in_graph = both("input_values"), both("output_values"), both("graph_values")
    has_several_modules = any(work.modules > 1 for rank in first + second for work in rank.work)
    if _are_known(tokens):
        return SAME if _match(tokens) and _match(samples) else _sizes("tokens", tokens)
    if _are_known(samples):
        # The first dimension may be time, or a graph's nodes. So a second count has to agree.
        values = outputs if _are_known(outputs) else inputs
        if values[0].per(samples[0]).matches(values[1].per(samples[1])):
            if not _match(samples):
                return _sizes("samples", samples)
            if _match(loaded) or not _are_known(loaded):
                return SAME
        # The same values come out, and were only laid out or passed around in another way.
        elif _match(values) and (_match(inputs) or has_several_modules):
            return SAME
    if _are_known(loaded):
        return SAME if _match(loaded) else _sizes("samples", loaded)
    neither_trains = not any(rank.trained_weights for rank in first + second)
    is_nothing_seen = not any(amount.mean for amount in (*samples, *in_graph))
    return SAME if _match(in_graph) or (is_nothing_seen and neither_trains) else None


def _amount_of(ranks: list[Training], name: str) -> Amount:
    """The mean of one field of `Work`, which `name` names."""
    steps = zip(*(rank.work for rank in ranks), strict=False)
    counts = [sum(getattr(work, name) for work in step) for step in steps]
    if not any(counts):
        return Amount(0, 0)
    spread = stdev(counts) if len(counts) > 1 else 0
    return Amount(fmean(counts), spread / math.sqrt(len(counts)) / fmean(counts))


def _are_known(pair: tuple[Amount, Amount]) -> bool:
    return all(amount.mean for amount in pair)


def _match(pair: tuple[Amount, Amount]) -> bool:
    return pair[0].matches(pair[1])


def _sizes(unit: str, pair: tuple[Amount, Amount]) -> StepSizes:
    first, second = pair
    return StepSizes(unit, (first.mean, second.mean), math.hypot(first.error, second.error))
