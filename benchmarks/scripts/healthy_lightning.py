"""compute: Lightning, with its progress bar and a checkpoint after each epoch."""

from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images

trainer = lightning_trainer(max_epochs=2, enable_checkpointing=True)
trainer.fit(Classifier(), DataLoader(images(6400), 64))
