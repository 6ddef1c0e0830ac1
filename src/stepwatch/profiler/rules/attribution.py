"""From sampled stacks to costs: which work is periodic, validation, or a wait for the GPU."""

import re
from collections import defaultdict
from dataclasses import replace

from stepwatch.profiler.record import Cost, Record, SampledCost, seconds_in

# Work is periodic if it was seen in under this share of the steps that its samples could have been
# spread over, and those are enough to tell.
PERIODIC_SHARE, MIN_POSSIBLE_STEPS = 0.35, 8
# A periodic forward pass is training if it adds this share of its own time to the backward passes.
MIN_BACKWARD_SHARE = 0.25


def with_costs(record: Record) -> Record:
    """Return a copy of a record with its samples turned into costs. A saved one has them."""
    if not record.sampled:
        return record
    steps = record.steps - record.profiled_steps
    backward = seconds_in([each.cost for each in record.sampled if each.cost.phase == "backward"])
    # A task is all that one line of the loop sets off, wherever in the model a sample found it.
    tasks: dict[object, list[SampledCost]] = defaultdict(list)
    for sampled in record.sampled:
        tasks[sampled.call_site, sampled.cost.phase, sampled.cost.activity].append(sampled)

    costs = []
    for task in tasks.values():
        seconds, steps_seen = seconds_in([each.cost for each in task]), task[0].steps_seen
        possible_steps = min(steps, seconds / record.sample_interval)
        is_periodic = possible_steps > max(MIN_POSSIBLE_STEPS, steps_seen / PERIODIC_SHARE)
        usual_backward = (backward - task[0].backward_seconds) / max(steps - steps_seen, 1)
        added_backward = task[0].backward_seconds - usual_backward * steps_seen
        is_validation = is_periodic and added_backward < MIN_BACKWARD_SHARE * seconds
        for sampled in task:
            cost = replace(sampled.cost, every=steps / steps_seen if is_periodic else None)
            if is_validation and cost.phase == "forward":
                cost = replace(cost, phase="other", activity="validation", line=sampled.call_site)
            # A sample from the middle of a collection does not see the collector's count rise.
            if sampled.cost.line and "gc.collect(" in sampled.cost.line.code:
                cost = replace(cost, phase="other", activity="gc")
            waiting = 0.0 if record.device == "cpu" else _waiting_share(sampled, cost)
            if waiting < 1:
                costs.append(replace(cost, seconds=cost.seconds * (1 - waiting)))
            if waiting > 0:
                costs.append(replace(cost, activity="waiting", seconds=cost.seconds * waiting))
    return replace(record, sampled=[], costs=_with_functional_forward(costs))


def _waiting_share(sampled: SampledCost, cost: Cost) -> float:
    """Return the share of a cost that was a wait for the GPU. In doubt, all of it was."""
    if sampled.waiting_share is not None:
        return sampled.waiting_share
    is_sync = sampled.may_wait and re.match(r"$|Tensor\.|torch\.synchronize", cost.function)
    # A gradient scaler and a training framework have syncs of their own.
    return 1.0 if is_sync or cost.phase == "optimizer" or cost.activity == "framework" else 0.0


def _with_functional_forward(costs: list[Cost]) -> list[Cost]:
    """Find the forward pass of a model that is no `nn.Module`, and so leaves no mark on the stack.

    Unlabelled calls of PyTorch count as forward, up to 1.5 times the backward pass's time.
    """
    forward = seconds_in([cost for cost in costs if cost.phase == "forward"])
    backward = seconds_in([cost for cost in costs if cost.phase == "backward"])
    seconds_left = 1.5 * backward if forward < 0.1 * backward else 0
    labelled = []
    for cost in sorted(costs, key=lambda cost: -cost.seconds):
        is_unlabelled = cost.phase == "other" and not (cost.activity or cost.every)
        may_be_operator = re.match(r"$|torch\.|Tensor\.", cost.function)
        if is_unlabelled and may_be_operator and cost.seconds <= seconds_left:
            seconds_left -= cost.seconds
            cost = replace(cost, phase="forward")
        labelled.append(cost)
    return labelled
