"""What the Lightning scripts share."""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from parts import convnet


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = convnet()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), 0.01)


def lightning_trainer(**options: Any) -> L.Trainer:
    usual: Any = {"logger": False, "enable_checkpointing": False, "devices": 1}
    return L.Trainer(plugins=[LightningEnvironment()], **usual | options)
