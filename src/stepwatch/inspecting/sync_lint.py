"""Spotting, without a GPU, the calls that would make the host wait for one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepwatch._core import call_stack
from stepwatch._torch import operators, trees
from stepwatch._torch.autograd import also_in_backward
from stepwatch._torch.modules import eagerly
from stepwatch._torch.operators import OperatorWatcher

READS_VALUE = "reads a value back"
SIZED_BY_DATA = "sizes its result by the data"
UPLOADS = "copies from the host, and waits"

OnSync = Callable[[str], None]  # called with the reason for each sync

READING_CALLS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}
TENSOR_FACTORIES = {"tensor", "as_tensor", "asarray", "new_tensor"}
INDEX_WRITERS = {"index_put", "index_put_", "_index_put_impl_"}


def _reason_of_operator(operator: Any, arguments: dict[str, Any]) -> str | None:
    """Why this operator would wait for a GPU, if it would."""
    name = operators.name_of(operator)
    if name == "index" or name in INDEX_WRITERS:
        masks = [each for each in trees.tensors_in(arguments["indices"]) if _is_mask(each)]
        # One number through one mask becomes a masked_fill.
        is_fill = (
            name != "index" and arguments["values"].numel() == 1 and not arguments["accumulate"]
        )
        return SIZED_BY_DATA if masks and not (is_fill and len(masks) == 1) else None
    if name == "repeat_interleave":
        return SIZED_BY_DATA if arguments["output_size"] is None else None
    if name == "searchsorted":
        return READS_VALUE if arguments["sorter"] is not None else None
    if torch.Tag.data_dependent_output in operator.tags or name == "_linalg_check_errors":
        return None if _is_host_work() else READS_VALUE
    return SIZED_BY_DATA if torch.Tag.dynamic_output_shape in operator.tags else None


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _is_host_work(is_factory: bool = False) -> bool:
    """Whether the tensor being read, or made if `is_factory`, is one PyTorch keeps on the CPU."""
    for frame in call_stack.stack():
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if not call_stack.is_machinery(frame.f_code.co_filename):
            is_factory = False  # The tensor is made by the user's closure, and not by an optimizer.
        if module.startswith("torch.utils.data"):
            return True
        if module.startswith("torch.optim") and (is_factory or function == "_get_value"):
            return True  # a count of steps
        if frame.f_code is _checked_on_cpu_alone.__code__:
            return True
    return False


class _OperatorLint(OperatorWatcher):
    def __init__(self, report: OnSync) -> None:
        super().__init__()
        self.report = report

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = operators.named_arguments(operator, args, kwargs)
        if reason := _reason_of_operator(operator, arguments):
            self.report(reason)
        return operator(*args, **kwargs)


class _CallLint(TorchFunctionMode):
    """Reports the calls that reach no operator on a CPU, such as `tolist`."""

    def __init__(self, report: OnSync) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        reason = _reason_of_call(name, args, kwargs)
        if reason and not _is_host_work(name in TENSOR_FACTORIES):
            self.report(reason)
        if name == "one_hot":
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes != -1:
                return _checked_on_cpu_alone(func, args, kwargs)
        return func(*args, **kwargs)


def _checked_on_cpu_alone(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function that checks values only on a CPU. `_is_host_work` looks for this frame."""
    return func(*args, **kwargs)


def _reason_of_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why this call of a function or a tensor's method would wait for a GPU, if it would."""
    if name in READING_CALLS:
        # Formatting a single number goes on to item(), which is seen as an operator.
        return None if name == "__format__" and args[0].ndim == 0 else READS_VALUE
    if name == "untyped_storage":
        modules = (frame.f_globals.get("__name__") for frame in call_stack.stack())
        return READS_VALUE if "torch.serialization" in modules else None
    if name in TENSOR_FACTORIES:
        positional = args[1:] if name == "new_tensor" else args
        data = next(iter([*positional, *kwargs.values()]), None)
        if isinstance(data, Tensor):
            return None
        if trees.tensors_in(data):  # Each is turned into a Python number.
            return READS_VALUE
        return UPLOADS if name == "new_tensor" or kwargs.get("device") is not None else None
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(isinstance(part, list) for part in parts):
            return UPLOADS
        if name == "__setitem__" and not isinstance(args[2], Tensor):
            one_element = len(parts) == args[0].ndim and all(type(part) is int for part in parts)
            by_index = any(isinstance(part, Tensor) and not _is_mask(part) for part in parts)
            return UPLOADS if one_element or by_index else None
    return None


@contextlib.contextmanager
def linting(report: OnSync) -> Iterator[None]:
    """Report the reason for each call inside that would be a host sync on a GPU."""
    with eagerly(), also_in_backward(_CallLint(report)), _OperatorLint(report):
        yield
