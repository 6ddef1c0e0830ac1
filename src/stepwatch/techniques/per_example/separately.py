"""The two methods that run each example on its own: a loop, and vmap."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepwatch._core.display import without_warning
from stepwatch._torch.autograd import graph_of, has_custom_function, leaves_of, through_dot_grad
from stepwatch._torch.modules import held_in, slots_of, swap
from stepwatch.measuring.errors import widened
from stepwatch.techniques.per_example.factors import Chunk
from stepwatch.techniques.per_example.job import Job, NotCovered

NO_BATCHING_RULE = "There is a performance drop"  # How a warning of vmap's begins.


def by_loop(job: Job, copies: int) -> Iterator[Chunk]:
    for row in range(job.size):
        with job.borrowed():
            gradients = ordinary_gradients(job, job.rows(slice(row, row + 1)).loss_alone(copies))
        yield 1, {name: [widened(gradient).unsqueeze(0)] for name, gradient in gradients.items()}


def by_vmap(job: Job, copies: int) -> Chunk:
    all_slots = slots_of(job.modules.values())
    slots = [(holder, key) for holder, key in all_slots if holder[key].requires_grad]
    names = [job.names_by_id[id(parameter)] for parameter in held_in(slots)]

    def loss(weights: dict[str, Any], inputs: Any, targets: Any) -> Tensor:
        swap(slots, [weights[name] for name in names])
        example = replace(job, inputs=inputs, targets=targets).map(lambda row: row[None])
        return example.loss_alone(copies)

    weights = {name: weight.detach() for name, weight in job.parameters.items()}
    batch = job.map(Tensor.detach)
    run = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0, 0), randomness="different")
    # The fused attention kernels have no batching rules.
    with job.borrowed(), sdpa_kernel(SDPBackend.MATH), without_warning(NO_BATCHING_RULE):
        gradients, losses = run(weights, batch.inputs, batch.targets)
    reached = {id(leaf) for leaf in leaves_of(graph_of(losses))}
    for name, parameter in job.parameters.items():
        if id(parameter) in reached:
            raise NotCovered(f"{name} is also used through a reference from outside its module")
    return job.size, {name: [widened(gradients[name].detach())] for name in job.parameters}


def ordinary_gradients(job: Job, loss: Tensor) -> dict[str, Tensor]:
    """Return what `loss.backward()` would add to each parameter's `.grad`."""
    parameters = list(job.parameters.values())
    nodes = graph_of(loss)
    if has_custom_function(nodes):
        found = through_dot_grad(loss, parameters, leaves_of(nodes))
    else:
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {
        name: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        for (name, parameter), gradient in zip(job.parameters.items(), found, strict=True)
    }
