"""The two passes: all the rows with no graph, then the picked rows with one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._torch.autograd import gradient_hooks_of
from stepwatch._torch.modules import slots_of, swap
from stepwatch._torch.trees import Layout, taken_apart
from stepwatch.measuring.errors import widened
from stepwatch.techniques.mining import refusals
from stepwatch.techniques.mining.selection import select
from stepwatch.techniques.mining.verification import Notes  # Pickled models look for it here.


class Call:
    """One call of the model, with what its backward pass needs to make it again.

    It holds no tensor of the call's own. Those are saved through autograd, which frees them after
    the backward pass, and notices if they were overwritten before it.
    """

    def __init__(
        self,
        layers: list[nn.Module],
        inputs: Sequence[Tensor],
        layout: Layout | None,
        count: int,
        selection: str,
        notes: Notes,
    ) -> None:
        """`layers` begins with the model. With no `layout`, the inputs are all of its arguments."""
        self.model, self.layers, self._layout = layers[0], layers, layout
        self.count, self.selection, self.notes = count, selection, notes
        self.batch_size = batch_size_of(inputs)
        self.input_is_batch = [self.is_batch(tensor) for tensor in inputs]
        self.slots = slots_of(layers)
        self.output_layout: Layout | None = None  # None where the model returns one tensor
        self.kind_to_verify: object = None  # None where a call like this has been verified
        self._device = inputs[self.input_is_batch.index(True)].device.type
        self._autocast = None  # the dtype, and whether autocast was on
        if torch.amp.is_autocast_available(self._device):
            dtype = torch.get_autocast_dtype(self._device)
            self._autocast = dtype, torch.is_autocast_enabled(self._device)

    def is_batch(self, tensor: Tensor) -> bool:
        return tensor.ndim > 0 and tensor.shape[0] == self.batch_size

    def run(self, inputs: Sequence[Tensor]) -> Any:
        """Call the model on these inputs, with autocast as it was for the original call."""
        args, kwargs = self._layout.filled(inputs) if self._layout else (inputs, {})
        if self._autocast:
            dtype, was_enabled = self._autocast
            if was_enabled or torch.is_autocast_enabled(self._device):
                # A cached cast from a pass with no graph would cut a later pass off the weights.
                with torch.autocast(self._device, dtype, was_enabled, cache_enabled=False):
                    return self.model(*args, **kwargs)
        return self.model(*args, **kwargs)


class TwoPasses(torch.autograd.Function):
    """Runs all the rows in the forward pass, and the picked rows again in the backward pass.

    It takes the call's inputs and then the parameters. So it joins the graph even where no input
    needs a gradient, and hooks and DistributedDataParallel see the parameters' gradients as usual.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(call.input_is_batch)]
        if call.kind_to_verify:
            watcher = refusals.SideEffectWatcher(call.model, inputs)
            results, call.output_layout = _outputs_in(watcher.run(lambda: call.run(inputs)))
            watcher.warn_of_kept_activations(results)
            ctx.first_outputs = [result.detach().clone() for result in results]
        else:
            results, call.output_layout = _outputs_in(call.run(inputs))
        ctx.call, ctx.settings = call, refusals.settings_of(call.layers)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        # Detached, since a view that is made in here could not be changed in place later.
        return tuple(map(Tensor.detach, results))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        saved, input_count = ctx.saved_tensors, len(call.input_is_batch)
        # The loss may use only some of the outputs.
        used = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if not used:
            return (None,) * (1 + len(saved))
        _check_grads(call, list(used.values()))
        refusals.check_unchanged(call.model, ctx.settings)
        rows, weights = select(call.selection, _scores(list(used.values())), call.count)
        call.notes.picked = rows

        inputs, parameters = saved[:input_count], _without_hooks(saved[input_count:])
        picked = [_fresh_leaf(tensor, rows if call.is_batch(tensor) else None) for tensor in inputs]
        output_grads = [_weighted(grad.index_select(0, rows), weights) for grad in used.values()]
        sources = [*picked, *parameters]
        own_parameters = swap(call.slots, parameters)
        try:
            all_outputs = _second_pass(call, picked)
            outputs = [all_outputs[index] for index in used]
            if call.kind_to_verify:
                first_outputs = [ctx.first_outputs[index][rows] for index in used]
                call.notes.verify(call.kind_to_verify, first_outputs, outputs, sources)
            source_grads = _gradients(outputs, output_grads, sources)
        finally:
            swap(call.slots, own_parameters)

        # An input's rows that were not picked get a gradient of zero.
        for index, (tensor, grad) in enumerate(zip(inputs, source_grads, strict=False)):
            if grad is not None and call.is_batch(tensor):
                source_grads[index] = torch.zeros_like(tensor).index_add_(0, rows, grad)
        return None, *source_grads


