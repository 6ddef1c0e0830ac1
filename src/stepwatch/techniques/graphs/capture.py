"""One captured step: its warm-up, the checks that it passed, and its fixed tensors."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch._core.call_stack import quoted
from stepwatch._torch import trees
from stepwatch._torch.generators import preserved_randomness
from stepwatch.inspecting.syncs import find_syncs
from stepwatch.techniques.graphs import guards
from stepwatch.techniques.graphs.backend import Backend
from stepwatch.techniques.graphs.rehearsal import SCALARS, Rehearsal
from stepwatch.techniques.graphs.requirements import parameters_of
from stepwatch.techniques.graphs.search import reachable_from

WARM_UPS = 3


class Capture:
    """Warms a step up, checks that a replay would do what the step does, and captures it."""

    def __init__(
        self,
        step: Callable[..., Any],
        tensors: Sequence[Tensor],
        layout: trees.Layout,
        optimizers: Sequence[Optimizer],
        backend: Backend,
        device: torch.device,
    ) -> None:
        self._inputs = [tensor.to(device, copy=True) for tensor in tensors]

        def run() -> Any:
            args, kwargs = layout.filled(self._inputs)
            return trees.mapped(Tensor.detach, step(*args, **kwargs))

        slots, registries = reachable_from(step, optimizers)
        parameters = parameters_of(optimizers)
        slots_and_grads = slots + [guards.attribute_slot(p, "grad", "grad") for p in parameters]
        rehearsal = Rehearsal(device)
        try:
            with backend.aside(), preserved_randomness():
                try:
                    _warm_up(run, rehearsal, slots, device)
                finally:
                    rehearsal.undo()
            generators = [generator for generator, _ in rehearsal.generators.values()]
            self._replay, self._outputs = backend.capture(run, generators)
        except BaseException:
            for slot in slots_and_grads:
                if slot.read() is not slot.value and slot.value is not guards.MISSING:
                    slot.write(slot.value)
            raise

        self._guards = []
        for slot in slots:
            is_unused = isinstance(slot.value, Tensor) and not rehearsal.has_used(slot.value)
            if slot.needs_guard() and not slot.changed() and not is_unused:
                self._guards.append(slot)
        self._hooks = guards.Hooks(registries)
        # What the step assigns to, such as .grad, now holds tensors that each replay fills.
        self._assigned = []
        for slot in slots_and_grads:
            if slot.changed() and not isinstance(slot, guards.Contents):  # which would be a log
                slot.remember()
                self._assigned.append(slot)
        self.follows_eager_call = False
        # The graph holds only addresses, so the memory behind them has to be kept alive.
        self._kept_alive = [
            tensor.untyped_storage() if tensor.layout == torch.strided else tensor
            for tensor in rehearsal.existing.values()
        ]

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for slot in self._guards:
            if slot.changed():
                raise RuntimeError(slot.describe_change())
        self._hooks.check()
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor, non_blocking=True)
        self._replay()
        if self.follows_eager_call:  # which assigned its own tensors in place of the graph's
            for slot in self._assigned:
                slot.write(slot.value)
            self.follows_eager_call = False
        return detached_copies(self._outputs)


def detached_copies(outputs: Any) -> Any:
    return trees.mapped(lambda output: output.detach().clone(), outputs)


def _warm_up(
    run: Callable[[], Any], rehearsal: Rehearsal, slots: Sequence[guards.Slot], device: torch.device
) -> None:
    """Run the step a few times, and raise if it does anything that a replay would not."""
    results, random_state = [], _host_random_state()
    for _ in range(WARM_UPS):
        syncs = find_syncs(lambda: results.append(rehearsal.run(run)), device=device)
        if syncs:
            raise RuntimeError(
                f"{quoted(syncs[0], syncs[0].library)} makes the host wait for the GPU, which "
                "cannot be captured. Return the tensor and read it outside the step; select with "
                "topk or torch.where and not with a mask; and under a GradScaler, use fused=True. "
                "sw.find_syncs lists them all."
            )
    for slot in slots:
        if slot.is_python_state():
            raise RuntimeError(
                f"The step changes {slot.name}, and a replay runs no Python. {guards.IN_PLACE}, or "
                "change it outside the step, as with a scheduler."
            )
    rehearsal.check_repeats()
    if _host_random_state() != random_state:
        raise RuntimeError(
            "The step draws from Python's or NumPy's random generator, and a replay would repeat "
            "one draw for good. Draw with torch on the device, or outside the step."
        )
    leaves = (trees.taken_apart(result)[1].leaves for result in (results[0], results[-1]))
    for first, last in zip(*leaves, strict=True):
        if last is not Tensor and not (isinstance(last, SCALARS) and first == last):
            raise TypeError(
                f"The step returns a {type(last).__name__}, which a replay cannot fill in. "
                "Return tensors, or tuples, lists or dicts of them. A Hugging Face model leaves "
                "its cache out under use_cache=False."
            )


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
