"""One task of a job: train the photo classifier with Lightning, and save what was measured."""

import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from stepwatch._core.arguments import check_count, check_positive
from stepwatch._core.packages import require
from stepwatch.inspecting.loaders import affinity
from stepwatch.lightning import ThroughputLogger
from stepwatch.measuring.machine import describe_machine, usable_cores
from stepwatch.teaching import photos
from stepwatch.teaching.cluster import results

WARM_UP = 4
CHOICES = {
    "algorithm": ("train", "no_op"),
    "data": ("disk", "memory"),
    "device": ("auto", "cpu", "cuda"),
    "logger": ("csv", "wandb"),
}


class Train(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = photos.classifier()

    def training_step(self, batch: list[Tensor]) -> Tensor | None:
        images, labels = batch
        if images.dtype == torch.uint8:  # from memory, and so not yet augmented
            images = photos.rotated(images / 255)
        return F.cross_entropy(self.model(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


class NoOp(Train):
    """The same loop, loader and copy to the device, with no training."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: list[Tensor]) -> None:
        return None


class Stopwatch(lightning.Callback):
    """Trains for so many seconds after the warm-up, together with the job's other tasks."""

    def __init__(self, seconds: float, warmup: int, result: Path) -> None:
        self._seconds, self._left, self._result = seconds, warmup, result
        self._end = float("inf")

    def on_train_start(self, *_: Any) -> None:
        tasks = results.update(self._result, ready=True)["tasks"]
        while sum(map(_is_ready, self._result.parent.glob(results.NAME))) < tasks:
            time.sleep(0.02)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop = time.perf_counter() > self._end
        self._left -= 1
        if not self._left:
            self._end = time.perf_counter() + self._seconds


def train(settings: SimpleNamespace, device: torch.device, result: Path) -> dict[str, float]:
    torch.manual_seed(0)
    training, held_out = photos.on_disk()
    dataset = training if settings.data == "disk" else TensorDataset(*training.in_memory())
    loader: DataLoader[Any] = DataLoader(
        dataset,
        settings.batch_size,
        shuffle=True,
        num_workers=settings.workers,
        persistent_workers=settings.workers > 0,
        pin_memory=device.type == "cuda",
    )
    module = Train() if settings.algorithm == "train" else NoOp()
    warmup = WARM_UP + 2 * settings.workers  # with the batches that were fetched ahead
    throughput = ThroughputLogger(window=20, warmup=warmup)
    lightning.Trainer(
        accelerator=device.type,
        devices=1,
        # Under Slurm, Lightning would take a job's packed tasks for the ranks of one DDP run.
        plugins=[LightningEnvironment()],
        callbacks=[throughput, Stopwatch(settings.seconds, warmup, result)],
        logger=_logger(settings, result),
        max_epochs=-1,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, loader)

    metrics = results.over_windows(throughput.history)
    if settings.algorithm == "train":
        images, labels = held_out.in_memory()
        metrics["held_out_loss"] = F.cross_entropy(module.cpu().model(images / 255), labels).item()
    return metrics


def main(result: Path) -> None:
    saved = results.read(result)
    settings = SimpleNamespace(**saved["settings"])
    wants_gpu = settings.device == "cuda" or (
        settings.device == "auto" and torch.cuda.is_available()
    )
    device = torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")
    results.update(result, machine=_machine(device))
    _check(settings)
    # Without task affinity, Slurm lets a job see cores that it was not given.
    share = int(os.environ.get("SLURM_CPUS_PER_TASK", max(1, usable_cores() // saved["tasks"])))
    if settings.cores and settings.cores > (most := min(share, usable_cores())):
        raise ValueError(f"cores={settings.cores} was asked for, and this task has only {most}.")
    torch.set_num_threads(min(torch.get_num_threads(), share))
    cpus = affinity.own_cpus()
    if settings.cores and cpus is None and settings.cores != share:
        raise ValueError("This system cannot pin a process to some cores. Leave cores=null.")
    first = saved["task"] * share if cpus and len(cpus) >= saved["tasks"] * share else 0
    with affinity.only_on(
        cpus[first : first + settings.cores] if cpus and settings.cores else None
    ):
        results.update(result, machine=_machine(device))
        metrics = train(settings, device, result)
    results.update(result, metrics=metrics, status="ok", reason="")


def _check(settings: SimpleNamespace) -> None:
    for name, choices in CHOICES.items():
        if (value := getattr(settings, name)) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    check_count(settings.batch_size, "batch_size")
    check_count(settings.workers, "workers", 0)
    check_count(1 if settings.cores is None else settings.cores, "cores")
    check_positive(settings.seconds, "seconds")
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device=cuda, but this job has no GPU. On Slurm, set hydra.launcher.gres.")


def _machine(device: torch.device) -> dict[str, Any]:
    machine = describe_machine(device)
    return asdict(machine) | {"hardware": machine.hardware}


def _logger(settings: SimpleNamespace, result: Path) -> Logger:
    logger: Logger = CSVLogger(result.parent, name="", version=result.stem.replace("result", "csv"))
    if settings.logger == "wandb":
        require("logger=wandb", "wandb")
        logger = WandbLogger(project="measure-twice", save_dir=result.parent)
    logger.log_hyperparams(vars(settings))
    return logger


def _is_ready(path: Path) -> bool:
    other = results.read(path)
    if other["status"] not in ("ok", "unfinished"):
        raise RuntimeError("Another task of this job failed, so this one would have run alone.")
    return bool(other.get("ready"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
