"""Refusing a model whose second forward pass would not repeat its first."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from stepwatch.measuring import operators
from stepwatch.measuring.state import eagerly

TWICE = "Mining runs the forward pass twice, the second time on some of the rows"
ELSEWHERE = "or mine only the part of the model that lacks it"
# A second pass uses other kernels, and TF32 or half precision rounds them differently.
TOLERANCE = 0.05


def label(name: str, layer: nn.Module) -> str:
    return f"{f'Layer {name!r}' if name else 'The model'} ({type(layer).__name__})"


def check_layers(model: nn.Module) -> None:
    """Refuse the layers whose settings give them away."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ValueError(
                f"{label(name, layer)} expects one forward pass for each backward pass. "
                "Call mine_hard_samples on the model inside it, and wrap the result."
            )
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and (
            layer.training or layer.running_mean is None
        ):
            raise ValueError(
                f"{label(name, layer)} is a BatchNorm layer that uses the batch's statistics. "
                f"{TWICE}, whose statistics differ. Put it in eval mode with running statistics, "
                f"use GroupNorm or LayerNorm, {ELSEWHERE}."
            )


class _Watcher(TorchDispatchMode):
    """Stops an operator that is random or has a side effect, before it runs."""

    def __init__(self, protected: dict[int, str], running: list[str]) -> None:
        super().__init__()
        self.protected, self.running = protected, running

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        arguments = operators.named_arguments(operator, args, kwargs or {})
        if operators.is_random(operator, arguments):
            raise ValueError(
                f"{self.running[-1]} draws random numbers, as dropout does. {TWICE}, which would "
                f"draw others. Set its dropout to 0, put it in eval mode, {ELSEWHERE}."
            )
        for tensor in operators.written_by(operator, arguments):
            if what := self.protected.get(operators.memory_of(tensor)):
                raise ValueError(
                    f"{self.running[-1]} overwrites {what}. {TWICE}, so that would happen twice. "
                    f"Use inplace=False or eval mode there, {ELSEWHERE}."
                )
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching(model: nn.Module, inputs: Sequence[Tensor]) -> Iterator[None]:
    """Refuse, by the layer's name, randomness and side effects in a forward pass inside."""
    owned = [*model.named_parameters(), *model.named_buffers()]
    protected = {operators.memory_of(tensor): repr(name) for name, tensor in owned}
    protected |= {operators.memory_of(tensor): "the model's input" for tensor in inputs}
    running = [label("", model)]

    def leave(*_: object) -> None:
        running.pop()

    with contextlib.ExitStack() as undo:
        for name, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks

                def enter(*_: object, name: str = label(name, layer)) -> None:
                    running.append(name)

                undo.callback(layer.register_forward_pre_hook(enter, prepend=True).remove)
                undo.callback(layer.register_forward_hook(leave, always_call=True).remove)
        with eagerly(), _Watcher(protected, running):
            yield


class Agreement:
    """Whether the second pass gave the picked rows the outputs that the first had given them.

    Waiting for a GPU's answer would be a host sync, so it travels back in its own time.
    """

    def __init__(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        pairs = [(a.float(), b.detach().float()) for a, b in zip(first, second, strict=True)]
        differs = torch.stack([(a - b).norm() > TOLERANCE * a.norm() for a, b in pairs]).any()
        self._arrival = None
        if differs.is_cuda:
            self._agrees = (~differs).to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(differs.device).record_event()
        else:
            self._agrees = ~differs if differs.is_meta else (~differs).to("cpu")

    def settle(self) -> bool:
        """Raise if they differ. Otherwise, say whether the answer has arrived."""
        if self._arrival is not None and not self._arrival.query():
            return False
        torch._assert_async(
            self._agrees,
            f"{TWICE}, and those rows got other outputs than at first. So the model mixes its "
            "rows, or its first dimension is not the samples (batch_first=False?), or an input "
            "that all the rows share happens to have as many rows as the batch. Mine a part of "
            "the model that treats each row alone, and keep a shared input as a buffer.",
        )
        return True
