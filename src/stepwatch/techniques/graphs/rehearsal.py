"""Warm-up runs that can be undone, and that show whether a replay would do what the step does."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from stepwatch._core.call_stack import Line, lines_to_blame, quoted
from stepwatch._torch import operators, trees
from stepwatch._torch.generators import identity_of
from stepwatch._torch.operators import OperatorWatcher, memory_of
from stepwatch._torch.trees import tensors_in

SCALARS = (bool, int, float, complex, str, torch.dtype, type(None))


@dataclass(frozen=True)
class Operation:
    """One operator call. `places` locates each argument that existed before the run."""

    name: str
    constants: str
    shapes: tuple[torch.Size, ...]
    places: tuple[tuple[int, int] | None, ...]  # a storage, and an offset in it
    lines: tuple[Line, Line | None]  # to quote in an error


class Undo:
    """The values that tensors had before they were first overwritten."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def save(self, tensor: Tensor) -> None:
        if memory_of(tensor) not in self._saved and tensor.layout == torch.strided:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            whole.set_(tensor.untyped_storage())
            self._saved[memory_of(tensor)] = whole, whole.clone()

    def restore(self) -> None:
        """Put the saved values back in place, since a graph holds the addresses."""
        for whole, values in self._saved.values():
            whole.copy_(values)


class Rehearsal(OperatorWatcher):
    """Lists the operators of each run, and saves whatever they are about to overwrite."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.runs: list[list[Operation]] = []
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        # The tensors that a run used and did not make. Held, so that none's memory is reused.
        self.existing: dict[int, Tensor] = {}
        self._device, self._undo = device, Undo()
        self._made: set[int] = set()

    def run(self, step: Callable[[], Any]) -> Any:
        self.runs.append([])
        self._made = set()
        with self:
            return step()

    def has_used(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self.existing

    def undo(self) -> None:
        self._undo.restore()
        for generator, state in self.generators.values():
            generator.set_state(state)

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operators.name_of(operator)
        arguments = operators.named_arguments(operator, args, kwargs)
        given, layout = trees.taken_apart(arguments)
        constants: list[object] = [leaf for leaf in layout.leaves if isinstance(leaf, SCALARS)]
        if name == "lift_fresh":  # Python data that has just become a tensor
            self._made.add(memory_of(given[0]))
            constants.append(given[0].tolist() if given[0].is_cpu else None)
        existing = {memory_of(t): t for t in given if memory_of(t) not in self._made}
        self.existing |= existing
        written = [t for t in operators.written_by(operator, arguments) if memory_of(t) in existing]
        for tensor in written:
            self._undo.save(tensor)
        if (generator := arguments.get("generator")) is not None:
            self.generators.setdefault(identity_of(generator), (generator, generator.get_state()))

        result = operator(*args, **kwargs)
        made = [tensor for tensor in tensors_in(result) if memory_of(tensor) not in existing]
        self._made.update(map(memory_of, made))
        self._check_device(written)
        if not written and operators.is_random(operator, arguments):
            self._check_device(made[:1])  # Further results, such as a seed, may be on the host.
        if name not in ("detach", "alias"):  # Autograd makes more or fewer, by who holds a tensor.
            places = tuple(_place_of(t) if memory_of(t) in existing else None for t in given)
            shapes = tuple(tensor.shape for tensor in given)
            self.runs[-1].append(Operation(name, repr(constants), shapes, places, lines_to_blame()))
        return result

    def _check_device(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device != self._device:
                raise RuntimeError(
                    f"{quoted(*lines_to_blame())} changes a tensor or draws random numbers on "
                    f"{tensor.device}, and a replay runs only the work on {self._device}. "
                    "Move that tensor there, or move the line out of the step."
                )

    def check_repeats(self) -> None:
        """Raise unless every run made the same calls as the last, on the same existing tensors."""
        for run in self.runs[:-1]:
            for one, other in zip_longest(run, self.runs[-1]):
                if problem := _difference(one, other):
                    raise RuntimeError(f"{quoted(*(other or one).lines)} {problem}")


def _place_of(tensor: Tensor) -> tuple[int, int]:
    return memory_of(tensor), int(tensor.storage_offset()) if tensor.layout == torch.strided else 0


def _difference(one: Operation | None, other: Operation | None) -> str | None:
    if one is None or other is None or (one.name, one.shapes) != (other.name, other.shapes):
        return (
            "runs other operators or shapes from one call to the next, and a replay always runs "
            "the same. Move the branch out of the step, and call zero_grad inside it."
        )
    if one.constants != other.constants:
        return (
            f"gives {one.name} a Python value that changes from one call to the next, and a replay "
            "would freeze it. Keep it in a tensor on the device, and change that in place."
        )
    if one.places != other.places:
        return (
            "uses a different tensor at each call, and a replay would always read the same one. "
            "Update it in place (`total += x`, not `total = total + x`), or pass it as an argument."
        )
    return None
