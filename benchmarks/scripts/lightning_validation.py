"""host: a large held-out set after each short epoch."""

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images


class Validated(Classifier):
    def validation_step(self, batch: list[Tensor]) -> None:
        scores = self.model(batch[0])  # planted
        self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean())


lightning_trainer(max_epochs=10).fit(
    Validated(), DataLoader(images(320), 32), DataLoader(images(3200), 64)
)
