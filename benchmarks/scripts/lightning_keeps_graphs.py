"""memory-growth: a running total keeps a graph from each step."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images


class Watched(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.confidence = torch.zeros(())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.confidence += self.model(batch[0][:4]).softmax(1).amax()  # planted
        return super().training_step(batch)


model = Watched()
lightning_trainer(max_epochs=1).fit(model, DataLoader(images(8000), 32))
