"""compute: the Trainer, with accumulation and each batch padded to its longest text."""

from transformers import Trainer

from trainer_parts import arguments, gpt2, padded, texts

settings = arguments(gradient_accumulation_steps=2, logging_steps=20)
Trainer(gpt2(), settings, padded, train_dataset=texts(1600)).train()
