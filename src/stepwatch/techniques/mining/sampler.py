"""Drawing hard examples from a whole dataset, by the scores that they had when last seen."""

import math
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from stepwatch._core.arguments import check_count, is_number
from stepwatch._torch.modules import OwnState
from stepwatch.techniques.mining.loader import Batches, Draws
from stepwatch.techniques.mining.selection import TINY, Proportional

# Turning the scores into chances is a pass over the whole dataset. A GPU does not notice, but on a
# CPU it can cost more than a step. There, a large dataset does it this many times an epoch.
REFRESHES = 32
LARGE = 2**14


class HardSampleSampler(OwnState):
    """Draw batches that favour hard examples, with weights that keep the gradient unbiased.

    Each example keeps the score that ``update`` last gave it, so there is no scoring pass. One
    that has no score yet, or whose score was not finite, counts as the hardest so far.

    It is a module, so ``to`` moves it, and ``state_dict`` saves the scores. They stay in float32,
    and under ``DistributedDataParallel`` each rank keeps its own. Neither ``sample`` nor ``update``
    waits for the device or changes a shape, so both can be captured in a CUDA graph.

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

    _version = 2  # of the state_dict, which carries it in its metadata
    SAVED = MappingProxyType({"scores": 1, "hardest": 1, "chances": 2, "age": 2})  # since version

    def __init__(
        self,
        size: int,
        batch_size: int,
        *,
        floor: float = 0.1,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.size = check_count(size, "size")
        self.batch_size = check_count(batch_size, "batch_size")
        if not is_number(floor) or not 0 < float(floor) <= 1:
            raise ValueError(
                f"floor must be above 0 and at most 1, such as 0.1, not {floor!r}. "
                "With no floor, an example that once scored zero would never be seen again."
            )
        self.floor = float(floor)
        self.scores = torch.full((self.size,), math.inf, dtype=torch.float32, device=device)
        self.hardest = self.scores.new_full((), TINY)
        # For a large dataset on a CPU: the last chances, and their age in examples drawn or scored.
        self.chances = self.scores.new_ones(self.size if self.size > LARGE else 0)
        self.age = self.scores.new_full((), math.inf)
        self._drawn_by: Proportional | None = None

    def sample(self) -> tuple[Tensor, Tensor]:
        """Return a batch's indices, in rising order, and their weights.

        On average, ``(weights * losses).mean()`` is the mean loss of the whole dataset.
        """
        if self.scores.is_cpu and self.size > LARGE:
            # An epoch adds twice its size to the age: once in drawing, and once in scoring.
            if self.age.item() >= 2 * self.size / REFRESHES:
                self.chances, self._drawn_by = self._fresh_chances(), None
                self.age.zero_()
            self.age += self.batch_size
            distribution = self._drawn_by = self._drawn_by or Proportional(self.chances)
        else:
            distribution = Proportional(self._fresh_chances())
        indices, weights = distribution.draw(self.batch_size)
        return indices, (weights * (self.batch_size / self.size)).float()

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Return a ``DataLoader`` that gives an epoch of ``(batch, indices, weights)``.

        Workers fetch a few batches ahead, by the scores of that moment. The weights match. All
        three come on the CPU, so move the weights to the device along with the batch.

        Args:
            dataset: A dataset of ``size`` examples.
            **options: For the ``DataLoader``, such as ``num_workers`` or ``collate_fn``.
        """
        if len(dataset) != self.size:
            raise ValueError(
                f"The dataset has {len(dataset)} examples, and the sampler {self.size}."
            )
        if clashing := options.keys() & {"batch_size", "shuffle", "sampler", "batch_sampler"}:
            raise TypeError(f"The sampler chooses the batches, so leave out {', '.join(clashing)}.")
        batches = Batches(dataset, options.pop("collate_fn", None) or default_collate)
        return DataLoader(batches, None, sampler=Draws(self), collate_fn=tuple, **options)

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
        if self.scores.is_cpu and self.size > LARGE:
            self.age += len(indices)
        if len(indices):
            scores = scores.flatten().to(self.scores.dtype).abs().clamp_(min=TINY)
            self.scores[indices.long()] = scores.nan_to_num(nan=math.inf, posinf=math.inf)
            self.hardest.clamp_(min=scores.nan_to_num(nan=0.0, posinf=0.0).max())

    def loaded(self, names: list[str]) -> None:
        self._drawn_by = None
        if "age" not in names:  # A state of version 1 has no chances, so work them out afresh.
            self.age.fill_(math.inf)

    def _fresh_chances(self) -> Tensor:
        scores = torch.minimum(self.scores, self.hardest)
        return scores.lerp_(scores.mean(), self.floor)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A DataLoader would lose this sampler's weights, and bias the gradient. "
            "Loop over sampler.loader(dataset), which gives (batch, indices, weights)."
        )

    def extra_repr(self) -> str:
        return f"size={self.size}, batch_size={self.batch_size}, floor={self.floor}"
