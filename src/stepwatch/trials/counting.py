"""Inside a compared script: counting the samples and tokens that each step trains on.

Its hooks slow the steps, so it runs only in a run that is not timed.
"""

import contextlib
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._torch.autograd import values_in_graph
from stepwatch._torch.calls import hear_of_batches, wrap_module_calls
from stepwatch.inspecting.batches import samples_in
from stepwatch.trials.observed import Work

# These operators are built on the compiler, and cannot run without it.
NEED_COMPILER = ("torch._higher_order_ops", "torch.nn.attention")
MIN_PADDING_SHARE = 0.02  # Less is chance, such as a text that ends in a double letter.


@dataclass
class _Call:
    """One call of an outermost module."""

    module: int
    work: Work
    earlier_passes: int  # the backward passes before it in its step
    is_trained: bool = False


class WorkCounter:
    """Hooks every module and DataLoader, and adds up each step's `Work`."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._calls: dict[int, list[_Call]] = defaultdict(list)  # by step
        self._passes: dict[int, list[Work]] = defaultdict(list)  # what each backward pass adds
        self._inside = threading.local()
        self._loaded = 0  # since the last backward pass
        wrap_module_calls(self._call_module)
        hear_of_batches(self._note_batch)
        _run_compiled_code_eagerly()

    def note_backward(self, loss: Tensor) -> None:
        step = self._current_step()
        graph_values = 0 if self._calls[step] else values_in_graph(loss)
        self._passes[step].append(Work(loaded_samples=self._loaded, graph_values=graph_values))
        self._loaded = 0

    def note_step_without_backward(self) -> None:
        """Count a step by its loader alone, where gradients come from `torch.func` or the like."""
        self._passes[self._current_step() - 1].append(Work(loaded_samples=self._loaded))
        self._loaded = 0

    def work_of(self, step: int, repeats_batch: bool) -> Work:
        """Add up a step's work. With `repeats_batch`, as in L-BFGS, only its first pass counts."""
        passes = self._passes[step][:1] if repeats_batch else self._passes[step]
        calls = [call for call in self._calls[step] if call.is_trained]
        if repeats_batch:
            calls = [call for call in calls if not call.earlier_passes]
        # A batch may pass through several modules. It enters the first, and leaves the last.
        first = [call.work for call in calls if call.module == calls[0].module]
        last = [call.work for call in calls if call.module == calls[-1].module]
        return Work(
            samples=sum(work.samples for work in first),
            tokens=sum(work.tokens for work in first),
            input_values=sum(work.input_values for work in first),
            output_values=sum(work.output_values for work in last),
            modules=len({call.module for call in calls}),
            loaded_samples=sum(work.loaded_samples for work in passes),
            graph_values=sum(work.graph_values for work in passes),
        )

    def _call_module(self, run: Callable[[], Any], module: nn.Module, given: dict[Any, Any]) -> Any:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if getattr(self._inside, "module", False) or is_capturing or torch.jit.is_tracing():
            return run()
        self._inside.module = True
        try:
            output = run()
        finally:
            self._inside.module = False
        if next(module.parameters(), None) is not None:
            with contextlib.suppress(RuntimeError):  # Under vmap, values cannot be read.
                self._note_call(module, given, output)
        return output

    def _note_call(self, module: nn.Module, given: dict[Any, Any], output: Any) -> None:
        if not (module.training and torch.is_grad_enabled()):
            self._loaded = 0  # Those batches were for validation.
        nodes = [tensor.grad_fn for tensor in _tensors_in(output) if tensor.grad_fn]
        if nodes and (work := _work_in(given, output)).samples:
            step = self._current_step()
            call = _Call(id(module), work, len(self._passes[step]))
            self._calls[step].append(call)
            for node in nodes:  # Validation has no backward pass, even where it keeps a graph.
                node.register_prehook(lambda _: setattr(call, "is_trained", True))

    def _note_batch(self, batch: Any) -> None:
        self._loaded += samples_in(batch) or 0


def _run_compiled_code_eagerly() -> None:
    """Turn `torch.compile` off, since it hides the calls of modules and changes no count."""
    real_compile = torch.compile

    @functools.wraps(real_compile)
    def compile_and_run_eagerly(*arguments: Any, **options: Any) -> Any:
        compiled = real_compile(*arguments, **options)
        if str(sys._getframe(1).f_globals.get("__name__")).startswith(NEED_COMPILER):
            return torch.compiler.set_stance("default")(compiled)
        torch.compiler.set_stance("force_eager")
        return compiled

    torch.compile = compile_and_run_eagerly


def _work_in(given: dict[Any, Any], output: Any) -> Work:
    """Count the work in one call of a module. `given` has its arguments, by position or name."""
    named = dict(given)
    for value in given.values():
        if isinstance(value, Mapping):
            named |= value
    ids, mask = named.get("input_ids"), named.get("attention_mask")
    batched = (tensor for tensor in _tensors_in(given) if tensor.ndim)
    first = ids if torch.is_tensor(ids) else next(batched, None)
    if first is None:
        return Work()
    outputs = sum(tensor.numel() for tensor in _tensors_in(output) if tensor.numel() > 1)
    is_ids = first.dtype in (torch.int32, torch.int64) and not first.is_nested
    size = first.numel()
    if is_ids and size > 2 and first.flatten().equal(torch.arange(size).to(first)):
        return Work()  # These are positions, which say nothing of the batch.
    if torch.is_tensor(mask) and mask.ndim == 2:
        tokens = int(mask.count_nonzero())
    else:
        tokens = size - _padding_in(first) if is_ids and first.ndim == 2 else 0
    if isinstance(given.get(0), list) and first.ndim == 3:
        images = [*_tensors_in(given[0])]  # of different sizes, as a detector takes them
        return Work(len(images), 0, sum(image.numel() for image in images), outputs)
    is_one_sample = first.ndim == 1 and not is_ids
    return Work(1 if is_one_sample else first.size(0), tokens, size, outputs)


def _padding_in(ids: Tensor) -> int:
    """Count the padding of a batch with no mask: runs of one id at the same end of its texts."""

    def at_start(texts: Tensor) -> int:
        runs = (texts == texts[:, :1].mode(0).values).cumprod(1).sum(1)
        return int(runs[(runs > 1) & (runs < texts.size(1))].sum())

    ids = ids.cpu()
    layouts = ids, ids.flip(1), ids.T, ids.T.flip(1)  # Time may come first.
    padding = max(map(at_start, layouts)) if ids.numel() else 0
    return padding if padding > MIN_PADDING_SHARE * ids.numel() else 0


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
    elif not callable(value):  # such as a distribution, or a dataclass of outputs
        yield from filter(torch.is_tensor, getattr(value, "__dict__", {}).values())
