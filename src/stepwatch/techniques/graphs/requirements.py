"""Checks before a capture: of the optimizers, and that no earlier autograd graph is alive."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import SGD, Optimizer

TENSOR_LR = "Give the optimizer lr=torch.tensor(..., device=device)"


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


def check_optimizers(optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Raise if an optimizer keeps part of its state where a replay cannot update it."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            _check_group(optimizer, group, device)


def _check_group(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> None:
    name, rate = type(optimizer).__name__, group.get("lr")
    if elsewhere := {parameter.device for parameter in group["params"]} - {device}:
        raise ValueError(
            f"{name} has parameters on {elsewhere.pop()} and on {device}, and a graph runs on "
            "one device. Move the whole model to one."
        )
    if device.type == "cuda" and group.get("capturable") is False:
        raise ValueError(
            f"{name} counts its steps on the CPU, where a replay cannot reach. Build it with "
            "capturable=True. fused=True alone is not enough."
        )
    if device.type != "cuda" and "capturable" in group and not group.get("fused"):
        raise ValueError(
            f"{name} reads its count of steps as a Python number, which a replay would freeze. "
            f"On a CPU, {'pass fused=True' if 'fused' in group else 'use SGD or fused Adam'}. "
            "On a GPU, pass capturable=True."
        )
    if not isinstance(rate, Tensor):
        if "initial_lr" in group:  # which every scheduler writes
            raise ValueError(
                f"{name} has a scheduler, and its learning rate is a Python number. A replay "
                f"would keep that number for good. {TENSOR_LR}."
            )
    elif rate.device != device:
        raise ValueError(
            f"{name}'s learning rate is on {rate.device}, so a replay on {device} would keep "
            f"its present value for good. {TENSOR_LR}."
        )
    elif isinstance(optimizer, SGD) and not group.get("fused"):
        raise ValueError(
            "SGD reads a tensor learning rate back to the host at every step, which cannot be "
            "captured. Build it with fused=True."
        )


class EarlierGraphs:
    """Detects an autograd graph that was made before this object, and is still alive.

    Such a graph holds the nodes that accumulate each parameter's gradient, and those stay tied to
    the stream that made them. A capture that met one would fail, and leave CUDA in a bad state.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        # Mark each node. One that no graph holds is freed at once, and its mark goes with it.
        for metadata in self._node_metadata():
            metadata[id(self)] = True

    def _node_metadata(self) -> list[dict[object, object]]:
        edges = [get_gradient_edge(weight) for weight in self._parameters if weight.requires_grad]
        return [edge.node.metadata for edge in edges]  # type: ignore[misc]

    def check_freed(self) -> None:
        if any(id(self) in metadata for metadata in self._node_metadata()):
            raise RuntimeError(
                "A loss or an output from before the first graphed call still has its autograd "
                "graph, which would break the capture. Delete it, or keep it detached. "
                "DistributedDataParallel holds on in the same way, and is not supported."
            )
