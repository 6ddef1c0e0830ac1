"""What the scripts for Hugging Face's Trainer share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments


def gpt2() -> Any:
    sizes: dict[str, Any] = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1000}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def texts(count: int, shortest: int = 24, longest: int = 40) -> Any:
    lengths = torch.randint(shortest, longest, (count,)).tolist()
    return [torch.randint(1, 1000, (length,)) for length in lengths]


def padded(batch: list[Tensor], width: int = 0) -> dict[str, Tensor]:
    ids = pad_sequence(batch, batch_first=True)
    ids = F.pad(ids, (0, max(width - ids.shape[1], 0)))
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def arguments(**options: Any) -> TrainingArguments:
    usual: Any = {"num_train_epochs": 1, "save_strategy": "no", "remove_unused_columns": False}
    return TrainingArguments("output", report_to=[], **usual | options)
