"""The two methods that run each example on its own: a loop, and vmap."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepwatch.techniques.autograd_graph import graph_of, has_custom_function, leaves_of
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.parts import Parts, widened


def by_loop(job: Job, copies: int) -> Iterator[tuple[int, Parts]]:
    for example in job.chunks(1):
        with job.borrowed():
            gradients = ordinary_gradients(job, loss_alone(example, copies))
        yield 1, {name: [widened(gradient).unsqueeze(0)] for name, gradient in gradients.items()}


def by_vmap(job: Job, copies: int) -> Parts:
    names = job.names_by_id()
    places = [
        (module._parameters, key, names[id(parameter)])
        for module in job.modules.values()
        for key, parameter in module._parameters.items()
        if id(parameter) in names
    ]

    def loss(weights: dict[str, Any], inputs: Any, targets: Any) -> Tensor:
        # Not functional_call, which leaves a layer that has two names with the wrong weights.
        for holder, key, name in places:
            holder[key] = weights[name]
        example = replace(job, inputs=inputs, targets=targets).changed(lambda row: row[None])
        return loss_alone(example, copies)

    weights = {name: weight.detach() for name, weight in job.parameters.items()}
    batch = job.changed(Tensor.detach)
    run = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0, 0), randomness="different")
    # The fused attention kernels have no batching rules.
    with job.borrowed(), sdpa_kernel(SDPBackend.MATH), quiet_vmap():
        gradients, losses = run(weights, batch.inputs, batch.targets)
    reached = {id(leaf) for leaf in leaves_of(graph_of(losses))}
    for name, parameter in job.parameters.items():
        if id(parameter) in reached:
            raise NotCovered(f"{name} is also used through a reference from outside its module")
    return {name: [widened(gradients[name].detach())] for name in job.parameters}


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """An operator with no batching rule runs in a loop, and the user can do nothing about that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def loss_alone(example: Job, copies: int) -> Tensor:
    """One example's loss. A model that squeezes its output needs it twice to make a batch."""
    return example.changed(lambda tensor: torch.cat([tensor] * copies)).losses()[0]


def ordinary_gradients(job: Job, loss: Tensor) -> dict[str, Tensor]:
    """What `loss.backward()` would add to each parameter's `.grad`."""
    parameters = list(job.parameters.values())
    nodes = graph_of(loss)
    if has_custom_function(nodes):
        found = _through_dot_grad(loss, parameters, leaves_of(nodes))
    else:
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return {
        name: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        for (name, parameter), gradient in zip(job.parameters.items(), found, strict=True)
    }


def _through_dot_grad(
    loss: Tensor, parameters: list[Tensor], leaves: list[Tensor]
) -> Sequence[Tensor | None]:
    # A re-entrant checkpoint runs a backward pass of its own, which reports only through .grad.
    kept = [(leaf, leaf.grad, leaf._post_accumulate_grad_hooks) for leaf in parameters + leaves]
    hooks = [(registry, dict(registry)) for *_, registry in kept if registry]
    try:
        for leaf, *_ in kept:
            leaf.grad = None
        for registry, _ in hooks:  # Such a hook may step an optimizer.
            registry.clear()
        loss.backward()
        return [parameter.grad for parameter in parameters]
    finally:
        for leaf, gradient, _ in kept:
            leaf.grad = gradient
        for registry, contents in hooks:
            registry.update(contents)