def batch_size_of(inputs: Sequence[Tensor]) -> int:
    for tensor in inputs:
        if tensor.ndim:
            return tensor.shape[0]
    raise TypeError(
        "Mining needs a batch, and the model was called with no tensor that has rows. "
        "Pass tensors, or tuples, lists or dicts of them, with the samples along dimension 0."
    )


def _without_hooks(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Replace each parameter that has a hook or a graph, so that those do not run twice."""
    replaced = {id(p): _fresh_leaf(p) for p in parameters if gradient_hooks_of(p) or not p.is_leaf}
    return [replaced.get(id(parameter), parameter) for parameter in parameters]


def _fresh_leaf(tensor: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return a tensor, or some of its rows, cut off from its graph. Grad mode has to be off."""
    part = tensor.detach() if rows is None else tensor.index_select(0, rows.to(tensor.device))
    return part.requires_grad_() if tensor.requires_grad else part


def _scores(grads: Sequence[Tensor]) -> Tensor:
    """Return the norm of each row's gradient over all the outputs, in at least float32."""
    lengths: list[Tensor] = [
        torch.linalg.vector_norm(widened(grad).reshape(grad.shape[0], -1), dim=1) for grad in grads
    ]
    return lengths[0] if len(lengths) == 1 else torch.stack(lengths).square().sum(0).sqrt()


def _weighted(grad: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return grad
    # A weight alone can overflow half precision, where its product with the gradient does not.
    wide = widened(grad)
    return (wide * weights.to(wide.real.dtype).view(-1, *[1] * (grad.ndim - 1))).to(grad.dtype)


def _second_pass(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    try:
        with torch.set_grad_enabled(True):
            return _outputs_in(call.run(inputs))[0]
    except (RuntimeError, AssertionError, IndexError) as error:
        size = call.batch_size
        error.add_note(
            f"This is mining's second pass, on {call.count} of the {size} rows. Every input "
            f"whose first dimension is {size} was cut down, and the others were passed whole."
        )
        raise


def _gradients(
    outputs: Sequence[Tensor], output_grads: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return each source's gradient. A tied parameter gets its own at its first place only."""
    with_graph = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not with_graph:
        return [None] * len(sources)
    wanted = {id(source): source for source in sources if source.requires_grad}
    roots, root_grads = [outputs[i] for i in with_graph], [output_grads[i] for i in with_graph]
    grads = torch.autograd.grad(roots, list(wanted.values()), root_grads, allow_unused=True)
    by_id = dict(zip(wanted, grads, strict=True))
    return [by_id.pop(id(source), None) for source in sources]


def _outputs_in(result: object) -> tuple[list[Tensor], Layout | None]:
    if isinstance(result, Tensor):
        return [result], None
    tensors, layout = taken_apart(result)
    for leaf in layout.leaves:
        if leaf is not Tensor and not isinstance(leaf, int | float | str | None):
            raise TypeError(
                f"The model returned a {type(leaf).__name__}, and mining cannot reach the tensors "
                "inside one. Return tensors, or tuples, lists or dicts of them. A Hugging Face "
                "model leaves its cache out under use_cache=False."
            )
    return tensors, layout


def _check_grads(call: Call, grads: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A mined backward pass cannot be differentiated again, so create_graph=True would give "
            "a wrong result. Call the model that you wrapped for that term."
        )
    for grad in grads:
        if not call.is_batch(grad):
            raise ValueError(
                f"The loss uses an output of shape {tuple(grad.shape)}, but the batch has "
                f"{call.batch_size} rows. Mining needs a row of output for each row of the first "
                "input. Take the loss outside the model, from its logits, and put the samples "
                "along dimension 0."
            )
