"""Probes of the model itself: whether its examples are independent, and how it can be run."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from stepwatch._torch.autograd import in_checkpoint_without_backward, version_of
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.trees import tensors_in
from stepwatch.measuring.errors import length, relative_error
from stepwatch.techniques.calling import label
from stepwatch.techniques.per_example.factors import build
from stepwatch.techniques.per_example.job import Job, NoAnswer, NotCovered
from stepwatch.techniques.per_example.separately import by_vmap, ordinary_gradients
from stepwatch.techniques.without_noise import WithoutNoise

# The relative difference that rounding can explain, by the bytes of the narrowest number in use.
TOLERANCES = {8: 1e-9, 4: 1e-4}
HALF_TOLERANCE = 5e-2
TF32_TOLERANCE = 1e-2
ByName = dict[str, Tensor]


@contextlib.contextmanager
def dry_run(job: Job) -> Iterator[None]:
    """Run the model and leave no trace, so that the next run draws the same random numbers."""
    with preserved_randomness(), job.borrowed():
        yield


def tolerance(job: Job, same_kernels: bool = False) -> float:
    if job.narrowest_bytes not in TOLERANCES:
        return HALF_TOLERANCE
    # A GPU may pick TF32 for one shape and not for another.
    may_use_tf32 = job.narrowest_bytes == 4 and not job.on_cpu and not same_kernels
    return TF32_TOLERANCE if may_use_tf32 else TOLERANCES[job.narrowest_bytes]


def check_gradients(job: Job, found: ByName, expected: ByName, method: str) -> None:
    # A gradient that should be zero is all rounding, so it is judged against the whole.
    floor = 0.1 * length(expected.values())
    if not math.isfinite(floor):
        raise NotCovered("a gradient is not finite, so nothing can be checked", lasting=False)
    for name, gradient in expected.items():
        gap = length([found[name] - gradient] if name in found else [gradient])
        if not gap <= tolerance(job) * max(length([gradient]), floor):
            raise NotCovered(f"for {name}, {method} disagreed with an ordinary backward pass")


def check_independence(job: Job) -> bool:
    """Raise if some examples' losses or gradients change when the others are replaced.

    Returns whether the batch could have shown it: its examples must differ, and be finite.
    """
    if job.size < 2:
        return False
    conclusive = True
    # PyTorch scales some gradients by counts over the batch, although no loss is affected.
    names = job.names_by_id.copy()
    for module in job.modules.values():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq:
            names.pop(id(module.weight), None)

    def outcome(batch: Job, kept: list[int]) -> tuple[Tensor, list[Tensor]]:
        losses, gradients = _noiseless_pass(batch, lambda: batch.losses()[kept])
        return losses, [gradients[name] for name in names.values()]

    for first in (0, 1):
        kept = list(range(first, job.size, 2))
        # A kept neighbour replaces each other example, so that a sorted batch stays sorted.
        altered = job.rows([row if row % 2 == first else abs(row - 1) for row in range(job.size)])
        losses, gradients = outcome(job, kept)
        try:
            new_losses, new_gradients = outcome(altered, kept)
        except Exception:
            raise NotCovered("the model rejects a batch with some examples repeated") from None
        gaps = relative_error([new_losses], [losses]), relative_error(new_gradients, gradients)
        if any(gap > tolerance(job, same_kernels=True) for gap in gaps):
            _check_repeatable(job, losses, repeated=outcome(job, kept)[0])
            raise NoAnswer(
                f"{_culprit(job, altered, kept)} couples the examples: some examples' losses or "
                "gradients changed when the others in the batch were replaced, so they have no "
                "separate gradients. Look for a mean, softmax or attention over the batch "
                "dimension, and keep it within each example, as LayerNorm, GroupNorm and "
                "batch_first=True do."
            )
        is_unaltered = all(map(torch.equal, job.inputs, altered.inputs))
        if is_unaltered or not (math.isfinite(sum(gaps)) and length(gradients) > 0):
            conclusive = False
    return conclusive


def _noiseless_pass(job: Job, get_losses: Callable[[], Tensor]) -> tuple[Tensor, ByName]:
    """Return the losses and the gradient of their sum, with the model's noise held still."""
    with dry_run(job):
        with WithoutNoise():
            losses = get_losses()
        # A checkpoint would rerun its dropout in the backward pass, so there one seed has to do.
        with contextlib.suppress(CheckpointError):
            return losses.detach(), ordinary_gradients(job, losses.sum())
    with dry_run(job):
        losses = get_losses()
        return losses.detach(), ordinary_gradients(job, losses.sum())


