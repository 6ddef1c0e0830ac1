"""The two passes: all the rows with no graph, then the picked rows with one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._torch.autograd import gradient_hooks_of, graph_of, leaves_of
from stepwatch._torch.modules import slots_of, swap
from stepwatch._torch.operators import is_watched
from stepwatch._torch.trees import Layout, taken_apart
from stepwatch.measuring.errors import widened
from stepwatch.techniques.mining import refusals
from stepwatch.techniques.mining.selection import select


class Notes:
    """What one call leaves for the next. A copy of the model starts with none."""

    def __init__(self) -> None:
        self.picked: Tensor | None = None
        self.verified: set[object] = set()
        self.unproven: set[object] = set()
        self.pending: dict[object, refusals.Agreement] = {}

    def settle(self) -> None:
        for kind in list(self.pending):
            # Taken out first, so that a failure is reported once and then checked afresh.
            agreement = self.pending.pop(kind)
            if (proven := agreement.settle()) is None:
                self.pending[kind] = agreement
            else:
                (self.verified if proven else self.unproven).add(kind)

    def wants(self, kind: object) -> bool:
        """A second try waits while operators are being listed, as in the warm-up for a graph."""
        later = kind in self.unproven and is_watched()
        return not (kind in self.verified or kind in self.pending or later)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Notes, ()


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
        self.rows = rows_of(inputs)
        self.batches = [self.is_batch(each) for each in inputs]
        self.slots = slots_of(layers)
        self.outputs: Layout | None = None  # None where the model returns one tensor
        self.kind: object = None  # set where this call is to be verified
        self._device = inputs[self.batches.index(True)].device.type
        self._autocast = None
        if torch.amp.is_autocast_available(self._device):
            dtype = torch.get_autocast_dtype(self._device)
            self._autocast = dtype, torch.is_autocast_enabled(self._device)

    def is_batch(self, tensor: Tensor) -> bool:
        return tensor.ndim > 0 and tensor.shape[0] == self.rows

    def run(self, inputs: Sequence[Tensor]) -> Any:
        args, kwargs = self._layout.filled(inputs) if self._layout else (inputs, {})
        if not self._autocast or not (self._autocast[1] or torch.is_autocast_enabled(self._device)):
            return self.model(*args, **kwargs)
        # A cached cast from a pass with no graph would cut a later pass off from the weights.
        with torch.autocast(self._device, *self._autocast, cache_enabled=False):
            return self.model(*args, **kwargs)


class TwoPasses(torch.autograd.Function):
    """The parameters are inputs too. So it joins the graph even where no input needs a gradient,
    and their gradients arrive by the usual road, past hooks and DistributedDataParallel."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(call.batches)]
        if call.kind:
            with refusals.watching(call.model, inputs) as seen:
                results, call.outputs = _outputs_in(call.run(inputs))
            seen.warn_of_kept(results)
        else:
            results, call.outputs = _outputs_in(call.run(inputs))
        ctx.settings = refusals.settings_of(call.layers)
        # Detached, since a view that is made in here could not be changed in place later.
        outputs = tuple(map(Tensor.detach, results))
        ctx.call = call
        ctx.first = [output.clone() for output in outputs] if call.kind else None
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        saved = ctx.saved_tensors
        flowing = {place: grad for place, grad in enumerate(grads) if grad is not None}
        if not flowing:
            return (None,) * (1 + len(saved))
        _check_grads(call, list(flowing.values()))
        refusals.check_unchanged(call.model, ctx.settings)
        rows, weights = select(call.selection, _scores(list(flowing.values())), call.count)
        call.notes.picked = rows

        whole, parameters = saved[: len(call.batches)], _stand_ins(saved[len(call.batches) :])
        inputs = [_fresh_leaf(each, rows if call.is_batch(each) else None) for each in whole]
        seeds = [_weighted(grad.index_select(0, rows), weights) for grad in flowing.values()]
        sources, present = [*inputs, *parameters], swap(call.slots, parameters)
        try:
            again = _second_pass(call, inputs)
            outputs = [again[place] for place in flowing]
            if ctx.first is not None:
                _verify(call, [ctx.first[place][rows] for place in flowing], outputs, sources)
            found = _gradients(outputs, seeds, sources)
        finally:
            swap(call.slots, present)

        for place, (tensor, grad) in enumerate(zip(whole, found, strict=False)):
            if grad is not None and call.is_batch(tensor):
                found[place] = torch.zeros_like(tensor).index_add_(0, rows, grad)
        return None, *found


def rows_of(inputs: Sequence[Tensor]) -> int:
    for tensor in inputs:
        if tensor.ndim:
            return tensor.shape[0]
    raise TypeError(
        "Mining needs a batch, and the model was called with no tensor that has rows. "
        "Pass tensors, or tuples, lists or dicts of them, with the samples along dimension 0."
    )


def _stand_ins(parameters: Sequence[Tensor]) -> list[Tensor]:
    """A parameter with a hook is replaced, so that the hook runs once and not in both passes."""
    fresh = {
        id(it): _fresh_leaf(it) for it in parameters if gradient_hooks_of(it) or not it.is_leaf
    }
    return [fresh.get(id(each), each) for each in parameters]


def _fresh_leaf(tensor: Tensor, rows: Tensor | None = None) -> Tensor:
    """Only for use where autograd records nothing, as in a backward pass."""
    part = tensor.detach() if rows is None else tensor.index_select(0, rows.to(tensor.device))
    return part.requires_grad_() if tensor.requires_grad else part


def _scores(grads: Sequence[Tensor]) -> Tensor:
    """The length of each row's gradient, over all the outputs. Never in half precision."""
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
        error.add_note(
            f"This is mining's second pass, on {call.count} of the {call.rows} rows. Every input "
            f"whose first dimension is {call.rows} was cut down, and the others were passed whole."
        )
        raise


def _gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    """One for each source. A tied parameter gets its gradient at its first place alone."""
    live = [place for place, output in enumerate(outputs) if output.requires_grad]
    wanted = {id(source): source for source in sources if source.requires_grad}
    found = {}
    if live:
        ends, starts = [outputs[place] for place in live], [seeds[place] for place in live]
        grads = torch.autograd.grad(ends, list(wanted.values()), starts, allow_unused=True)
        found = dict(zip(wanted, grads, strict=True))
    return [found.pop(id(source), None) for source in sources]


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
                f"{call.rows} rows. Mining needs a row of output for each row of the first input. "
                "Take the loss outside the model, from its logits, and put the samples along "
                "dimension 0."
            )


def _verify(
    call: Call, first: Sequence[Tensor], second: Sequence[Tensor], sources: Sequence[Tensor]
) -> None:
    known = {id(source) for source in sources}
    for before, after in zip(first, second, strict=True):
        if before.shape != after.shape:
            raise ValueError(
                f"On {call.count} rows the model gave an output of shape {tuple(after.shape)}, not "
                f"{tuple(before.shape)}, so it mixes its rows. Mine a part that does not."
            )
        if any(id(leaf) not in known for leaf in leaves_of(graph_of(after))):
            raise ValueError(
                "The model uses a tensor that needs a gradient and is neither an argument nor one "
                "of its parameters, so mining would give it none. Make it one of the two."
            )
    call.notes.pending[call.kind] = refusals.Agreement(first, second)
    call.notes.settle()
