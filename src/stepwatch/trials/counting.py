"""Inside a compared script: counting the samples and tokens that each step trains on.

Its hooks slow the steps, so it runs only in a run that is not timed.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._torch.autograd import values_in_graph
from stepwatch._torch.calls import hear_of_batches, wrap_module_calls
from stepwatch.inspecting.batches import samples_in
from stepwatch.trials.observed import Work


@dataclass
class _Call:
    """One call of an outermost module."""

    module: int
    work: Work
    is_trained: bool = False


class WorkCounter:
    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._calls: dict[int, list[_Call]] = defaultdict(list)  # by step
        self._others: dict[int, Work] = defaultdict(Work)
        self._inside = threading.local()
        self._loaded = 0  # since the last backward pass
        wrap_module_calls(self._call_module)
        hear_of_batches(self._note_batch)

    def note_backward(self, loss: Tensor) -> None:
        work = self._others[step := self._current_step()]
        work.loaded_samples += self._loaded
        self._loaded = 0
        if not self._calls[step]:
            work.graph_values += values_in_graph(loss)

    def work_of_steps(self, steps: Iterable[int]) -> list[Work]:
        return [self._work_of(step) for step in steps]

    def _work_of(self, step: int) -> Work:
        """A batch may pass through several modules, so only the first one's calls are added up."""
        trained = [call for call in self._calls[step] if call.is_trained]
        total = self._others[step]
        for work in [call.work for call in trained if call.module == trained[0].module]:
            total.samples += work.samples
            total.tokens += work.tokens
            total.input_values += work.input_values
            total.output_values += work.output_values
        return total

    def _call_module(self, run: Callable[[], Any], module: nn.Module, given: dict[Any, Any]) -> Any:
        if getattr(self._inside, "module", False):
            return run()
        self._inside.module = True
        try:
            output = run()
        finally:
            self._inside.module = False
        nodes = [tensor.grad_fn for tensor in _tensors_in(output) if tensor.grad_fn]
        if nodes and next(module.parameters(), None) is not None:
            call = _Call(id(module), _work_in(given, output))
            self._calls[self._current_step()].append(call)
            for node in nodes:  # Validation has no backward pass, even where it keeps a graph.
                node.register_prehook(lambda _: setattr(call, "is_trained", True))
        return output

    def _note_batch(self, batch: Any) -> None:
        self._loaded += samples_in(batch) or 0


def _work_in(given: dict[Any, Any], output: Any) -> Work:
    """`given` holds a call's arguments, by position or by name."""
    named = dict(given)
    for value in given.values():
        if isinstance(value, Mapping):
            named |= value
    ids, mask = named.get("input_ids"), named.get("attention_mask")
    inputs = [ids] if torch.is_tensor(ids) else [it for it in _tensors_in(given) if it.ndim]
    if not inputs:
        return Work()
    first, outputs = inputs[0], sum(it.numel() for it in _tensors_in(output) if it.numel() > 1)
    is_ids = first.dtype in (torch.int32, torch.int64) and not first.is_nested
    if torch.is_tensor(mask) and mask.ndim == 2:
        tokens = int(mask.count_nonzero())
    else:
        tokens = first.numel() - _padding_in(first) if is_ids and first.ndim == 2 else 0
    if isinstance(given.get(0), list) and first.ndim == 3:
        images = [*_tensors_in(given[0])]  # of different sizes, as a detector takes them
        return Work(len(images), 0, sum(image.numel() for image in images), outputs)
    is_one_sample = first.ndim == 1 and not is_ids
    return Work(1 if is_one_sample else first.size(0), tokens, first.numel(), outputs)


def _padding_in(ids: Tensor) -> int:
    """With no mask to go by, padding is a run of one id at the end of rows that hold more."""
    if not ids.numel():
        return 0
    ids = ids.cpu()
    runs = (ids == ids[:, -1].mode().values).flip(1).cumprod(1).sum(1)
    return int(runs[(runs > 1) & (runs < ids.size(1))].sum())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
    elif not callable(value):  # such as a distribution, or a dataclass of outputs
        yield from filter(torch.is_tensor, getattr(value, "__dict__", {}).values())
