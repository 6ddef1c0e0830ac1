"""Counting the bytes that a training step keeps alive, and those that a rank holds and sends."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import psutil
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch._torch.operators import OperatorWatcher, memory_of
from stepwatch._torch.trees import tensors_in


class LiveTensors(OperatorWatcher):
    """Notes which tensors are alive after each operator, apart from the `older` ones.

    New tensors are numbered as they are made, and a view shares its base's number. `sizes` has
    the bytes for each number, and `history` has the numbers that were alive after each operator.
    """

    def __init__(self, older: Iterable[Tensor]) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.history: list[set[int]] = []
        self._older = set(map(memory_of, older))
        self._numbers: dict[int, int] = {}

    def number_of(self, tensor: Tensor) -> int:
        return self._numbers[memory_of(tensor)]

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            memory, storage = memory_of(tensor), tensor.untyped_storage()
            if memory not in self._older and memory not in self._numbers:
                self._numbers[memory] = len(self.sizes)
                self.sizes.append(storage.nbytes())
                weakref.finalize(storage, self._numbers.pop, memory)
        # AdamW reads hundreds of step counts as Python numbers, and those would fill the history.
        if not isinstance(result, int | float):
            self.history.append(set(self._numbers.values()))
        return result


class Collectives(OperatorWatcher):
    """Adds up the bytes of the whole tensors that go through each kind of communication."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for kind in ("allreduce", "allgather", "reduce_scatter"):
            if operator.namespace == "c10d" and kind in str(operator):
                # A gather or a scatter is given both a shard and the whole tensor.
                self.bytes[kind] += max(tensor.nbytes for tensor in tensors_in(args))
        return operator(*args, **kwargs)


def bytes_held(model: nn.Module, optimizer: Optimizer) -> int:
    """Return the bytes of this rank's share of the weights, gradients and optimizer state."""
    total = 0
    for weight in model.parameters():
        for tensor in tensors_in([weight, weight.grad, optimizer.state[weight]]):
            if tensor.ndim > 0:  # which leaves out the count of steps
                total += tensor.to_local().nbytes if hasattr(tensor, "to_local") else tensor.nbytes
    return total


def bytes_written() -> int:
    """Return the bytes that this process has written to files and sockets, or 0 off Linux."""
    return int(psutil.Process().io_counters().write_chars) if psutil.LINUX else 0
