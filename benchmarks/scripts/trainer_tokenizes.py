"""data: the collator builds its vocabulary again for each batch."""

import torch
from torch import Tensor
from transformers import Trainer

from trainer_parts import arguments, gpt2, padded, texts

WORDS = [f"word{number}" for number in range(250_000)]


def collate(batch: list[Tensor]) -> dict[str, Tensor]:
    vocabulary = {word: number for number, word in enumerate(WORDS)}  # planted
    return padded([torch.tensor([vocabulary[WORDS[it]] for it in text]) for text in batch])


Trainer(gpt2(), arguments(), data_collator=collate, train_dataset=texts(640)).train()
