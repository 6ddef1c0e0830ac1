"""A rule for each covered function: its weights' gradients, from its input and output gradient.

A rule has the signature of PyTorch's function, and returns a `Call`, or None for a form of the
call that it does not cover. Its formulas take the input's rows and their output gradients, one
example after another, and the number of examples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwatch.techniques.per_example.parts import Outer, Part, worth_building

Formula = Callable[[Tensor, Tensor, int], Part]
Sizes = int | Sequence[int]
TRANSPOSES = ("PermuteBackward0", "TBackward0", "TransposeBackward0")


@dataclass(slots=True)
class Call:
    """A call, ready to run on stand-ins for its weights."""

    rows: Tensor  #: The input, as rows that each belong to one example.
    weights: tuple[Tensor | None, ...]
    formulas: tuple[Formula, ...]
    run: Callable[..., Tensor]
    #: Gives the gradient of the output of `run(*weights)` the same rows, if need be.
    as_rows: Callable[[Tensor], Tensor] | None = None
    #: What to view the output as, if it is not in the caller's shape.
    shape: tuple[int, ...] | None = None


def summed(_: Tensor, grads: Tensor, count: int) -> Tensor:
    return grads if grads.shape[0] == count else grads.reshape(count, -1, *grads.shape[1:]).sum(1)


def _summed_by_channel(rows: Tensor, grads: Tensor, count: int) -> Tensor:
    return summed(rows, grads.sum([*range(2, grads.ndim)]) if grads.ndim > 2 else grads, count)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    formulas = (partial(_linear_formula, weight.shape), summed)
    if input.ndim == 2:
        return Call(input, (weight, bias), formulas, partial(F.linear, input))
    rows, outputs = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], weight.shape[0])
    return Call(rows, (weight, bias), formulas, partial(F.linear, rows), shape=outputs)


def _linear_formula(shape: torch.Size, rows: Tensor, grads: Tensor, count: int) -> Outer:
    return Outer(shape, grads, rows, count)


def _addmm(*args: Any, **options: Any) -> Call | None:
    """A linear layer whose weight is stored transposed, as GPT-2's are."""
    if options or len(args) != 3 or args[0].shape != args[2].shape[1:]:
        return None
    bias, input, weight = args

    def run(weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, input, weight)

    return Call(input, (weight, bias), (partial(Outer, weight.shape), summed), run)


def _matmul(input: Tensor, other: Tensor) -> Call | None:
    if input.ndim < 2 or other.ndim != 2:
        return None
    node: Any = other.grad_fn
    if node is not None and node.name() in TRANSPOSES:
        weight = getattr(node.next_functions[0][0], "variable", None)
        if (
            weight is not None
            and other.shape == weight.T.shape
            and other.stride() == weight.T.stride()
        ):
            return _linear(input, weight)
    rows, shape = input.reshape(-1, input.shape[-1]), other.shape
    formulas = (partial(Outer, shape),)
    return Call(rows, (other,), formulas, rows.mm, shape=(*input.shape[:-1], shape[1]))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Call | None:
    if max_norm is not None or scale_grad_by_freq:
        return None
    shape = weight.shape

    def formula(indices: Tensor, grads: Tensor, count: int) -> Outer:
        if padding_idx is not None:
            grads = grads.masked_fill((indices == padding_idx % shape[0]).unsqueeze(1), 0)
        return Outer(shape, indices.long(), grads, count)

    run, as_rows = partial(F.embedding, input), methodcaller("reshape", -1, shape[1])
    return Call(input.reshape(-1), (weight,), (formula,), run, as_rows)


