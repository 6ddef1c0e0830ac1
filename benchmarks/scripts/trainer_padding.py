"""padding: every batch is padded to 160 tokens."""

from torch import Tensor
from transformers import Trainer

from trainer_parts import arguments, gpt2, padded, texts


def collate(batch: list[Tensor]) -> dict[str, Tensor]:
    return padded(batch, width=160)


Trainer(gpt2(), arguments(), data_collator=collate, train_dataset=texts(480)).train()
