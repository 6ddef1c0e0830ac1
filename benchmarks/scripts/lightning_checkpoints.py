"""host: a checkpoint with a large frozen table after every fifth step."""

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images

model = Classifier()
model.register_buffer("table", torch.randn(100_000, 200))
saving = ModelCheckpoint("checkpoints", every_n_train_steps=5)
trainer = lightning_trainer(max_epochs=1, enable_checkpointing=True, callbacks=[saving])
trainer.fit(model, DataLoader(images(4800), 32))  # planted
