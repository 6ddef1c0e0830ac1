"""Refusing a model whose second forward pass would not repeat its first."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize

from stepwatch._torch import modules, operators, trees
from stepwatch._torch.operators import OperatorWatcher, memory_of
from stepwatch.techniques.calling import label

TWICE = "Mining runs the forward pass twice, the second time on some of the rows"
ELSEWHERE = (
    "or mine only the part of the model that lacks it. The whole model in eval mode is not mined"
)
NUMBERS = {bool, int, float}


def check_layers(model: nn.Module) -> None:
    """Refuse a data-parallel wrapper, and a BatchNorm that uses the batch's statistics."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ValueError(
                f"{label(name, layer)} expects one forward pass for each backward pass. "
                "Call mine_hard_samples on the model inside it, and wrap the result."
            )
        if isinstance(layer, modules.BatchNorm) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{label(name, layer)} is a BatchNorm layer that uses the batch's statistics. "
                f"{TWICE}, whose statistics differ. Put that layer alone in eval mode, with "
                f"running statistics, use GroupNorm or LayerNorm, {ELSEWHERE}."
            )


def check_no_cache(model: nn.Module) -> None:
    if modules.caches_weights() and any(map(parametrize.is_parametrized, model.modules())):
        raise RuntimeError(
            f"{TWICE}. Inside parametrize.cached(), the second would reuse weights that have no "
            "graph, and they would not learn. Call the mined model outside that block."
        )


def settings_of(layers: Iterable[nn.Module]) -> list[Any]:
    """Return the attributes that are numbers or flags, such as `training`, of all the layers."""
    return [value for layer in layers for value in vars(layer).values() if type(value) in NUMBERS]


def check_unchanged(model: nn.Module, earlier: list[Any]) -> None:
    """Raise, with the layer's name, if the model's settings are no longer the `earlier` ones."""
    layers = modules.named_layers(model)
    if settings_of(layers.values()) == earlier:
        return
    changed, so_far = label("", model), []
    for name, layer in layers.items():
        so_far += settings_of([layer])
        if so_far != earlier[: len(so_far)]:
            changed = label(name, layer)
            break
    raise RuntimeError(
        f"{changed} has had its mode or an attribute changed since the forward pass. {TWICE}, "
        "during backward. Change it after backward, or pass it as an argument."
    )


class SideEffectWatcher(OperatorWatcher):
    """Refuses, before it runs, an operator that is random or overwrites a weight or an input."""

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._model, self._inputs = model, set(map(memory_of, inputs))
        owned = [*model.named_parameters(), *model.named_buffers()]
        self._protected = {memory_of(tensor): repr(name) for name, tensor in owned}
        self._protected |= dict.fromkeys(self._inputs, "the model's input")
        self._running = [label("", model)]  # the layers under way, with the innermost last
        # Each float tensor that depends on the inputs, with the layer that made it
        self._activations: dict[int, tuple[StorageWeakRef, str]] = {}

    def run(self, forward: Callable[[], Any]) -> Any:
        """Return `forward()`, with hooks on the layers so that an error can name one."""

        def leave(*_: object) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for name, layer in self._model.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    enter = partial(self._enter, label(name, layer))
                    hooks.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
            with modules.eagerly(), self:
                return forward()

    def _enter(self, layer: str, *_: object) -> None:
        self._running.append(layer)

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, arguments = self._running[-1], operators.named_arguments(operator, args, kwargs)
        if operators.is_random(operator, arguments):
            raise ValueError(
                f"{layer} draws random numbers, as dropout does. {TWICE}, which would draw others. "
                "Set every dropout rate to 0, use HardSampleSampler, which works with any model, "
                f"{ELSEWHERE}."
            )
        for tensor in operators.written_by(operator, arguments):
            if overwritten := self._protected.get(memory_of(tensor)):
                raise ValueError(
                    f"{layer} overwrites {overwritten}. {TWICE}, so that would happen twice. "
                    f"Use inplace=False, put that layer alone in eval mode, {ELSEWHERE}."
                )
        result = operator(*args, **kwargs)
        given = set(map(memory_of, trees.tensors_in(arguments)))
        if given & self._inputs or given & self._activations.keys():
            for tensor in trees.tensors_in(result):
                is_new = memory_of(tensor) not in given
                if is_new and tensor.is_floating_point() and tensor.layout == torch.strided:
                    storage = StorageWeakRef(tensor.untyped_storage())
                    self._activations[memory_of(tensor)] = storage, layer
        return result

    def warn_of_kept_activations(self, outputs: Sequence[Tensor]) -> None:
        """Warn of an activation that outlives the pass: it has no graph, but a loss may use it."""
        returned = set(map(memory_of, outputs))
        for memory, (storage, layer) in self._activations.items():
            if memory not in returned and not storage.expired():
                warnings.warn(
                    f"{layer} made a tensor that is kept, by an attribute or a hook, and not "
                    "returned. Under mining, a loss on it gives no gradient. If the loss uses it, "
                    "return it from forward, with a row for each sample.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return
