"""data: the collate function fills its batch row by row of pixels."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images


def collate(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    batch = torch.empty(len(samples), 3, 24, 24)
    for at, (pixels, _) in enumerate(samples):
        for channel, row in np.ndindex(3, 24):
            batch[at, channel, row] = pixels[channel, row]  # planted
    return batch, torch.stack([label for _, label in samples])


lightning_trainer(max_epochs=1).fit(Classifier(), DataLoader(images(3840), 32, collate_fn=collate))
