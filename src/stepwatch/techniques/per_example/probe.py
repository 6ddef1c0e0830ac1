"""Experiments on the user's model, which say what its layer types cannot."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from stepwatch._torch.autograd import in_checkpoint_without_backward
from stepwatch._torch.generators import preserved_randomness
from stepwatch._torch.trees import tensors_in
from stepwatch.measuring.errors import length
from stepwatch.techniques.calling import label
from stepwatch.techniques.per_example.job import Job, NoAnswer, NotCovered
from stepwatch.techniques.per_example.parts import built
from stepwatch.techniques.per_example.separately import by_vmap, ordinary_gradients
from stepwatch.techniques.without_noise import WithoutNoise

# The relative difference that rounding can explain, by the bytes of the narrowest number in use.
TOLERANCES = {8: 1e-9, 4: 1e-4}
HALF_TOLERANCE = 5e-2
TF32_TOLERANCE = 1e-2


@contextlib.contextmanager
def trial(job: Job) -> Iterator[None]:
    """A run that leaves no trace, so that the next one draws the same random numbers."""
    with preserved_randomness(), job.borrowed():
        yield


def tolerance(job: Job, same_kernels: bool = False) -> float:
    if job.narrowest not in TOLERANCES:
        return HALF_TOLERANCE
    # A GPU may pick TF32 for one shape and not for another.
    rounds = job.narrowest == 4 and job.device.type != "cpu" and not same_kernels
    return TF32_TOLERANCE if rounds else TOLERANCES[job.narrowest]


def _distance(these: Iterable[Tensor], those: Iterable[Tensor]) -> float:
    """Relative to the larger of the two; NaN if either is not finite."""
    these, those = list(these), list(those)
    gap = length(a - b for a, b in zip(these, those, strict=True))
    return gap / max(length(these), length(those)) if gap else 0.0


def check_gradients(
    job: Job, found: dict[str, Tensor], expected: dict[str, Tensor], method: str
) -> None:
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
    # PyTorch scales these gradients by counts over the batch, although no loss is affected.
    by_count = {
        id(module.weight)
        for module in job.modules.values()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq
    }
    names = [name for name, parameter in job.parameters.items() if id(parameter) not in by_count]

    def outcome(batch: Job, kept: list[int]) -> tuple[Tensor, list[Tensor]]:
        losses, gradients = _steady_pass(batch, lambda: batch.copy().losses()[kept])
        return losses, [gradients[name] for name in names]

    everyone = range(job.size)
    for parity in (0, 1):
        kept = list(everyone[parity::2])
        # A neighbour takes each other place, so that a batch that is sorted by length stays so.
        altered = job.rows([max(row - (row % 2 != parity), parity) for row in everyone])
        losses, gradients = outcome(job, kept)
        try:
            new_losses, new_gradients = outcome(altered, kept)
        except Exception:
            raise NotCovered("the model rejects a batch with some examples repeated") from None
        gaps = _distance([losses], [new_losses]), _distance(gradients, new_gradients)
        if any(gap > tolerance(job, same_kernels=True) for gap in gaps):
            _refuse(job, altered, kept, repeated=outcome(job, kept)[0], losses=losses)
        conclusive &= math.isfinite(sum(gaps)) and length(gradients) > 0
        conclusive &= not all(map(torch.equal, job.inputs, altered.inputs))
    return conclusive


def _steady_pass(job: Job, get_losses: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Losses and the gradient of their sum, with the model's noise held still."""
    with trial(job):
        with WithoutNoise():
            losses = get_losses()
        # A checkpoint would rerun its dropout in the backward pass, so there one seed has to do.
        with contextlib.suppress(CheckpointError):
            return losses.detach(), ordinary_gradients(job, losses.sum())
    with trial(job):
        losses = get_losses()
        return losses.detach(), ordinary_gradients(job, losses.sum())


def _refuse(job: Job, altered: Job, kept: list[int], repeated: Tensor, losses: Tensor) -> None:
    if _distance([losses], [repeated]) > tolerance(job, same_kernels=True):
        raise NoAnswer(
            "The model gives other losses each time that it runs on the same batch from the same "
            "seed, so its examples cannot be shown to be independent. Draw random numbers from "
            "PyTorch's global generator, and keep changing state in buffers."
        )
    raise NoAnswer(
        f"{_culprit(job, altered, kept)} couples the examples: some examples' losses or gradients "
        "changed when the others in the batch were replaced, so they have no separate gradients. "
        "Look for a mean, softmax or attention over the batch dimension, and keep it within each "
        "example, as LayerNorm, GroupNorm and batch_first=True do."
    )


