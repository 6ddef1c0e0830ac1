"""switch: the Trainer's anomaly detection was left on."""

from torch.utils.data import DataLoader

from lightning_parts import Classifier, lightning_trainer
from parts import images

trainer = lightning_trainer(max_epochs=1, detect_anomaly=True)  # planted
trainer.fit(Classifier(), DataLoader(images(4800), 32))