def _check_repeatable(job: Job, losses: Tensor, repeated: Tensor) -> None:
    if relative_error([repeated], [losses]) > tolerance(job, same_kernels=True):
        raise NoAnswer(
            "The model gives other losses each time that it runs on the same batch from the same "
            "seed, so its examples cannot be shown to be independent. Draw random numbers from "
            "PyTorch's global generator, and keep changing state in buffers."
        )


def _culprit(job: Job, altered: Job, kept: list[int]) -> str:
    """Name the first module that gives the kept examples other outputs for the same inputs."""

    def rows_of(values: Any) -> list[Tensor]:
        values = values if isinstance(values, tuple | list) else [values]
        tensors = [value for value in values if isinstance(value, Tensor)]
        return [each[kept].detach().double() for each in tensors if each.shape[:1] == (job.size,)]

    def calls_in(batch: Job) -> list[Any]:
        calls = []

        def keep_call(module: nn.Module, inputs: Any, outputs: Any) -> None:
            calls.append((module, rows_of(inputs), rows_of(outputs)))

        with contextlib.ExitStack() as hooks, dry_run(batch):
            for module in job.modules.values():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(keep_call))
            batch.losses(WithoutNoise())
        return calls

    def same(these: list[Tensor], those: list[Tensor]) -> bool:
        return len(these) == len(those) and all(map(torch.equal, these, those))

    names = {module: name for name, module in job.modules.items()}
    pairs = zip(calls_in(job), calls_in(altered), strict=False)
    for (module, inputs, outputs), (_, new_inputs, new_outputs) in pairs:
        if inputs and same(inputs, new_inputs) and not same(outputs, new_outputs):
            return label(names[module], module)
    if job.loss_fn is None:
        return "The model's own loss, or its backward pass,"
    return "loss_fn, or the model's backward pass,"


def copies_needed(job: Job) -> int:
    """Return 1, or 2 for a model that cannot run one example alone, as when it squeezes."""
    try:
        with dry_run(job):
            job.rows(slice(1)).loss_alone(1)
    except Exception:
        with dry_run(job), WithoutNoise():
            two, three = (job.rows(slice(1)).loss_alone(copies) for copies in (2, 3))
        if job.loss_fn is None and relative_error([two], [three]) > HALF_TOLERANCE:
            raise NoAnswer(
                "The model cannot run one example alone, and its own loss grows with the batch. "
                "Pass a loss_fn that gives one loss for each example."
            ) from None
        return 2
    return 1


def survey(job: Job) -> tuple[int, float, bool]:
    """Return `narrowest_bytes`, `activation_ratio` and `writes_to_inputs`, for `Findings`."""
    # The model may enter autocast itself, so its parameters alone do not show the narrowest.
    widths = {parameter.real.element_size() for parameter in job.parameters.values()}
    sizes = [0]

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            if not torch.is_grad_enabled() and in_checkpoint_without_backward():
                for tensor in tensors_in((args, kwargs)):
                    if name := job.names_by_id.get(id(tensor)):
                        raise NoAnswer(
                            f"{name} is used inside a re-entrant checkpoint whose inputs need no "
                            "gradient, so PyTorch gives it none, in ordinary training too. "
                            "Pass use_reentrant=False."
                        )
            result = func(*args, **kwargs or {})
            if isinstance(result, Tensor) and result.grad_fn and result.is_floating_point():
                widths.add(result.element_size())
                if job.size in result.shape:
                    sizes.append(result.nbytes)
            return result

    with dry_run(job), Watcher():
        inputs = [tensor.clone() for tensor in job.inputs]
        job.outputs(inputs)
    input_size = max(1, sum(tensor.numel() for tensor in inputs))
    return min(widths), max(sizes) / input_size, any(map(version_of, inputs))


def check_loss_alone(job: Job, copies: int) -> None:
    """Raise unless an example has the same loss in its batch as it has alone."""
    with dry_run(job):
        together = job.losses(WithoutNoise()).detach()
    largest, rounding = together.abs().max().item(), 4 * torch.finfo(together.dtype).eps
    if not 10 * rounding < largest < math.inf:
        raise NotCovered("the losses are too small, or not finite, to be checked", lasting=False)
    for row in {int(together.abs().argmax()), job.size - 1}:
        with dry_run(job), WithoutNoise():
            alone = job.rows([row]).loss_alone(copies).item()
        if abs(together[row].item() - alone) > tolerance(job) * (largest + abs(alone)) + rounding:
            raise NotCovered("an example's loss is not the same alone as in its batch")


def check_vmap(job: Job, copies: int) -> None:
    pair = job.rows(slice(2))
    with dry_run(job):
        by_vmap(pair, copies)
    with dry_run(job), WithoutNoise():
        found = {name: build(uses)[0] for name, uses in by_vmap(pair, copies)[1].items()}
    _, expected = _noiseless_pass(job, lambda: job.rows([0]).loss_alone(copies))
    check_gradients(job, found, expected, "vmap")