def _culprit(job: Job, altered: Job, kept: list[int]) -> str:
    """The first module to return different rows for the kept examples, given the same ones."""

    def rows_of(values: Any) -> list[Tensor]:
        values = values if isinstance(values, tuple | list) else [values]
        tensors = [value for value in values if isinstance(value, Tensor)]
        return [each[kept].detach().double() for each in tensors if each.shape[:1] == (job.size,)]

    def calls_in(batch: Job) -> list[tuple[nn.Module, list[Tensor], list[Tensor]]]:
        calls: list[tuple[nn.Module, list[Tensor], list[Tensor]]] = []
        with contextlib.ExitStack() as hooks, trial(batch):
            for module in job.modules.values():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = module.register_forward_hook(
                        lambda m, given, made: calls.append((m, rows_of(given), rows_of(made)))
                    )
                    hooks.enter_context(hook)
            batch.copy().losses(WithoutNoise())
        return calls

    def same(these: list[Tensor], those: list[Tensor]) -> bool:
        return len(these) == len(those) and all(map(torch.equal, these, those))

    names = {module: name for name, module in job.modules.items()}
    for (module, given, made), (_, *other) in zip(calls_in(job), calls_in(altered), strict=False):
        if given and same(given, other[0]) and not same(made, other[1]):
            return label(names[module], module)
    if job.loss_fn is None:
        return "The model's own loss, or its backward pass,"
    return "loss_fn, or the model's backward pass,"


def copies_needed(job: Job) -> int:
    """How many copies of one example make a batch that the model accepts."""
    try:
        with trial(job):
            job.rows(slice(1)).loss_alone(1)
    except Exception:
        with trial(job), WithoutNoise():
            two, three = (job.rows(slice(1)).loss_alone(copies) for copies in (2, 3))
        if job.loss_fn is None and _distance([two], [three]) > HALF_TOLERANCE:
            raise NoAnswer(
                "The model cannot run one example alone, and its own loss grows with the batch. "
                "Pass a loss_fn that gives one loss for each example."
            ) from None
        return 2
    return 1


def survey(job: Job) -> tuple[int, float]:
    """The bytes of the narrowest number in use, and the largest activation's per input number.

    The model may enter autocast itself, so its parameters do not tell the first.
    """
    widths = {parameter.real.element_size() for parameter in job.parameters.values()}
    sizes = [0]

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            if not torch.is_grad_enabled() and in_checkpoint_without_backward():
                _refuse_lost_gradients(job, tensors_in((args, kwargs)))
            result = func(*args, **kwargs or {})
            if isinstance(result, Tensor) and result.grad_fn and result.is_floating_point():
                widths.add(result.element_size())
                if job.size in result.shape:
                    sizes.append(result.nbytes)
            return result

    with trial(job), Watcher():
        job.copy().outputs()
    return min(widths), max(sizes) / job.numbers_in


def _refuse_lost_gradients(job: Job, tensors: list[Tensor]) -> None:
    for name in filter(None, map(job.names_by_id.get, map(id, tensors))):
        raise NoAnswer(
            f"{name} is used inside a re-entrant checkpoint whose inputs need no gradient, so "
            "PyTorch gives it none, in ordinary training too. Pass use_reentrant=False."
        )


def check_batch_is_irrelevant(job: Job, copies: int) -> None:
    """One pass over the batch must give an example the loss that it has alone."""
    with trial(job):
        together = job.copy().losses(WithoutNoise()).detach()
    largest, rounding = together.abs().max().item(), 4 * torch.finfo(together.dtype).eps
    if not 10 * rounding < largest < math.inf:
        raise NotCovered("the losses are too small, or not finite, to be checked", lasting=False)
    for row in {int(together.abs().argmax()), job.size - 1}:
        with trial(job), WithoutNoise():
            alone = job.rows([row]).loss_alone(copies).item()
        if abs(together[row].item() - alone) > tolerance(job) * (largest + abs(alone)) + rounding:
            raise NotCovered("an example's loss is not the same alone as in its batch")


def check_vmap(job: Job, copies: int) -> None:
    pair = job.rows(slice(2))
    with trial(job):
        by_vmap(pair, copies)
    with trial(job), WithoutNoise():
        found = {name: built(parts)[0] for name, parts in by_vmap(pair, copies).items()}
    _, expected = _steady_pass(job, lambda: job.rows([0]).loss_alone(copies))
    check_gradients(job, found, expected, "vmap")
