"""Tensors inside tuples, lists and dicts, and inside a `UserDict`, such as a tokenizer's batch."""

from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


@dataclass
class _Opened:
    """Wraps a `UserDict`, since registering its class with PyTorch would affect the user's code."""

    mapping: UserDict[Any, Any]


pytree.register_pytree_node(
    _Opened,
    lambda opened: ([*opened.mapping.values()], (type(opened.mapping), [*opened.mapping])),
    lambda values, form: form[0](dict(zip(form[1], values, strict=True))),
)


@dataclass(frozen=True)
class Layout:
    """A tree without its tensors. Among its `leaves`, the class `Tensor` stands for each."""

    leaves: list[Any]
    nesting: pytree.TreeSpec

    def filled(self, tensors: Iterable[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.nesting)


def taken_apart(tree: object) -> tuple[list[Tensor], Layout]:
    leaves, nesting = pytree.tree_flatten(tree)
    if any(isinstance(leaf, UserDict) for leaf in leaves):
        opened = [_Opened(leaf) if isinstance(leaf, UserDict) else leaf for leaf in leaves]
        return taken_apart(pytree.tree_unflatten(opened, nesting))
    layout = Layout([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], nesting)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], layout


def tensors_in(tree: object) -> list[Tensor]:
    return taken_apart(tree)[0]


def mapped(change: Callable[[Tensor], Tensor], tree: object) -> Any:
    tensors, layout = taken_apart(tree)
    return layout.filled(map(change, tensors))
