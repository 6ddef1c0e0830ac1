"""A `DataLoader` whose batches come with the indices and the weights that they were drawn with."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset


@dataclass
class Draws:
    """A DataLoader's sampler that gives a batch's indices and weights in place of one index."""

    sampler: Any

    def __len__(self) -> int:
        return math.ceil(int(self.sampler.size) / int(self.sampler.batch_size))

    def __iter__(self) -> Iterator[list[Tensor]]:
        return ([tensor.cpu() for tensor in self.sampler.sample()] for _ in range(len(self)))


@dataclass
class Batches(Dataset[Any]):
    """A dataset that is indexed by one of those draws, and gives (batch, indices, weights)."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, draw: list[Tensor]) -> list[Any]:
        indices, weights = draw
        return [self.collate([self.dataset[index] for index in indices.tolist()]), indices, weights]
