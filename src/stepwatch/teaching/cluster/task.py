"""One task of a job: train on its own cores for a set time, and save what was measured."""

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
from torch import Tensor
from torch.utils.data import TensorDataset

from stepwatch._core.arguments import check_count, check_positive
from stepwatch._core.packages import require
from stepwatch.inspecting.loaders import affinity
from stepwatch.lightning import ThroughputLogger
from stepwatch.measuring.machine import describe_machine, usable_cores
from stepwatch.teaching import photos
from stepwatch.teaching.cluster import results
from stepwatch.teaching.cluster.script.model import Classifier, fit

WARM_UP = 4
CHOICES = {
    "algorithm": ("train", "no_op"),
    "data": ("disk", "memory"),
    "device": ("auto", "cpu", "cuda"),
    "logger": ("csv", "wandb"),
}


class InMemoryClassifier(Classifier):
    """Augments whole batches on the device, since the photos in memory are plain bytes."""

    def training_step(self, batch: list[Tensor]) -> Tensor | None:
        images, labels = batch
        return super().training_step([photos.rotated(images / 255), labels])


class TimeLimit(lightning.Callback):
    """Starts together with the job's other tasks, and stops `seconds` after the warm-up."""

    def __init__(self, seconds: float, warmup: int, result: Path) -> None:
        self._seconds, self._warmup_left, self._result = seconds, warmup, result
        self._end = float("inf")

    def on_train_start(self, *_: Any) -> None:
        tasks = results.update(self._result, ready=True)["tasks"]
        while sum(map(_is_ready, self._result.parent.glob(results.FILE_PATTERN))) < tasks:
            time.sleep(0.02)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop = time.perf_counter() > self._end
        self._warmup_left -= 1
        if self._warmup_left == 0:
            self._end = time.perf_counter() + self._seconds


def train(settings: SimpleNamespace, device: str, result: Path) -> dict[str, float]:
    """Train the sweep script's model, and return the metrics of the whole run."""
    torch.manual_seed(0)
    training, held_out = photos.on_disk()
    no_op, on_disk = settings.algorithm == "no_op", settings.data == "disk"
    module = Classifier(no_op) if on_disk or no_op else InMemoryClassifier()
    dataset = training if on_disk else TensorDataset(*training.in_memory())
    warmup = WARM_UP + 2 * settings.workers  # with the batches that were fetched ahead
    throughput = ThroughputLogger(window=20, warmup=warmup)
    callbacks = [throughput, TimeLimit(settings.seconds, warmup, result)]
    logger = _logger(settings, result)
    config = SimpleNamespace(**vars(settings) | {"device": device})
    fit(module, dataset, config, callbacks=callbacks, logger=logger, max_epochs=-1)

    metrics = results.over_windows(throughput.history)
    if not no_op:
        images, labels = held_out.in_memory()
        metrics["held_out_loss"] = F.cross_entropy(module.cpu().model(images / 255), labels).item()
    return metrics


def main(result: Path) -> None:
    saved = results.read(result)
    settings = SimpleNamespace(**saved["settings"])
    device = "cuda" if settings.device in ("auto", "cuda") and torch.cuda.is_available() else "cpu"
    _save_machine(result, device)  # so that a task which fails still names its hardware
    _check(settings)
    # Without task affinity, Slurm lets a job see cores that it was not given.
    share = int(os.environ.get("SLURM_CPUS_PER_TASK", max(1, usable_cores() // saved["tasks"])))
    torch.set_num_threads(min(torch.get_num_threads(), share))
    with affinity.only_on(_cpus_to_pin(settings.cores, share, saved["task"], saved["tasks"])):
        _save_machine(result, device)
        metrics = train(settings, device, result)
    results.update(result, metrics=metrics, status="ok", reason="")


def _cpus_to_pin(cores: int | None, share: int, task: int, tasks: int) -> list[int] | None:
    """Return `cores` CPUs from this task's share of the job's, or None to leave it unpinned."""
    if cores is None:
        return None
    if cores > (most := min(share, usable_cores())):
        raise ValueError(f"cores={cores} was asked for, and this task has only {most}.")
    cpus = affinity.own_cpus()
    if cpus is None:
        if cores != share:
            raise ValueError("This system cannot pin a process to some cores. Leave cores=null.")
        return None
    # A task that sees fewer CPUs than the whole job's has been confined to its own by Slurm.
    first = task * share if len(cpus) >= tasks * share else 0
    return cpus[first : first + cores]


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


def _save_machine(result: Path, device: str) -> None:
    machine = describe_machine(torch.device(device))
    results.update(result, machine=asdict(machine) | {"hardware": machine.hardware})


def _logger(settings: SimpleNamespace, result: Path) -> Logger:
    logger: Logger = CSVLogger(result.parent, name="", version=result.stem.replace("result", "csv"))
    if settings.logger == "wandb":
        require("logger=wandb", "wandb")
        logger = WandbLogger(project="measure-twice", save_dir=result.parent)
    logger.log_hyperparams(vars(settings))
    return logger


def _is_ready(path: Path) -> bool:
    """Return whether the task with this result file is ready to train. Raise if it has failed."""
    other = results.read(path)
    if other["status"] not in ("ok", "unfinished"):
        raise RuntimeError("Another task of this job failed, so this one would have run alone.")
    return bool(other.get("ready"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
