"""host: an evaluation after every fifth step."""

from transformers import Trainer

from trainer_parts import arguments, gpt2, padded, texts

settings = arguments(eval_strategy="steps", eval_steps=5)
trainer = Trainer(gpt2(), settings, padded, train_dataset=texts(480), eval_dataset=texts(400))
trainer.train()  # planted
