"""Intercepting every call of a module and every batch of a loader, for the rest of the process."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter


def wrap_module_calls(
    wrapper: Callable[[Callable[[], Any], nn.Module, dict[Any, Any]], Any],
) -> None:
    """Route each module call through `wrapper(make_the_call, module, arguments)`.

    PyTorch's global pre-hooks would not see the arguments that are passed by name.
    """
    call = nn.Module._call_impl

    @functools.wraps(call)
    def wrapped(module: nn.Module, /, *positional: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(module, *positional, **named)
        given: dict[Any, Any] = dict(enumerate(positional)) | named
        return wrapper(lambda: call(module, *positional, **named), module, given)

    nn.Module._call_impl = wrapped  # type: ignore[method-assign, assignment]


def hear_of_batches(listener: Callable[[Any], None]) -> None:
    """Call `listener` with each batch that any `DataLoader` gives."""
    fetch = _BaseDataLoaderIter.__next__

    @functools.wraps(fetch)
    def fetch_and_report(iterator: Any) -> Any:
        batch = fetch(iterator)
        listener(batch)
        return batch

    _BaseDataLoaderIter.__next__ = fetch_and_report  # type: ignore[method-assign, assignment]
