"""What can be checked before a step has run: its optimizers, and their learning rates."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import SGD, Optimizer

TENSOR_LR = "Give the optimizer lr=torch.tensor(..., device=device)"


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [each for one in optimizers for group in one.param_groups for each in group["params"]]


def check_optimizer(optimizer: Optimizer, device: torch.device) -> None:
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if elsewhere := {each.device for each in group["params"]} - {device}:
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
        rate = group.get("lr")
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
    """Notices a kept autograd graph from before the first call.

    It holds the nodes that accumulate each parameter's gradient, and those stay tied to the stream
    that they were made on. A capture that met one would fail, and leave CUDA in a bad state.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        # A node that no graph holds is made for this line, and vanishes with its mark.
        for marks in self._marks():
            marks[id(self)] = True

    def _marks(self) -> list[dict[object, object]]:
        edges = [get_gradient_edge(each) for each in self._parameters if each.requires_grad]
        return [edge.node.metadata for edge in edges]  # type: ignore[misc]

    def check_gone(self) -> None:
        if any(id(self) in marks for marks in self._marks()):
            raise RuntimeError(
                "A loss or an output from before the first graphed call still has its autograd "
                "graph, which would break the capture. Delete it, or keep it detached. "
                "DistributedDataParallel holds on in the same way, and is not supported."
            )
