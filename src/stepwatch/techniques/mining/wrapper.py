"""`mine_hard_samples`, and the module that it returns."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch._core.arguments import is_number
from stepwatch._torch import modules
from stepwatch._torch.trees import taken_apart
from stepwatch.techniques.mining import refusals
from stepwatch.techniques.mining.passes import Call, TwoPasses, batch_size_of
from stepwatch.techniques.mining.selection import SELECTIONS
from stepwatch.techniques.mining.verification import Notes


def mine_hard_samples(
    model: nn.Module, *, fraction: float = 0.3, selection: str = "importance"
) -> "Mined":
    """Wrap a model so that its backward pass runs on a fraction of each batch.

    The forward pass runs on every row and keeps no graph. The backward pass scores each row by the
    length of its output's gradient, picks some, and runs forward and backward again on those.

    Args:
        model: A module that treats each row of the batch alone. The samples lie along the first
            dimension of its first input, and of its outputs. Other inputs with that many rows are
            cut down with it, and the rest are passed whole.
        fraction: The share of the rows to pick, above 0 and at most 1. The count is rounded up.
            Where that is every row, the model runs as usual.
        selection: ``"importance"`` draws rows in proportion to their scores, and weights them so
            that on average the gradient is the whole batch's. ``"topk"`` takes the highest scores,
            and ``"multinomial"`` draws without replacement. Those two are unweighted, and biased.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}: mining has to know "
            "its parameters. Wrap a function in a module."
        )
    if isinstance(model, Mined):
        raise ValueError("This model is mined already. Wrap its .wrapped, or set its .fraction.")
    return Mined(model, fraction, selection)


class Mined(modules.Transparent):
    """The result of ``mine_hard_samples``.

    It shares the model's parameters, mode and attributes, and has the same ``state_dict``. In eval
    mode and under ``no_grad`` it only calls the model.

    Attributes:
        wrapped: The model itself.
        fraction: The share of the rows to pick. It can be changed between steps.
        selection: How they are picked. It can be changed too.
    """

    fraction: float
    selection: str
    _notes: Notes

    def __init__(self, model: nn.Module, fraction: float, selection: str) -> None:
        super().__init__(model)
        vars(self).update(_notes=Notes(), fraction=None, selection=None)
        self.fraction, self.selection = fraction, selection

    @property
    def picked(self) -> Tensor | None:
        """The rows that the last mined backward pass used. A hard one can be there twice."""
        return self._notes.picked

    @modules.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.wrapped
        if not (model.training and torch.is_grad_enabled()):
            return model(*args, **kwargs)
        if not kwargs and all(isinstance(argument, Tensor) for argument in args):
            inputs, layout = list(args), None  # The usual case, and quicker than taking apart.
        else:
            inputs, layout = taken_apart((args, kwargs))
        size = batch_size_of(inputs)
        count = max(1, math.ceil(round(self.fraction * size, 6)))  # 0.07 × 100 is a little over 7.
        if count >= size:
            return model(*args, **kwargs)

        refusals.check_no_cache(model)
        layers = list(modules.named_layers(model).values())
        call = Call(layers, inputs, layout, count, self.selection, self._notes)
        parameters = modules.held_in(call.slots)
        if nn.UninitializedParameter in map(type, parameters):
            return model(*args, **kwargs)  # A lazy layer makes its weights in its first call.
        on_gpu = any(tensor.is_cuda for tensor in inputs)
        if not (on_gpu and torch.cuda.is_current_stream_capturing()):
            # Each kind of call is verified once. A dropout rate that leaves zero makes a new kind.
            nonzero_settings = tuple(map(bool, refusals.settings_of(layers)))
            dimensions = (*map(Tensor.dim, inputs), *call.input_is_batch)
            kind = dimensions, tuple(map(id, layers)), nonzero_settings
            self._notes.collect_results()
            if self._notes.needs_verifying(kind):
                refusals.check_layers(model)
                call.kind_to_verify = kind
        outputs = TwoPasses.apply(call, *inputs, *parameters)
        return call.output_layout.filled(outputs) if call.output_layout else outputs[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fraction":
            if not is_number(value) or not 0 < float(value) <= 1:
                raise ValueError(
                    "fraction is the share of the rows to keep, above 0 and at most 1, such as "
                    f"0.3. It cannot be {value!r}."
                )
            value = float(value)
        elif name == "selection" and (not isinstance(value, str) or value not in SELECTIONS):
            raise ValueError(f"selection must be one of {list(SELECTIONS)}, not {value!r}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Mined({self.wrapped!r}, fraction={self.fraction}, selection={self.selection!r})"