def _convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Call | None:
    if input.ndim != weight.ndim:
        return None
    shape, kernel, patch_size = weight.shape, weight.shape[2:], weight.shape[1:].numel()
    strides, dilations = _for_each(stride, kernel), _for_each(dilation, kernel)
    spans = [step * (size - 1) + 1 for step, size in zip(dilations, kernel, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = _for_each(0 if isinstance(padding, str) else padding, kernel)
        margins = [(side, side) for side in sides]

    def padded(images: Tensor) -> Tensor:
        return F.pad(images, [side for pair in reversed(margins) for side in pair])

    def from_patches(images: Tensor, grads: Tensor, count: int) -> Outer:
        patches = padded(images).unflatten(0, (count, -1))
        for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True)):
            patches = patches.unfold(3 + axis, span, step)
            patches = patches[..., ::gap] if gap > 1 else patches
        # Positions go last, so that the copy reads each image along its rows.
        places, offsets = range(3, 3 + len(kernel)), range(3 + len(kernel), patches.ndim)
        patches = patches.permute(0, 2, *offsets, 1, *places).reshape(count, patch_size, -1)
        if grads.shape[0] > count:
            grads = grads.unflatten(0, (count, -1)).transpose(1, 2)
        return Outer(shape, grads.flatten(2).mT, patches.mT, count)

    def as_groups(images: Tensor, grads: Tensor, count: int) -> Tensor:
        # Each example becomes a group of channels, and so gets a weight gradient of its own.
        sides = [before for before, _ in margins]
        if sides != [after for _, after in margins]:
            images, sides = padded(images), [0] * len(kernel)
        images, grads = _examples_as_channels(images, count), _examples_as_channels(grads, count)
        weights = images.new_empty(count * shape[0], *shape[1:])
        geometry = (strides, sides, dilations, False, [0] * len(kernel), count * groups)
        wanted = (False, True, False)
        found = torch.ops.aten.convolution_backward(grads, images, weights, None, *geometry, wanted)
        gradients: Tensor = found[1].reshape(count, *shape)
        return gradients

    def formula(images: Tensor, grads: Tensor, count: int) -> Part:
        positions = grads.numel() // (count * shape[0])
        small = worth_building(shape.numel(), positions, positions * (shape[0] + patch_size))
        # Thin groups are slow, and there the patches take no more room than the gradient does.
        way = as_groups if groups > 1 or (small and patch_size > shape[0]) else from_patches
        return way(images, grads, count)

    run = partial(function, input, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return Call(input, (weight, bias), (formula, _summed_by_channel), run)


def _examples_as_channels(tensor: Tensor, count: int) -> Tensor:
    each, sides = tensor.shape[0] // count, tensor.shape[2:]
    tensor = tensor.unflatten(0, (count, each)).transpose(0, 1) if each > 1 else tensor
    # Through one dimension, so that a size of 1 cannot make the strides look channels-last.
    return tensor.reshape(-1).view(each, -1, *sides)


def _for_each(value: Sizes, kernel: Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (len(kernel) // len(values))


def _norm(
    function: Callable[..., Tensor], input: Tensor, *given: Any, weight: Any, **options: Any
) -> Call | None:
    """Over a trailing shape, or by channel. PyTorch passes the weights and options by name."""
    if function is F.batch_norm and options["training"]:
        return None
    if function is F.rms_norm and options["eps"] is None and input.element_size() < 4:
        return None  # The default follows the dtype, and the formula runs in float32.
    weights = (weight, options.pop("bias")) if "bias" in options else (weight,)
    shape = given[0] if function in (F.layer_norm, F.rms_norm) else None
    rows, total = (input.reshape(-1, *shape), summed) if shape else (input, _summed_by_channel)

    def scale(rows: Tensor, grads: Tensor, count: int) -> Tensor:
        return total(rows, function(rows, *given, **options).mul_(grads), count)

    run = partial(function, input, *given, **options)
    as_rows = methodcaller("reshape", *rows.shape) if shape else None
    return Call(rows, weights, (scale, total)[: len(weights)], run, as_rows)


RULES: dict[Any, Callable[..., Call | None]] = {
    F.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    torch.addmm: _addmm,
    F.embedding: _embedding,
    **{function: partial(_convolution, function) for function in (F.conv1d, F.conv2d, F.conv3d)},
    **{it: partial(_norm, it) for it in (F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm)},
}
