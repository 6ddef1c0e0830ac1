"""The insides of `nn.Module`: walking it quickly, and lending it other tensors for a while."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
# Unlike torch.compiler.disable, this does not import the compiler, which takes seconds.
never_compiled = torch._disable_dynamo
# A module's own dict, and a name in it.
Slot = tuple[Any, str]


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """`dict(model.named_modules())`, without a Python call for each."""
    found, seen = {}, {id(None)}
    waiting: list[tuple[str, Any]] = [("", model)]
    while waiting:
        name, layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            found[name] = layer
            for key, child in reversed([*layer._modules.items()]):
                waiting.append((f"{name}.{key}" if name else key, child))
    return found


def trainable_in(layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Return the trainable ones of `named_parameters`, in which a tied one appears once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, layer in layers.items():
        for key, parameter in layer._parameters.items():
            if parameter is not None and parameter.requires_grad:
                found.setdefault(id(parameter), (f"{name}.{key}" if name else key, parameter))
    return dict(found.values())


def slots_of(layers: Iterable[nn.Module], kind: str = "parameters") -> list[Slot]:
    """Return the places where the layers keep their "parameters" or their "buffers"."""
    holders = [getattr(layer, f"_{kind}") for layer in layers]
    return [(each, name) for each in holders for name, tensor in each.items() if tensor is not None]


def held_in(slots: Iterable[Slot]) -> list[Tensor]:
    return [holder[name] for holder, name in slots]


def swap(slots: Sequence[Slot], tensors: Iterable[Tensor]) -> list[Tensor]:
    """Put the tensors in the slots, and return those that were there.

    `functional_call` would leave a layer that has two names with the wrong weights.
    """
    before = held_in(slots)
    for (holder, name), tensor in zip(slots, tensors, strict=True):
        holder[name] = tensor
    return before


def replace(slots: Sequence[Slot], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Swap in a changed version of each tensor, and return those. Tied ones stay tied."""
    tensors = held_in(slots)
    distinct = {id(tensor): tensor for tensor in tensors}
    changed = {key: change(tensor) for key, tensor in distinct.items()}
    swap(slots, [changed[id(each)] for each in tensors])
    return list(changed.values())


class borrowed_modules:
    """Let these modules run on copies of their buffers, and undo what is assigned to them.

    Attributes go back with the buffers, since a cached table and its length must stay in step.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._layers = layers
        self._saved: list[tuple[Any, dict[str, Any]]] = []

    def __enter__(self) -> None:
        with_buffers = []
        for layer in self._layers:
            for holder in (vars(layer), layer._parameters, layer._buffers):
                contents = holder.copy() if isinstance(holder, dict) else dict(holder.items())
                self._saved.append((holder, contents))
            if layer._buffers:
                with_buffers.append(layer)
        if with_buffers:
            replace(slots_of(with_buffers, "buffers"), Tensor.clone)

    def __exit__(self, *_: object) -> None:
        for holder, contents in self._saved:
            if isinstance(holder, dict):
                holder.clear()
                holder.update(contents)
            else:  # TorchScript's stand-in for a dict can only be assigned to.
                for name, value in contents.items():
                    holder[name] = value


def members_of(layer: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts of a layer's parameters, buffers and children. TorchScript has none."""
    holders: list[Any] = [layer._parameters, layer._buffers, layer._modules]
    return holders if isinstance(layer._parameters, dict) else []


def caches_weights() -> bool:
    return bool(parametrize._cache_enabled)


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def eagerly() -> contextlib.AbstractContextManager[object]:
    """Return a context in which compiled models run their own Python."""
    # Importing the compiler takes seconds, and until it is imported nothing is compiled.
    compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()


class Transparent(nn.Module):
    """A wrapper that shares its model's parameters, mode, attributes and `state_dict`.

    The model is not a child, which would put a prefix on the name of every parameter.
    """

    wrapped: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_modules", "_load_state_dict_post_hooks")
        vars(self).update({name: getattr(model, name) for name in shared}, wrapped=model)
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        if "wrapped" not in vars(self) or name.startswith("__"):  # as during a copy
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(nn.Module, name):
            vars(self)[name] = value
        else:
            setattr(self.wrapped, name, value)

    # The model's own versions of these may do more than visit its parameters and children.

    def train(self, mode: bool = True) -> Self:
        self.wrapped.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.wrapped.apply(fn)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.wrapped._apply(fn, *(() if recurse else (False,)))
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.wrapped._load_from_state_dict(*args, **kwargs)


class OwnState(nn.Module):
    """A module whose tensors follow its device and are saved, but are no buffers.

    `half()` would round a buffer, and DistributedDataParallel would overwrite it with rank 0's.
    `SAVED` names the tensors, and gives the version of the `state_dict` that first held each.
    """

    SAVED: Mapping[str, int]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, tensor in [*vars(self).items()]:
            if isinstance(tensor, Tensor):
                moved = fn(tensor)
                if moved.dtype != tensor.dtype:
                    moved = tensor.to(moved.device)
                setattr(self, name, moved)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state.update({prefix + name: getattr(self, name).detach() for name in self.SAVED})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # As buffers, they get PyTorch's own checks and messages.
        names = [name for name, since in self.SAVED.items() if since == 1 or prefix + name in state]
        self._buffers.update({name: vars(self).pop(name) for name in names})
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            vars(self).update({name: self._buffers.pop(name) for name in names})
        self.loaded(names)

    def loaded(self, names: list[str]) -> None:
        """Called with the names of the tensors that a `state_dict` has just filled."""
