"""Adding up the samples of a stack, step by step, and saying at the end what each place was."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from stepwatch._core.call_stack import Line
from stepwatch.profiler.collect.stacks import Place, Spot
from stepwatch.profiler.record import Cost

# Work that was seen in under this share of the steps that it could have been is periodic.
SELDOM, FEWEST_VISITS = 0.35, 8
# A periodic forward pass is training if it adds this share of its own time to the backward passes.
LEAST_BACKWARD = 0.25
Job = tuple[Spot | None, str, str]


class Tally:
    """A step's samples count once it has ended, so start-up and what follows the run stay apart."""

    def __init__(self) -> None:
        self._step = 0
        self._seconds: dict[Place, float] = defaultdict(float)
        self._moments: dict[Place, float] = defaultdict(float)
        self._visits: dict[Job, int] = defaultdict(int)
        self._backward_seconds = 0.0
        self._backward_beside: dict[Job, float] = defaultdict(
            float
        )  # in the steps that had the job
        self._current: dict[Place, float] = defaultdict(float)

    def add(self, place: Place, seconds: float, step: int) -> None:
        self._reach(step)
        self._current[place] += seconds

    def costs(self, steps: int, interval: float, waits: Mapping[Place, float] | None) -> list[Cost]:
        """`waits` is None without a GPU, and else each profiled place's share of time blocked."""
        self._reach(steps)
        by_job: dict[Job, float] = defaultdict(float)
        for place, seconds in self._seconds.items():
            by_job[_job(place)] += seconds
        costs = []
        for place, seconds in self._seconds.items():
            visits, possible = self._visits[_job(place)], min(steps, by_job[_job(place)] / interval)
            every = steps / visits if max(FEWEST_VISITS, visits / SELDOM) < possible else None
            line, mean_step = place.line and Line(*place.line), self._moments[place] / seconds
            cost = Cost(*place[:3], line, seconds, mean_step, every)
            if every and place.phase == "forward" and not self._trains(_job(place), by_job, steps):
                site = place.site and Line(*place.site)
                cost = replace(cost, phase="other", activity="validation", line=site)
            if line and "gc.collect(" in line.code:  # Samples from midway see no count rise.
                cost = replace(cost, phase="other", activity="gc")
            waiting = 0.0 if waits is None else waits.get(place, _may_wait(place, cost))
            if waiting < 1:
                costs.append(replace(cost, seconds=seconds * (1 - waiting)))
            if waiting > 0:
                costs.append(replace(cost, activity="waiting", seconds=seconds * waiting))
        return _with_bare_forward(costs)

    def _trains(self, job: Job, seconds_by_job: Mapping[Job, float], steps: int) -> bool:
        """Whether the steps that had this forward pass also had more of a backward pass."""
        visits, beside = self._visits[job], self._backward_beside[job]
        usual = (self._backward_seconds - beside) / max(steps - visits, 1)
        return beside - usual * visits >= LEAST_BACKWARD * seconds_by_job[job]

    def _reach(self, step: int) -> None:
        if step != self._step:
            for place, seconds in self._current.items():
                self._seconds[place] += seconds
                self._moments[place] += seconds * self._step
            backward = sum(it for place, it in self._current.items() if place.phase == "backward")
            self._backward_seconds += backward
            for job in set(map(_job, self._current)):
                self._visits[job] += 1
                self._backward_beside[job] += backward
            self._step = step
            self._current.clear()


def _job(place: Place) -> Job:
    """What one line of the loop sets off, wherever inside the model the sample found it."""
    return place.site, place.phase, place.activity


def _may_wait(place: Place, cost: Cost) -> float:
    """For a place that no profile saw. A scaler and a framework have syncs of their own."""
    is_bare = re.match(r"$|Tensor\.|torch\.synchronize", cost.function)
    has_sync = is_bare and place.may_wait
    return float(bool(has_sync) or cost.phase == "optimizer" or cost.activity == "framework")


def _with_bare_forward(costs: list[Cost]) -> list[Cost]:
    """A model that is no nn.Module leaves no mark on the stack. Its backward pass shows it."""
    forward, backward = (
        sum(cost.seconds for cost in costs if cost.phase == phase)
        for phase in ("forward", "backward")
    )
    room = 1.5 * backward if forward < 0.1 * backward else 0
    for cost in sorted(costs, key=lambda cost: -cost.seconds):
        is_bare = cost.phase == "other" and not (cost.activity or cost.every)
        if is_bare and re.match(r"$|torch\.|Tensor\.", cost.function) and cost.seconds <= room:
            cost.phase, room = "forward", room - cost.seconds
    return costs
