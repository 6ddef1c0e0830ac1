"""A rule for each covered function: its weights' gradients, from its input and output gradient.

A rule has the signature of PyTorch's function. It returns a `Tap`, or None for a form of the call
that it does not cover.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwatch.techniques.per_example.factors import Factors, Use

#: Takes the output gradient's rows, the input's rows and the number of examples. A tensor that it
#: returns may still have several rows for each example, and pixels, which the caller sums over.
Formula = Callable[[Tensor, Tensor, int], Use]
ADDED = None  # In place of a formula, for a bias: its gradient is the output's own.
Sizes = int | Sequence[int]
TRANSPOSES = ("PermuteBackward0", "TBackward0", "TransposeBackward0")


@dataclass(slots=True)
class Tap:
    """One call in which weights meet the examples, with what is needed for their gradients."""

    rows: Tensor  #: The input, as rows that each belong to one example.
    weights: list[tuple[Any, Formula | None]]  #: The recorder drops those that are None or frozen.
    run: Callable[..., Tensor]  #: Makes the call, with other tensors in place of the weights.
    as_rows: Callable[[Tensor], Tensor] | None = None  #: Reshapes the output's gradient to match.
    output_shape: tuple[int, ...] | None = None  #: What the model expects, if `run` gives rows.
    edge: Any = None  #: The output's place in the autograd graph, once the call has run.
    version: int = 0  #: Shows whether `rows` has been changed in place since then.


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tap | None:
    shape = weight.shape
    if len(shape) != 2 or (bias is not None and bias.shape != (shape[0],)):
        return None
    weights: list[Any] = [(weight, partial(Factors, shape)), (bias, ADDED)]
    if input.ndim == 2:
        return Tap(input, weights, partial(F.linear, input))
    rows = input.reshape(-1, input.shape[-1])
    return Tap(rows, weights, partial(F.linear, rows), output_shape=(*input.shape[:-1], shape[0]))


def _transposed(shape: torch.Size) -> Formula:
    """Return the formula of a weight that is stored as (inputs, outputs), as GPT-2's are."""
    return lambda grads, rows, count: Factors(shape, rows, grads, count)


def _addmm(*args: Any, **options: Any) -> Tap | None:
    if options or len(args) != 3 or args[0].shape != args[2].shape[1:]:
        return None
    bias, input, weight = args
    weights = [(weight, _transposed(weight.shape)), (bias, ADDED)]
    return Tap(input, weights, lambda weight, bias: torch.addmm(bias, input, weight))


def _matmul(input: Tensor, other: Tensor) -> Tap | None:
    if input.ndim < 2 or other.ndim != 2:
        return None
    node: Any = other.grad_fn
    if node is not None and node.name() in TRANSPOSES:  # `x @ weight.T` is a linear layer.
        weight = getattr(node.next_functions[0][0], "variable", None)
        layout = other.shape, other.stride()
        if weight is not None and (weight.T.shape, weight.T.stride()) == layout:
            return _linear(input, weight)
    rows, output_shape = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], other.shape[1])
    return Tap(rows, [(other, _transposed(other.shape))], rows.mm, output_shape=output_shape)


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tap | None:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return None
    shape, padding_idx = weight.shape, options["padding_idx"]

    def formula(grads: Tensor, indices: Tensor, count: int) -> Factors:
        if padding_idx is not None:
            grads = grads.masked_fill((indices == padding_idx % shape[0]).unsqueeze(1), 0)
        return Factors(shape, indices.long(), grads, count)

    as_rows = methodcaller("reshape", -1, shape[1])
    return Tap(input.reshape(-1), [(weight, formula)], partial(F.embedding, input), as_rows)


