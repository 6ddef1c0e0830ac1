"""Judges for the exercises of chapter 6, on mixed precision."""

import math
from collections.abc import Callable

import torch

from stepwatch.teaching.exercises.cases import Judge

MAX_NORM = 0.25
# A vector, the relative error allowed in its norm, and a hint.
NORM_CASES: list[tuple[list[float], float, str]] = [
    ([3000, 4000], 1e-2, "The squares overflow, so widen before you square."),
    ([3e-4, 4e-4], 1e-2, "The squares underflow. No fixed scale suits both ends."),
    ([1001, 0], 9e-4, "That is too coarse. bfloat16 has the range, but not the precision."),
]


def judge_scaled_step(function: Callable[..., object]) -> str | None:
    weight = torch.zeros(1, 1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
    forward_dtypes, autocast_in_backward = [], []
    weight.register_hook(lambda _: autocast_in_backward.append(torch.is_autocast_enabled("cpu")))

    def step_size_for(gradient: float) -> float:
        """Run the answer on a loss with this gradient, and return how far the weight moved."""

        def get_loss() -> torch.Tensor:
            output = torch.ones(1, 1) @ weight
            forward_dtypes.append(output.dtype)
            return gradient * output.float().sum()

        weight.data.zero_()
        function(get_loss, [weight], optimizer, scaler, MAX_NORM)
        return -weight.item()

    tiny_step = step_size_for(2**-30)
    if forward_dtypes != [torch.float16]:
        return "Call get_loss once, inside autocast with dtype float16."
    if any(autocast_in_backward):
        return "Call backward outside the autocast block."
    if tiny_step != 2**-30:
        return "A tiny gradient did not arrive as it was. Scale the loss, and let the scaler step."
    if scaler.state_dict()["_growth_tracker"] != 1:
        return "The scaler never learns how the step went. Call its update."
    if not math.isclose(step_size_for(0.125), 0.125, rel_tol=1e-3):
        return "A gradient below max_norm was changed. Unscale before you clip."
    weight.grad = torch.full((1, 1), 4096.0)
    if not math.isclose(step_size_for(0.0625), 0.0625, rel_tol=1e-3):
        return "The last step's gradient is still there. Zero it first."
    if not math.isclose(step_size_for(0.5), MAX_NORM, rel_tol=1e-3):
        return "A gradient above max_norm was not clipped to it."
    if step_size_for(100) != 0:
        return "A step that overflowed changed the weights. Step through the scaler."
    return None


def judge_safe_norm(function: Callable[..., object]) -> str | None:
    for values, tolerance, hint in NORM_CASES:
        found = function(torch.tensor(values, dtype=torch.float16))
        if not isinstance(found, torch.Tensor) or found.dtype != torch.float16:
            return "Return a float16 tensor."
        if not math.isclose(found.item(), math.hypot(*values), rel_tol=tolerance):
            return f"For {values} you return {found.item():g}. {hint}"
    return None


JUDGES: dict[str, Judge] = {
    "scaled-step": judge_scaled_step,
    "safe-norm": judge_safe_norm,
}
