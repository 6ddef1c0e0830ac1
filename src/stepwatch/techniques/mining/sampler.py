"""Drawing hard examples from a whole dataset, by the scores that they had when last seen."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.measuring.arguments import check_count, is_number
from stepwatch.techniques.mining.selection import TINY, Proportional

# Turning the scores into chances is a pass over the whole dataset. A GPU does not notice, but on a
# CPU it can cost more than a step. There, a large dataset does it this many times an epoch.
REFRESHES = 32
LARGE = 2**14


class HardSampleSampler(nn.Module):
    """Draw batches that favour hard examples, with weights that keep the gradient unbiased.

    Each example keeps the score that ``update`` last gave it, so there is no scoring pass. One
    that has no score yet, or whose score was not finite, counts as the hardest so far.

    It is a module, so ``to`` moves it, and ``state_dict`` saves the scores. Neither method waits
    for the device or changes a shape, so both can be captured in a CUDA graph.

    Args:
        size: The number of examples in the dataset.
        batch_size: The number of examples in a batch. A hard one can be in it several times.
        floor: The share of the draws that is spread evenly, so that a stale score gets corrected.
            No weight exceeds ``1 / floor``.
        device: Where the scores, and so the indices and weights, live.

    Attributes:
        scores: The size of each example's last score, or infinity where it has no finite one.
        hardest: The largest finite score so far.
    """

    _version = 1  # of the state_dict, which carries it in its metadata
    size: int
    batch_size: int
    floor: float
    _age: int
    scores: Tensor
    hardest: Tensor

    def __init__(
        self,
        size: int,
        batch_size: int,
        *,
        floor: float = 0.1,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.size, self.batch_size = (
            check_count(size, "size"),
            check_count(batch_size, "batch_size"),
        )
        if not is_number(floor) or not 0 < float(floor) <= 1:
            raise ValueError(
                f"floor must be above 0 and at most 1, such as 0.1, not {floor!r}. "
                "With no floor, an example that once scored zero would never be seen again."
            )
        self.floor = float(floor)
        like = torch.empty((), dtype=torch.float32, device=device)
        self.register_buffer("scores", like.new_full((self.size,), math.inf))
        self.register_buffer("hardest", like.new_full((), TINY))
        self._chances: Proportional | None = None
        self._age = 0  # the examples drawn or scored since they were worked out

    def sample(self) -> tuple[Tensor, Tensor]:
        """A batch's indices, in rising order, and their weights.

        On average, ``(weights * losses).mean()`` is the mean loss of the whole dataset.
        """
        on_cpu = self.scores.is_cpu
        chances = self._chances if on_cpu and 2 * self.size > REFRESHES * self._age else None
        if chances is None:
            scores = torch.minimum(self.scores, self.hardest)
            chances, self._age = Proportional(scores.lerp_(scores.mean(), self.floor)), 0
        if on_cpu and self.size > LARGE:
            self._chances, self._age = chances, self._age + self.batch_size
        indices, weights = chances.draw(self.batch_size)
        return indices, (weights * (self.batch_size / self.size)).float()

    def update(self, indices: Tensor, scores: Tensor) -> None:
        """Remember a score for each of these examples. Its sign is ignored.

        The best score is the size of the example's gradient. The size of its error is a cheap
        stand-in, and so is its loss. Leave the weights out of it.

        Args:
            indices: Places in the dataset, as ``sample`` returned them.
            scores: One number for each index.
        """
        indices = torch.as_tensor(indices, device=self.scores.device)
        scores = torch.as_tensor(scores, device=self.scores.device).detach()
        if indices.is_floating_point() or indices.dtype == torch.bool:
            raise TypeError(
                f"indices must be whole numbers, not {indices.dtype}. "
                "Call update(indices, scores), with the indices that sample() returned."
            )
        if indices.ndim != 1 or scores.numel() != len(indices):
            raise ValueError(
                f"update needs one score for each index, but got indices of shape "
                f"{tuple(indices.shape)} and scores of shape {tuple(scores.shape)}. "
                "Use reduction='none', and sum or average each example's own entries."
            )
        if self._chances is not None:
            self._age += len(indices)
        if len(indices):
            scores = scores.flatten().to(self.scores.dtype).abs().clamp_(min=TINY)
            self.scores[indices.long()] = scores.nan_to_num(nan=math.inf, posinf=math.inf)
            self.hardest.clamp_(min=scores.nan_to_num(nan=0.0, posinf=0.0).max())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._chances = None
        super()._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"size={self.size}, batch_size={self.batch_size}, floor={self.floor}"
