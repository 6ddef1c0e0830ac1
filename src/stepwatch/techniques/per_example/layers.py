"""A rule for each covered function: its weights' gradients, from its input and output gradient.

A rule has the signature of PyTorch's function, and returns a `Call`, or None for a form of the
call that it does not cover. Its formulas take tensors of shape (examples, rows of each, ...).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwatch.techniques.per_example.parts import Outer, Part, worth_building

Formula = Callable[[Tensor, Tensor], Part]
Sizes = int | Sequence[int]
TRANSPOSES = ("PermuteBackward0", "TBackward0", "TransposeBackward0")


@dataclass(slots=True)
class Call:
    """A call, ready to run on stand-ins for its weights.

    Attributes:
        rows: The input, as rows that each belong to one example.
        as_rows: Gives the gradient of the output of `run(*weights)` the same rows.
        shape: What to view the output as, if it is not in the caller's shape.
    """

    rows: Tensor
    weights: tuple[Tensor | None, ...]
    formulas: tuple[Formula, ...]
    run: Callable[..., Tensor]
    as_rows: Callable[[Tensor], Tensor] = lambda grads: grads
    shape: tuple[int, ...] | None = None


def _summed(_: Tensor, grads: Tensor) -> Tensor:
    return grads.squeeze(1) if grads.shape[1] == 1 else grads.sum(1)


def _shaped(*shape: int) -> Callable[[Tensor], Tensor]:
    return lambda grads: grads.reshape(shape)


def _summed_by_channel(_: Tensor, grads: Tensor) -> Tensor:
    return grads.sum((1, *range(3, grads.ndim)))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    shape = weight.shape
    formulas = (lambda rows, grads: Outer(grads, rows, shape), _summed)
    if input.ndim == 2:
        return Call(input, (weight, bias), formulas, partial(F.linear, input))
    rows, outputs = input.reshape(-1, input.shape[-1]), (*input.shape[:-1], shape[0])
    return Call(rows, (weight, bias), formulas, partial(F.linear, rows), shape=outputs)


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
    formulas = (lambda rows, grads: Outer(rows, grads, shape),)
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

    def formula(indices: Tensor, grads: Tensor) -> Outer:
        if padding_idx is not None:
            grads = grads.masked_fill((indices == padding_idx % shape[0]).unsqueeze(2), 0)
        return Outer(indices.long(), grads, shape)

    run = partial(F.embedding, input)
    return Call(input.reshape(-1), (weight,), (formula,), run, _shaped(-1, shape[1]))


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

    def from_patches(images: Tensor, grads: Tensor) -> Outer:
        patches = padded(images)
        for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True)):
            patches = patches.unfold(3 + axis, span, step)[..., ::gap]
        # Positions go last, so that the copy reads each image along its rows.
        places, offsets = range(3, 3 + len(kernel)), range(3 + len(kernel), patches.ndim)
        patches = patches.permute(0, 2, *offsets, 1, *places).reshape(len(images), patch_size, -1)
        return Outer(grads.transpose(1, 2).flatten(2).mT, patches.mT, shape)

    def as_groups(images: Tensor, grads: Tensor) -> Tensor:
        # Each example becomes a group of channels, and so gets a weight gradient of its own.
        count, sides = len(images), [before for before, _ in margins]
        if any(before != after for before, after in margins):
            images, sides = padded(images), [0] * len(kernel)
        images, grads = _examples_as_channels(images), _examples_as_channels(grads)
        weights = images.new_empty(1).expand(count * shape[0], *shape[1:])
        geometry = (strides, sides, dilations, False, [0] * len(kernel), count * groups)
        wanted = (False, True, False)
        found = torch.ops.aten.convolution_backward(grads, images, weights, None, *geometry, wanted)
        gradients: Tensor = found[1].reshape(count, *shape)
        return gradients

    def formula(images: Tensor, grads: Tensor) -> Part:
        positions = grads.shape[1] * grads.shape[3:].numel()
        small = worth_building(shape.numel(), positions, positions * (shape[0] + patch_size))
        # Thin groups are slow, and there the patches take no more room than the gradient does.
        if groups > 1 or (small and patch_size > shape[0]):
            return as_groups(images, grads)
        return from_patches(images, grads)

    run = partial(function, input, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return Call(input, (weight, bias), (formula, _summed_by_channel), run)


def _examples_as_channels(tensor: Tensor) -> Tensor:
    # Through one dimension, so that a size of 1 cannot make the strides look channels-last.
    return tensor.transpose(0, 1).reshape(-1).view(tensor.shape[1], -1, *tensor.shape[3:])


def _for_each(value: Sizes, kernel: Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (len(kernel) // len(values))


def _scale_formula(normalise: Callable[[Tensor], Tensor], total: Formula) -> Formula:
    """For a weight that multiplies the normalised input."""

    def formula(rows: Tensor, grads: Tensor) -> Part:
        return total(rows, normalise(rows.flatten(0, 1)).reshape(grads.shape).mul_(grads))

    return formula


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call:
    def run(rows: Tensor, *weights: Any) -> Tensor:
        return F.layer_norm(rows, normalized_shape, *weights, eps=eps)  # type: ignore[misc]

    rows = input.reshape(-1, *normalized_shape)
    return Call(
        rows,
        (weight, bias),
        (_scale_formula(run, _summed), _summed),
        partial(run, input),
        _shaped(*rows.shape),
    )


def _rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call | None:
    if eps is None and input.element_size() < 4:
        return None  # The default follows the dtype, and the formula runs in float32.

    def run(rows: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.rms_norm(rows, normalized_shape, weight, eps)

    rows = input.reshape(-1, *normalized_shape)
    return Call(
        rows, (weight,), (_scale_formula(run, _summed),), partial(run, input), _shaped(*rows.shape)
    )


def _by_channel(input: Tensor, run: Callable[..., Tensor], *weights: Tensor | None) -> Call:
    return Call(
        input,
        weights,
        (_scale_formula(run, _summed_by_channel), _summed_by_channel),
        partial(run, input),
    )


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call:
    def run(rows: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return F.group_norm(rows, num_groups, weight, bias, eps)

    return _by_channel(input, run, weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if training:
        return None

    def run(rows: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return F.batch_norm(rows, running_mean, running_var, weight, bias, eps=eps)

    return _by_channel(input, run, weight, bias)


RULES: dict[Any, Callable[..., Call | None]] = {
    F.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    F.embedding: _embedding,
    **{function: partial(_convolution, function) for function in (F.conv1d, F.conv2d, F.conv3d)},
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
}
