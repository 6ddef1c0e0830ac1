"""host: a callback takes every matrix's singular values after each step."""

from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from trainer_parts import arguments, gpt2, padded, texts


class Spectra(TrainerCallback):
    def on_step_end(self, *_: Any, **given: Any) -> None:
        for weight in given["model"].parameters():
            if weight.ndim == 2:
                torch.linalg.svd(weight.detach(), full_matrices=False)  # planted


Trainer(gpt2(), arguments(), padded, train_dataset=texts(640), callbacks=[Spectra()]).train()
