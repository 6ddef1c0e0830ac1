"""Records one forward pass, with a tap on each call in which a weight meets the examples.

The taps sit on PyTorch's functions and not on modules, so a subclass, a tied weight or a call of
`F.linear` needs no special case. A tapped call runs on a stand-in for its weight. Any parameter
that autograd can still reach from the loss therefore has a use that no tap covers.
"""

import types
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from stepwatch._torch.autograd import is_view, version_of
from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.layers import ADDED, RULES, Tap
from stepwatch.techniques.per_example.steering import MIXING, STEERING, Steering

BROADCASTING = {"where", "masked_fill", "maximum", "minimum"} | {
    form.format(name)
    for name in ("add", "sub", "mul", "div", "truediv")
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
}
DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)

# Attention hands itself to a mode whole. This copy does not, so the linear layers inside it show.
_ATTENTION = F.multi_head_attention_forward
_OPEN_ATTENTION = types.FunctionType(
    _ATTENTION.__code__,
    _ATTENTION.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=_ATTENTION.__defaults__,
)


class Recording(TorchFunctionMode):
    """Runs a job's forward pass, and keeps its losses and taps.

    It sorts tensors into those that come from the batch, and those that come from parameters and
    constants alone. That is only a guide to where to tap, since the probes check the result. With
    `guess_by_size`, a constant with a row for each example, such as a zero state, counts as batch.

    Attributes:
        path: The functions that were called, which tells one way through the model from another.
        key: Is equal for two recordings if each row of each tap must belong to the same example.
        has_hidden_use: Whether a parameter was used with gradients off, as in a checkpoint.
    """

    def __init__(self, job: Job, guess_by_size: bool, share_inputs: bool = False) -> None:
        self.taps: list[Tap] = []
        self.stand_ins: list[Tensor] = []
        self.steering = Steering(job.size)
        self.has_hidden_use, self.guess_by_size = False, guess_by_size
        self._size, self._is_own_loss = job.size, job.loss_fn is None
        self._calls: list[object] = []
        # Covered layers only read their input, so its copy can wait until another call needs it.
        self._uncopied: dict[int, Tensor] = {}
        batch = []
        for tensor in job.inputs:
            if share_inputs and not tensor.requires_grad and not tensor.is_inference():
                batch.append(tensor.data)
                self._uncopied[id(batch[-1])] = batch[-1]
            else:
                batch.append(tensor.clone())
        batch += map(Tensor.clone, job.targets)
        self._from_batch = dict.fromkeys(job.names_by_id, False)  # by a tensor's id
        self._from_batch |= dict.fromkeys(map(id, batch), True)

        self.losses = job.losses(self, batch)
        self.path = tuple(self._calls)
        # The key holds sizes, since two orders of the rows can coincide where a dimension is 1.
        sizes: list[object] = []
        for shape in job.shapes:
            sizes.append(shape[1:])
        for tap in self.taps:
            sizes.append(tap.rows.shape[0] // job.size)
        self.key = (self.path, *sizes, hash("|".join(self.steering.values)))

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # This runs for every call in the model, so the usual way through it calls no other Python.
        kwargs, name, from_batch = kwargs or {}, getattr(func, "__name__", ""), self._from_batch
        if func in DIFFERENTIATING:
            raise NotCovered("the forward pass or the loss takes a gradient of its own")
        if func is _ATTENTION:
            with self:
                return _OPEN_ATTENTION(*args, **kwargs)
        self._calls.append(name)

        batch_arguments, has_weight = 0, False
        values = [*args, *kwargs.values()]
        for value in values:
            if isinstance(value, Tensor):
                if from_batch.get(id(value), value.requires_grad):
                    batch_arguments += 1
                    if id(value) in self._uncopied and (func not in RULES or "out" in kwargs):
                        self._uncopied.pop(id(value)).data = value.clone()
                elif value.requires_grad:
                    has_weight = True
            elif isinstance(value, (tuple, list)):
                values += value  # The loop goes on to these.
        has_batch = batch_arguments > 0
        if (has_batch and name in STEERING) or (batch_arguments > 1 and name in MIXING):
            self.steering.observe(name, args, kwargs)

        result = None
        if has_weight:
            if not torch.is_grad_enabled():
                self.has_hidden_use = True
            elif has_batch and func in RULES:
                result = self._run_tapped(RULES[func](*args, **kwargs))
            elif has_batch and name in BROADCASTING:
                result = self._tap_broadcast(func, args, kwargs)
            elif has_batch and func is F.scaled_dot_product_attention:
                result = self._tap_attention(*args, **kwargs)
            elif not has_batch and name in ("expand", "repeat"):
                result = self._tap_copies(args[0], func(*args, **kwargs))
                has_batch = result is not None
        if result is None:
            result = func(*args, **kwargs)

        values = [result]
        for value in values:
            if isinstance(value, Tensor):
                from_batch[id(value)] = has_batch or (
                    self.guess_by_size
                    and not value.requires_grad
                    and value.ndim > 1
                    and value.shape[0] == self._size
                )
            elif isinstance(value, (tuple, list)):
                values += value
        return result

    def _run_tapped(self, tap: Tap | None, may_return_view: bool = False) -> Tensor | None:
        """Make a call on stand-ins for its weights. Return None if it cannot be tapped."""
        if tap is None or tap.rows.shape[0] == 0 or tap.rows.shape[0] % self._size:
            return None
        arguments, trainable = [], []
        for weight, formula in tap.weights:
            if weight is not None and self._from_batch.get(id(weight), weight.requires_grad):
                return None
            if weight is not None and weight.requires_grad:
                trainable.append((weight, formula))
                # One stand-in that needs a gradient is enough to put the output in the graph.
                weight = weight.detach().requires_grad_(len(trainable) == 1)
                self.stand_ins.append(weight)
            arguments.append(weight)
        if not trainable:
            return None
        output = tap.run(*arguments)
        if output.is_complex():
            raise NotCovered("the model computes with complex numbers")
        # Only behind a tap can the row probe show whose each of the model's own losses is.
        if self._is_own_loss and self.steering.is_unpredictable and not self.taps:
            raise NotCovered("rows are moved before the first trainable layer; pass a loss_fn")
        # An in-place change to a view would send the gradient round the view's own node.
        if is_view(output) and not may_return_view:
            output = output.clone()
        tap.weights, tap.version = trainable, version_of(tap.rows)
        tap.edge = GradientEdge(output.grad_fn, output.output_nr)  # type: ignore[arg-type]
        self.taps.append(tap)
        self._calls.append("<tap>")
        return output if tap.output_shape is None else output.view(tap.output_shape)

    # The rest covers weights that are broadcast over the batch, and not passed to a layer.

    def _is_batch(self, value: object) -> bool:
        return isinstance(value, Tensor) and self._from_batch.get(id(value), value.requires_grad)

    def _is_weight(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and not self._is_batch(value)

    def _tap_broadcast(
        self, func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Cover arithmetic between one weight and the batch, such as `x * scale`."""
        places = [place for place, value in enumerate(args) if self._is_weight(value)]
        batch = max(filter(self._is_batch, args), key=Tensor.dim, default=None)
        if len(places) != 1 or batch is None:
            return None
        place, weight = places[0], args[places[0]]
        # A tensor with no dimensions follows other rules for the dtype of the result.
        if weight.ndim > batch.ndim or (weight.ndim == 0 and weight.dtype != batch.dtype):
            return None
        by_row = self._expand_by_row(weight, batch.shape)
        return None if by_row is None else func(*args[:place], by_row, *args[place + 1 :], **kwargs)

    def _tap_attention(
        self, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        """Cover a learnt bias for each pair of positions, which all the examples share."""
        bias = self._expand_by_row(attn_mask, query.shape) if self._is_weight(attn_mask) else None
        if bias is None:
            return None
        return F.scaled_dot_product_attention(query, key, value, bias, *args, **kwargs)

    def _tap_copies(self, weight: Tensor, copies: Tensor) -> Tensor | None:
        """Cover a weight that is expanded or repeated over the batch, such as a class token."""
        own_shape = (1,) * (copies.ndim - weight.ndim) + weight.shape
        if all(own in (1, size) for own, size in zip(own_shape, copies.shape, strict=True)):
            by_row = self._expand_by_row(weight, copies.shape)
            return None if by_row is None else by_row.expand_as(copies).clone()
        if copies.shape != (self._size * own_shape[0], *own_shape[1:]):
            return None
        by_row = self._expand_by_row(weight, (self._size, *own_shape))  # whole copies, stacked
        return None if by_row is None else by_row.reshape(copies.shape)

    def _expand_by_row(self, weight: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        """Expand a weight along the batch's axis of `shape`, so each row gets its own gradient."""
        sizes = [1] * (len(shape) - weight.ndim) + list(weight.shape)
        axes = [axis for axis, size in enumerate(shape) if sizes[axis] == 1 and size == self._size]
        if not axes and sizes[:1] != [1]:
            return None
        # Failing that, each example may have several rows, such as the windows of an image.
        axis = axes[0] if axes else 0
        sizes[axis] = row_count = shape[axis]

        def as_rows(grads: Tensor) -> Tensor:
            return grads.movedim(axis, 0).reshape(row_count, *weight.shape)

        self._calls.append(axis)  # Along another axis, it is another path.
        rows, run = torch.empty(row_count, 0), methodcaller("expand", sizes)
        return self._run_tapped(Tap(rows, [(weight, ADDED)], run, as_rows), may_return_view=True)
