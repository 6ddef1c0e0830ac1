"""A Lightning callback that logs throughput, the wait for data, utilisation and memory."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import fmean
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from stepwatch._core.arguments import check_count
from stepwatch._core.packages import require
from stepwatch.inspecting.batches import SizeOf, checked_size, counter_of_nested
from stepwatch.inspecting.monitor import ResourceMonitor, cores_of, mean_of, peak_of
from stepwatch.inspecting.throughput import FORMAT, ThroughputMeter, Window

# Lightning has two names, and a Trainer takes only callbacks from its own.
_USES_PYTORCH_LIGHTNING = "lightning.pytorch" not in sys.modules and (
    sys.modules.get("pytorch_lightning")
    or (not find_spec("lightning") and find_spec("pytorch_lightning"))
)
if not TYPE_CHECKING and _USES_PYTORCH_LIGHTNING:
    from pytorch_lightning import Callback, Trainer
    from pytorch_lightning.utilities import CombinedLoader
else:
    require("stepwatch.lightning", "lightning")
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.utilities import CombinedLoader

__all__ = ["ThroughputLogger"]

FETCH_ACTION = "train_dataloader_next"  # what Lightning calls the wait for a batch, to its profiler
MONITOR_SECONDS = 1.0
AVERAGED_OVER_RANKS = ("cpu_cores", "gpu_utilisation")  # Other figures are the ranks' largest.


class ThroughputLogger(Callback):
    """Log a training run's speed to each of the Trainer's loggers, once for each window.

    Validation and the time between epochs are left out of ``samples_per_second``, and logged
    beside it. Each ``fit``, resumed or not, warms up afresh. With several ranks, add it on all.

    Args:
        window: The number of batches between two waits for the device. Under gradient
            accumulation, each part is a batch.
        warmup: The number of batches to leave out at first.
        samples: Gives the size of a batch. The default is its tensors' first dimension, and
            with several loaders, the sum over them.

    Attributes:
        history: The metrics of each window of the last ``fit``, with no ``throughput/`` in front.
    """

    def __init__(
        self, *, window: int = 50, warmup: int = 5, samples: Callable[[Any], int] | None = None
    ) -> None:
        self._window, self._warmup = check_count(window, "window"), check_count(warmup, "warmup", 0)
        if samples is not None and not callable(samples):
            raise TypeError("samples must be a function of a batch, such as `lambda b: len(b[0])`.")
        self._samples = samples
        self.history: list[dict[str, float]] = []
        self._total = 0
        self._fit: _Fit | None = None

    def state_dict(self) -> dict[str, Any]:
        total = self._total
        if fit := self._fit:  # In the middle of a window, the other ranks are taken to match ours.
            total += fit.ranks * (fit.meter.total_samples - fit.reported_samples)
        return {"format": FORMAT, "total_samples": total}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        meter = ThroughputMeter()
        meter.load_state_dict(state_dict)
        self._total = meter.total_samples

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.history = []
        self._overall_samples = self._overall_seconds = 0.0  # of all windows, with their pauses
        self._fit = _Fit(trainer, self._window, self._warmup, self._samples)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        if self._fit:
            self._fit.begin_batch(batch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._fit:
            self._fit.end_batch()
            self._report(trainer, self._fit)

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._fit:
            self._fit.begin_epoch()

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._fit:
            self._fit.pause()

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if fit := self._fit:
            fit.close()
            self._report(trainer, fit)
            self._total, self._fit = self.state_dict()["total_samples"], None

    def on_exception(self, *_: Any) -> None:
        if fit := self._fit:
            self._total, self._fit = self.state_dict()["total_samples"], None
            # The device may be what failed, and the first error is the one to show.
            with contextlib.suppress(RuntimeError):
                fit.close()

    def _report(self, trainer: Trainer, fit: "_Fit") -> None:
        """Log the window that has just finished, if one has."""
        if len(fit.meter.windows) == len(self.history):
            return
        own = fit.figures_of(fit.meter.windows[-1])
        rows = [list(own.values())]
        if fit.ranks > 1:
            row = torch.tensor(rows[0], dtype=torch.float64, device=trainer.strategy.root_device)
            rows = trainer.strategy.all_gather(row).tolist()
        by_rank = dict(zip(own, zip(*rows, strict=True), strict=True))
        self._total += round(sum(by_rank.pop("new_samples")))
        # The slowest rank sets the pace, and one that waits for data holds up the rest.
        samples, seconds = sum(by_rank.pop("samples")), max(by_rank.pop("seconds"))
        self._overall_samples += samples
        self._overall_seconds += seconds + max(by_rank["paused_seconds"])
        metrics = {
            "samples_per_second": samples / seconds,
            "total_samples": float(self._total),
            "seconds": seconds,
            "overall_samples_per_second": self._overall_samples / self._overall_seconds,
        }
        for name, values in by_rank.items():
            if known := [value for value in values if not math.isnan(value)]:
                metrics[name] = fmean(known) if name in AVERAGED_OVER_RANKS else max(known)
        self.history.append(metrics)
        if trainer.is_global_zero:
            step = trainer.fit_loop.epoch_loop._batches_that_stepped  # as self.log does
            for logger in trainer.loggers:
                logger.log_metrics({f"throughput/{k}": v for k, v in metrics.items()}, step)


class _Fit:
    """One rank's instruments, for the length of one fit."""

    def __init__(self, trainer: Any, window: int, warmup: int, samples: SizeOf | None) -> None:
        device, self.ranks = trainer.strategy.root_device, trainer.world_size
        self._trainer, self._samples, self._warmup_left = trainer, samples, warmup
        self._loaders: Any = None
        self._waited = self._paused_seconds = self._fetch_began = 0.0
        self.reported_samples = 0
        self._epoch_began: float | None = None  # until its first batch has come
        self._pause: contextlib.ExitStack | None = None
        self._monitor = ResourceMonitor(interval=MONITOR_SECONDS, device=device)
        self.meter = ThroughputMeter(warmup=warmup, window=window, device=device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._monitor)
            stack.enter_context(self.meter)
            # No hook brackets the fetch alone: logging and checkpoints come between batches too.
            _wrap(stack, trainer.profiler, "start", self._action_starts)
            _wrap(stack, trainer.profiler, "stop", self._action_stops)
            # Validation starts its loader before its first hook, and saves after its last.
            _wrap(stack, trainer.fit_loop.epoch_loop.val_loop, "run", self._validating)
            self._stack = stack.pop_all()

    def begin_epoch(self) -> None:
        self.resume()
        self._epoch_began = time.perf_counter()

    def begin_batch(self, batch: Any) -> None:
        if self._trainer.train_dataloader is not self._loaders:  # Reloaded, maybe in other sizes.
            self._loaders = self._trainer.train_dataloader
            # Lightning decides which lists and dicts hold loaders, and which are loaders.
            flattened = CombinedLoader(self._loaders).flattened
            self._size_of = self._samples or counter_of_nested(self._loaders, flattened)
        # Counted now, since the step may take the batch apart.
        self._batch_size = checked_size(batch, self._size_of, "ThroughputLogger(samples=len)")
        if self._epoch_began is not None:  # Starting the loader is a wait for data too.
            self._waited, self._epoch_began = time.perf_counter() - self._epoch_began, None

    def end_batch(self) -> None:
        self.meter.update(self._batch_size, self._waited)
        self._waited = 0.0
        self._warmup_left -= 1
        if self._warmup_left == 0:  # Drop the warm-up's readings.
            del self._monitor.readings[: self._monitor._take_reading()]

    def pause(self) -> None:
        if self._pause is None:
            self._pause = contextlib.ExitStack()
            self._pause.enter_context(self.meter.paused())
            self._readings_before_pause = self._monitor._take_reading()
            self._pause_began = time.perf_counter()

    def resume(self) -> None:
        if self._pause is not None:
            pause, self._pause = self._pause, None
            pause.close()  # This waits for what the pause queued, so it comes first.
            if self._warmup_left <= 0:
                self._paused_seconds += time.perf_counter() - self._pause_began
            self._monitor._take_reading()
            del self._monitor.readings[self._readings_before_pause :]

    def close(self) -> None:
        with self._stack:
            self.resume()

    def figures_of(self, window: Window) -> dict[str, float]:
        """This rank's figures for a window. One with no reading is NaN, to keep its place."""
        readings = self._monitor.readings[:]
        del self._monitor.readings[: len(readings)]  # The monitor's thread may have added one.
        new_samples = self.meter.total_samples - self.reported_samples  # with the warm-up's
        self.reported_samples += new_samples
        paused, self._paused_seconds = self._paused_seconds, 0.0
        memory, gpu_memory = (peak_of(readings, name) for name in ("memory", "gpu_memory"))
        figures = {
            "new_samples": new_samples,
            "samples": window.samples,
            "seconds": window.seconds,
            "paused_seconds": paused,
            "waiting_share": window.waited / window.seconds,
            "cpu_cores": cores_of(readings),
            "memory_gib": memory and memory / 2**30,
            "gpu_utilisation": mean_of(readings, "gpu_utilisation"),
            "gpu_memory_gib": gpu_memory and gpu_memory / 2**30,
        }
        return {name: math.nan if value is None else value for name, value in figures.items()}

    def _action_starts(self, original: Callable[[str], None], action_name: str) -> None:
        original(action_name)
        if action_name.endswith(FETCH_ACTION):
            self._fetch_began = time.perf_counter()

    def _action_stops(self, original: Callable[[str], None], action_name: str) -> None:
        original(action_name)
        if action_name.endswith(FETCH_ACTION):
            self._waited += time.perf_counter() - self._fetch_began

    def _validating(self, original: Callable[[], Any]) -> Any:
        self.pause()
        try:
            return original()
        finally:
            if self._epoch_began is None:
                self.resume()
            else:  # A resumed epoch can begin with validation.
                self.begin_epoch()


def _wrap(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a method's calls through `wrapper(original, *arguments)`, until `undo` closes."""
    undo.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))