def _convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tap | None:
    if input.ndim != weight.ndim:
        return None
    shape, kernel, patch_size = weight.shape, weight.shape[2:], weight.shape[1:].numel()
    strides, margins, dilations = _for_each_axis(
        len(kernel), stride, 0 if isinstance(padding, str) else padding, dilation
    )

    def formula(grads: Tensor, images: Tensor, count: int) -> Use:
        if padding == "same":  # The two sides differ if the kernel's size is even.
            totals = [gap * (size - 1) for gap, size in zip(dilations, kernel, strict=True)]
            sides = [side for total in reversed(totals) for side in (total // 2, (total + 1) // 2)]
            images = F.pad(images, sides)
        positions = grads.numel() // (count * shape[0])
        is_small = shape.numel() <= positions * max(shape[0] + patch_size, positions)
        # Groups suit a gradient that is smaller than its factors, but thin groups are slow.
        if groups > 1 or (is_small and patch_size > shape[0]):
            return as_groups(grads, images, count)
        return from_patches(grads, images, count)

    def as_groups(grads: Tensor, images: Tensor, count: int) -> Tensor:
        """Make each example a group of channels, which gets a weight gradient of its own."""
        images_each = images.shape[0] // count
        if images_each > 1:
            grads = grads.unflatten(0, (count, images_each)).transpose(0, 1)
            images = images.unflatten(0, (count, images_each)).transpose(0, 1)
        # Through one dimension, so that a size of 1 cannot make the strides look channels-last.
        grads = grads.reshape(-1).view(images_each, -1, *grads.shape[-len(kernel) :])
        images = images.reshape(-1).view(images_each, -1, *images.shape[-len(kernel) :])
        weights = images.new_empty(count * shape[0], *shape[1:])
        geometry = (strides, margins, dilations, False, [0] * len(kernel), count * groups)
        wanted = (False, True, False)  # the gradients of the input, the weight and the bias
        found = torch.ops.aten.convolution_backward(grads, images, weights, None, *geometry, wanted)
        gradients: Tensor = found[1].reshape(count, *shape)
        return gradients

    def from_patches(grads: Tensor, images: Tensor, count: int) -> Factors:
        """Treat the convolution as a linear layer that is applied to each patch of an image."""
        sides = []
        for margin in reversed(margins):
            sides += [margin, margin]
        patches = torch.unflatten(torch.constant_pad_nd(images, sides), 0, (count, -1))
        for axis, (size, step, gap) in enumerate(zip(kernel, strides, dilations, strict=True)):
            patches = patches.unfold(3 + axis, gap * (size - 1) + 1, step)
            patches = patches[..., ::gap] if gap > 1 else patches
        # Positions go last, so that the copy reads each image along its rows.
        places, offsets = range(3, 3 + len(kernel)), range(3 + len(kernel), patches.ndim)
        patches = patches.permute(0, 2, *offsets, 1, *places).reshape(count, patch_size, -1)
        if grads.shape[0] > count:
            grads = grads.unflatten(0, (count, -1)).transpose(1, 2)
        return Factors(shape, grads.flatten(2).mT, patches.mT, count)

    run = partial(function, input, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return Tap(input, [(weight, formula), (bias, ADDED)], run)


def _for_each_axis(axes: int, *options: Sizes) -> list[list[int]]:
    """Repeat each option that is one number, so that it has one for each axis."""
    expanded = []
    for option in options:
        values = [option] if isinstance(option, int) else list(option)
        expanded.append(values * axes if len(values) == 1 else values)
    return expanded


def _normalization(
    function: Callable[..., Tensor], input: Tensor, *given: Any, weight: Any, **options: Any
) -> Tap | None:
    """Cover a norm over a trailing shape or by channel. PyTorch passes its options by name."""
    if function is F.batch_norm and options["training"]:
        return None
    if function is F.rms_norm and options["eps"] is None and input.element_size() < 4:
        return None  # The default follows the dtype, and the formula runs in float32.

    def formula(grads: Tensor, rows: Tensor, count: int) -> Tensor:
        return function(rows, *given, **options).mul_(grads)

    weights: list[Any] = [(weight, formula)]
    if "bias" in options:
        weights.append((options.pop("bias"), ADDED))
    run = partial(function, input, *given, **options)
    if function not in (F.layer_norm, F.rms_norm):
        return Tap(input, weights, run)
    as_rows = methodcaller("reshape", -1, *given[0])
    return Tap(as_rows(input), weights, run, as_rows)


CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
NORMALIZATIONS = (F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm)
RULES: dict[Any, Callable[..., Tap | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **{function: partial(_convolution, function) for function in CONVOLUTIONS},
    **{function: partial(_normalization, function) for function in NORMALIZATIONS},
}
