"""What a clipped gradient sum costs beside a plain step, by stepwatch, vmap and Opacus.

Each rival has its own copy of one model, gets the same batch, and must give the same sum before
it is timed. No rival adds noise or updates the weights.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

import stepwatch as sw
from stepwatch._core.display import format_bytes, format_seconds
from stepwatch.measuring.machine import describe_machine
from stepwatch.measuring.statistics import ratio_of
from stepwatch.teaching.models import mlp, small_cnn
from workloads.transformer import SmallTransformer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MAX_NORM = 1.0
BATCH_SIZE = 256
# Blocks of several calls, so that no small step is timed on caches that a large one has emptied.
BLOCK_SECONDS = 0.015 if DEVICE.type == "cuda" else 0.05
LARGER_BATCHES = (256, 640, 1280, 2560)
LOSS = nn.CrossEntropyLoss(reduction="none")
TEXTS, LENGTH = 16, 64


class Logits(nn.Module):
    """A Hugging Face model as Opacus needs it: tensors in and out, and positions for each text."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        positions = torch.arange(LENGTH, device=ids.device).repeat(len(ids), 1)
        return self.model(ids, attention_mask=mask, position_ids=positions).logits


def gpt2() -> Any:
    config = GPT2Config(n_layer=4, n_embd=384, n_head=6, use_cache=False)
    config.update({"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0})  # so that sums can agree
    return GPT2LMHeadModel(config)


def gpt2_with_lora() -> Any:
    config = LoraConfig(
        r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return get_peft_model(gpt2(), config)


def bert() -> Any:
    config = BertConfig(num_hidden_layers=4, hidden_size=384, num_attention_heads=6)
    config.update({"intermediate_size": 1536, "num_labels": 10})
    config.update({"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0})
    return BertForSequenceClassification(config)


def texts(size: int) -> tuple[Tensor, ...]:
    """Of uneven length, with their mask."""
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (size, 1))
    return torch.randint(1, 30_000, (size, LENGTH)), mask.long()


SMALL: dict[str, tuple[Callable[[], nn.Module], Callable[[int], tuple[Tensor, ...]]]] = {
    "MLP": (lambda: mlp(784, 512, 512, 10), lambda size: (torch.randn(size, 784),)),
    "CNN": (small_cnn, lambda size: (torch.randn(size, 1, 28, 28),)),
    "transformer": (SmallTransformer, lambda size: (torch.randint(1000, (size, LENGTH)),)),
}
REAL = {"GPT-2": (gpt2, texts), "LoRA": (gpt2_with_lora, texts), "BERT": (bert, texts)}
# Chapter 5's narrowest layers, where the helper's own Python is most of what it adds.
NARROW = {"narrow": (lambda: mlp(784, 16, 16, 10), SMALL["MLP"][1])}
WORKLOADS = NARROW | SMALL | REAL
TABLES = ("counts", "plain", "rivals", "sizes")

# A step returns its gradients and keeps none, so that each one's peak memory includes them.
Step = Callable[[], Sequence[Tensor | None]]
Inputs = tuple[Tensor, ...]


def losses_of(outputs: Any, labels: Tensor) -> Tensor:
    """One for each example: for a language model, the mean over its positions."""
    logits = getattr(outputs, "logits", outputs)
    losses: Tensor = LOSS(logits.flatten(0, -2), labels.flatten())
    return losses if labels.ndim == 1 else losses.view_as(labels).mean(1)


def called_with(inputs: Inputs) -> Any:
    return inputs if len(inputs) == 1 else {"input_ids": inputs[0], "attention_mask": inputs[1]}


def plain(model: nn.Module, inputs: Inputs, labels: Tensor) -> Step:
    parameters = [each for each in model.parameters() if each.requires_grad]
    batch = called_with(inputs)

    def step() -> Sequence[Tensor]:
        losses = losses_of(model(**batch) if isinstance(batch, dict) else model(*batch), labels)
        return torch.autograd.grad(losses.sum(), parameters)

    return step


def stepwatch(model: nn.Module, inputs: Inputs, labels: Tensor) -> Step:
    batch = called_with(inputs)
    return lambda: [
        *sw.clipped_grad_sum(model, losses_of, batch, labels, max_norm=MAX_NORM)[0].values()
    ]


def vmap(model: nn.Module, inputs: Inputs, labels: Tensor) -> Step:
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
        losses: Tensor = LOSS(torch.func.functional_call(model, weights, row[None]), label[None])
        return losses[0]

    def step() -> list[Tensor]:
        # The fused attention kernels have no batching rule, and would run in a loop.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, inputs[0], labels)
        norms = torch.stack([each.flatten(1).norm(dim=1) for each in grads.values()]).norm(dim=0)
        factors = (MAX_NORM / norms).clamp(max=1)
        return [torch.tensordot(factors, each, 1) for each in grads.values()]

    return step


def without_noise(kind: Any, model: nn.Module, batch_size: int) -> Any:
    return kind(
        torch.optim.SGD(each for each in model.parameters() if each.requires_grad),
        noise_multiplier=0,
        max_grad_norm=MAX_NORM,
        expected_batch_size=batch_size,
        loss_reduction="sum",
    )


def opacus_hooks(model: nn.Module, inputs: Inputs, labels: Tensor) -> Step:
    wrapped = GradSampleModule(model, loss_reduction="sum")
    optimizer = without_noise(DPOptimizer, model, len(labels))

    def step() -> list[Tensor]:
        losses_of(wrapped(*inputs), labels).sum().backward()
        optimizer.clip_and_accumulate()
        sums = [parameter.summed_grad for parameter in optimizer.params]
        optimizer.zero_grad(set_to_none=True)
        return sums

    return step


def opacus_ghost(model: nn.Module, inputs: Inputs, labels: Tensor) -> Step:
    wrapped = GradSampleModuleFastGradientClipping(
        model, loss_reduction="sum", max_grad_norm=MAX_NORM, use_ghost_clipping=True
    )
    optimizer = without_noise(DPOptimizerFastGradientClipping, model, len(labels))

    def step() -> list[Tensor]:
        losses = losses_of(wrapped(*inputs), labels)
        DPTensorFastGradientClipping(wrapped, optimizer, losses, loss_reduction="sum").backward()
        sums = [parameter.grad for parameter in optimizer.params]
        optimizer.zero_grad(set_to_none=True)
        return sums

    return step


RIVALS = {
    "plain step": plain,
    "stepwatch": stepwatch,
    "vmap": vmap,
    "Opacus, hooks": opacus_hooks,
    "Opacus, ghost": opacus_ghost,
}


def steps_for(workload: str, size: int, rivals: Sequence[str]) -> dict[str, Step]:
    make_model, make_inputs = WORKLOADS[workload]
    torch.manual_seed(0)
    model, inputs = make_model().to(DEVICE), tuple(each.to(DEVICE) for each in make_inputs(size))
    labels = (
        inputs[0].roll(-1, 1)
        if make_model in (gpt2, gpt2_with_lora)
        else torch.randint(10, (size,), device=DEVICE)
    )
    steps = {}
    for name in rivals:
        own = (
            Logits(copy.deepcopy(model))
            if workload in REAL and "Opacus" in name
            else copy.deepcopy(model)
        )
        try:
            steps[name] = RIVALS[name](own, inputs, labels)
            steps[name]()
        except (NotImplementedError, RuntimeError, ValueError) as error:
            if "Opacus" not in name:
                raise
            steps.pop(name, None)
            print(f"{name} does not run on this model: {str(error).splitlines()[0][:150]}")
    return steps


def check_agreement(steps: dict[str, Step]) -> None:
    sums = {
        name: torch.cat([each.flatten() for each in step() if each is not None])
        for name, step in steps.items()
        if name != "plain step"
    }
    for name, found in sums.items():
        error = float((found - sums["stepwatch"]).norm() / found.norm())
        if not error < 0.01:  # A GPU's convolutions round to TF32.
            raise SystemExit(f"{name} and stepwatch differ by {error:.1%}, so nothing was timed.")


def overhead_of(step: Step) -> dict[str, int]:
    """What the host does in one step. These counts do not depend on the machine's speed."""
    counts = {"Python calls": 0, "operators": 0}

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            counts["operators"] += 1
            return operator(*args, **kwargs or {})

    def count(frame: object, event: str, _: object) -> None:
        counts["Python calls"] += event == "call"

    step()
    sys.setprofile(count)
    step()
    sys.setprofile(None)
    with Counting():
        step()
    return counts


def overheads() -> pd.DataFrame:
    rows = {}
    for workload in SMALL:
        plain, ours = map(
            overhead_of, steps_for(workload, 32, ["plain step", "stepwatch"]).values()
        )
        rows[workload] = {name: f"{plain[name]} + {ours[name] - plain[name]}" for name in plain}
    return pd.DataFrame(rows).T


def ratio(result: sw.Comparison, name: str, baseline: str, scale: float = 1) -> str:
    found = ratio_of(result[name].samples, result[baseline].samples)
    value, low, high = (scale * number for number in (found.value, *found.interval))
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def beside_rivals(workload: str, seconds: float, rivals: Sequence[str]) -> pd.DataFrame:
    # vmap cannot run the Python with which Hugging Face's models look at their masks.
    rivals = [name for name in rivals if name != "vmap" or workload not in REAL]
    steps = steps_for(workload, TEXTS if workload in REAL else BATCH_SIZE, rivals)
    check_agreement(steps)
    result = sw.compare(
        steps, seconds=seconds, min_rounds=12, block_seconds=BLOCK_SECONDS, peak_memory=True
    )
    memory = {name: variant.peak_memory or 0 for name, variant in result.items()}
    rows = {
        name: {
            "time": format_seconds(variant.median),
            "/ plain": ratio(result, name, "plain step"),
            "/ stepwatch": ratio(result, name, "stepwatch"),
            "memory": format_bytes(memory[name]),
            "memory / plain": f"{memory[name] / memory['plain step']:.2f}",
        }
        for name, variant in result.items()
    }
    return pd.DataFrame(rows).T


def by_batch_size(workload: str, seconds: float) -> pd.DataFrame:
    names = ["plain step", "stepwatch"]
    steps = {
        f"{name} {size}": step
        for size in LARGER_BATCHES
        for name, step in steps_for(workload, size, names).items()
    }
    result = sw.compare(steps, seconds=seconds, block_seconds=BLOCK_SECONDS, peak_memory=True)
    memory = {name: variant.peak_memory or 0 for name, variant in result.items()}
    rows = {
        size: {
            **{
                f"{name}, per example / at {BATCH_SIZE}": ratio(
                    result, f"{name} {size}", f"{name} {BATCH_SIZE}", BATCH_SIZE / size
                )
                for name in names
            },
            "time / plain": ratio(result, f"stepwatch {size}", f"plain step {size}"),
            "memory / plain": f"{memory[f'stepwatch {size}'] / memory[f'plain step {size}']:.2f}",
        }
        for size in LARGER_BATCHES
    }
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds",
        type=float,
        default=6 if DEVICE.type == "cuda" else 40,
        help="for each table; on a CPU the transformers get three and six times as long",
    )
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=TABLES,
        default=["counts", "rivals", "sizes"],
        help="counts of calls; time beside a plain step alone, or every rival; larger batches",
    )
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook is firing")  # from Opacus's first layer
    print(describe_machine(DEVICE))
    if "counts" in options.tables:
        print(f"\nA plain step's counts + what clipping adds\n{overheads().to_string()}")
    for workload in options.models:
        is_slow = workload not in ("narrow", "MLP", "CNN") and DEVICE.type == "cpu"
        seconds = 3 * options.seconds if is_slow else options.seconds
        print(f"\n{workload}; ratios with 95% intervals", flush=True)
        if "plain" in options.tables:
            print(beside_rivals(workload, seconds, ["plain step", "stepwatch"]).to_string())
        if "rivals" in options.tables:
            print(beside_rivals(workload, seconds, list(RIVALS)).to_string())
        if "sizes" in options.tables and workload in SMALL:
            print(by_batch_size(workload, 2 * seconds if is_slow else seconds).to_string())


if __name__ == "__main__":
    main()
