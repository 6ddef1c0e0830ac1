"""What a watcher cannot see by itself: the loader alone, the step alone, and its host syncs."""

import contextlib
import io
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import torch

from stepwatch._core.display import format_seconds
from stepwatch._core.progress import Progress
from stepwatch._torch.profiler import running_profiler
from stepwatch.inspecting.batches import SampleCounter, bytes_in, copy_of
from stepwatch.inspecting.loaders.feed import Feed
from stepwatch.inspecting.syncs import Syncs, find_syncs
from stepwatch.inspecting.traces.result import Trace
from stepwatch.measuring.devices import accelerators_in_use, wait_for
from stepwatch.profiler.collect.watcher import Watcher
from stepwatch.profiler.record import Record

# Each phase's share of the time that the first step leaves. The rest is for the profile.
WARM_UP, LOADER, BOTH, STEP, ANOMALY = 0.04, 0.12, 0.45, 0.15, 0.08
LONG_WAIT = 0.5
HELD = 32  # batches kept for the step alone, so that it meets the same mix of sizes
ONE_SHOT_BATCHES = 4  # that the loader alone may use up, if it cannot start again
MOST_BATCHES = 10_000
BLOCK_SECONDS, BLOCK_BYTES, BLOCK_STEPS = 0.2, 2**28, 64
PROFILE_SECONDS, PROFILE_STEPS = 0.3, 5
# What a profiled step costs in plain ones, with the reading of its events.
PROFILE_COST = 2
OUT_OF_SCHEDULE = "The scheduler ran out of steps, so whatever follows it in the step was skipped."


@dataclass
class Evidence:
    """Times are mean seconds per batch, and None where there was no batch or no time for them."""

    record: Record  # of loader and step together
    startup: float = 0.0
    workers: int = 0
    restarts: bool = False  # whether an epoch began again while we timed
    # For each batch of loader and step together: its samples, the wait for it, and its whole time.
    batches: list[tuple[int | None, float, float]] = field(default_factory=list)
    loader: float | None = None
    both: float | None = None
    waited: float | None = None
    doubtful: float = 0.0  # the most that a long first wait would add, if it comes again
    step: float = math.nan
    without_anomaly: float | None = None
    trace: Trace | None = None
    syncs: Syncs | None = None
    steps: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    notices: list[str] = field(default_factory=list)


class Experiments:
    def __init__(
        self,
        step: Callable[[Any], object],
        loader: Iterable[Any],
        device: torch.device | None,
        seconds: float,
    ) -> None:
        self._step, self._feed, self._device = step, Feed(loader), device
        self._start, self._seconds = time.perf_counter(), seconds
        self._progress = Progress(seconds)
        self._size_of = SampleCounter(loader)
        self._held: list[Any] = []
        self._held_bytes = 0
        self._copying = 0.0  # seconds for each batch
        self._watcher = Watcher("The loop", profile=False)
        self._found = Evidence(self._watcher.record, workers=self._feed.workers)

    def run(self) -> Evidence:
        self._watcher.is_timing = False
        self._watcher.start(sys._getframe(), marks_steps=False)
        try:
            with contextlib.closing(self._progress), contextlib.closing(self._feed):
                self._run(self._found)
        finally:
            self._watcher.stop()
        self._found.trace = self._watcher.probes.profile.trace if self._watcher.probes else None
        return self._found

    def _run(self, found: Evidence) -> None:
        batch, found.startup = self._feed.first()
        self._size_of(batch)
        start = time.perf_counter()
        self._hold(batch)
        self._copying = time.perf_counter() - start
        found.step = self._timed([batch])
        found.device = next(iter(accelerators_in_use(self._device)), found.device)
        self._watcher.device = found.device
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self._experiment(found, max(self._left(), 0))
        if lines := printed.getvalue().count("\n"):
            found.notices.append(f"After its first call, the step printed {lines:,} hidden lines.")

    def _experiment(self, found: Evidence, budget: float) -> None:
        if found.step < budget / 5:
            found.step = self._step_alone(WARM_UP * budget, "warming up")
        self._loader_alone(LOADER * budget)
        self._both(BOTH * budget)
        self._feed.close()  # Its workers would compete with the step for the cores.
        if self._left() > found.step or not found.both:
            found.step = self._step_alone(STEP * budget, "the step alone")
        else:  # The first call may have been slow for reasons of its own.
            found.step = min(found.step, found.both - (found.waited or 0))
        is_anomalous = torch.is_anomaly_enabled()
        with torch.autograd.set_detect_anomaly(False):
            if is_anomalous and self._left() > found.step:
                seconds = self._step_alone(ANOMALY * budget, "without anomaly mode")
                found.without_anomaly = None if torch.is_anomaly_enabled() else seconds
            if self._left() > (1 + PROFILE_COST) * found.step:
                [batch] = self._copies(1)
                found.syncs = find_syncs(lambda: self._train(batch), device=found.device)
            if running_profiler():
                found.notices.append("No profile was taken, since another profiler is running.")
            elif found.syncs is None:
                needed = self._seconds - budget + 20 * (found.both or found.step)
                enough = math.ceil(max(needed, 2 * self._seconds))
                found.notices.append(f"No time was left for a profile. Pass seconds={enough}.")
            elif found.device.type not in ("cpu", "cuda"):
                found.notices.append("No profile was taken, since it cannot see this device.")
            else:
                self._profile()

    def _loader_alone(self, seconds: float) -> None:
        one_shot = isinstance(self._feed.loader, Iterator)
        most = ONE_SHOT_BATCHES if one_shot else MOST_BATCHES
        end = time.perf_counter() + seconds
        # The workers filled their queues during the warm-up.
        for _ in islice(self._feed, 0 if one_shot else self._feed.prefetched):
            if time.perf_counter() > end:
                return
        waits, burst = [], max(self._feed.workers, 1)
        for _, waited, is_first in self._waiting("the loader alone"):
            waits.append((waited, is_first))
            late = time.perf_counter() - end
            if len(waits) >= most or (late > 0 and len(waits) % burst == 0) or late > seconds:
                break
        if waits and not (one_shot and self._feed.workers):
            self._found.loader = self._mean(waits)

    def _both(self, seconds: float) -> None:
        found, watcher, burst = self._found, self._watcher, max(self._feed.workers, 1)
        self._wait()
        watcher.step()
        watcher.is_timing, batches, waits = True, found.batches, []
        start = time.perf_counter()
        for batch, waited, is_first in self._waiting("the loop") if self._left() > 0 else ():
            with watcher.aside():
                samples = self._size_of(batch)  # The step may take the batch apart.
                self._hold(batch)
            before = time.perf_counter()
            self._train(batch)
            batches.append((samples, waited, waited + time.perf_counter() - before))
            waits.append((waited, is_first))
            watcher.step()
            # A GPU's queue lets the host run far ahead, so the steps' own time counts too.
            late = max(time.perf_counter() - start, len(waits) * found.step) - seconds
            is_over = (late > 0 and len(waits) % burst == 0) or late > seconds / 2
            if is_over or (OUT_OF_SCHEDULE in found.notices and len(waits) > HELD):
                break
        watcher.is_timing, ended = False, time.perf_counter()
        if not batches:
            return
        self._wait()
        samples, waited, seconds = batches[-1]
        batches[-1] = samples, waited, seconds + (queued := time.perf_counter() - ended)
        found.record.seconds += queued
        found.waited, found.restarts = self._mean(waits), self._feed.epochs > 1
        found.both = found.waited + fmean(seconds - waited for _, waited, seconds in batches)
        # With no workers to start, a long first wait may be the first of many, as for a shard.
        if not found.workers and found.startup > max(LONG_WAIT, 4 * max(waits)[0]):
            found.doubtful = found.startup / len(waits)
            found.notices.append(
                f"The first batch took {format_seconds(found.startup)}, and none of the next "
                f"{len(waits):,} did. If such waits come again, raise seconds until one is seen."
            )

    def _mean(self, waits: list[tuple[float, bool]]) -> float:
        """An epoch's first wait counts once for each epoch, wherever our timing began and ended."""
        firsts, rest = (
            [wait for wait, is_first in waits if is_first == it] for it in (True, False)
        )
        if not firsts or not rest:
            return fmean(firsts or rest)
        return fmean(rest) + (fmean(firsts) - fmean(rest)) / self._feed.epoch_length

    def _step_alone(self, seconds: float, phase: str) -> float:
        end, count, spent, each = time.perf_counter() + seconds, 0, 0.0, self._found.step
        while not count or time.perf_counter() + each < end:
            self._progress.update(time.perf_counter() - self._start, phase)
            steps = self._steps_in(min(BLOCK_SECONDS, seconds), each, BLOCK_STEPS)
            spent += self._timed(self._copies(steps))
            count += steps
            each = spent / count
        return each

    def _profile(self) -> None:
        assert self._watcher.probes is not None
        profile = self._watcher.probes.profile
        seconds = min(PROFILE_SECONDS, self._left() / PROFILE_COST)
        for batch in self._copies(self._steps_in(seconds, self._found.step, PROFILE_STEPS)):
            profile.begin_step()
            self._train(batch)
        profile.close()

    def _waiting(self, phase: str) -> Iterator[tuple[Any, float, bool]]:
        """Each batch, the wait for it, and whether it began an epoch."""
        asked, epochs = time.perf_counter(), self._feed.epochs
        for batch in self._feed:
            now = time.perf_counter()
            self._progress.update(now - self._start, phase)
            yield batch, now - asked, self._feed.epochs > epochs
            asked, epochs = time.perf_counter(), self._feed.epochs

    def _hold(self, batch: Any) -> None:
        if len(self._held) < HELD and self._held_bytes < BLOCK_BYTES:
            self._held.append(copy_of(batch))
            self._held_bytes += bytes_in(batch)

    def _steps_in(self, seconds: float, each: float, most: int) -> int:
        fit = BLOCK_BYTES // max(self._held_bytes // len(self._held), 1)
        return max(1, min(most, fit, int(seconds / max(each + self._copying, 1e-9))))

    def _copies(self, count: int) -> list[Any]:
        """A step may change its batch, so it never gets the same one twice."""
        first = self._found.steps % len(self._held)
        return [copy_of(batch) for batch in islice(cycle(self._held), first, first + count)]

    def _timed(self, batches: list[Any]) -> float:
        self._wait()
        start = time.perf_counter()
        for batch in batches:
            self._train(batch)
        self._wait()
        return time.perf_counter() - start

    def _train(self, batch: Any) -> None:
        self._found.steps += 1
        try:
            self._step(batch)
        except ValueError as error:  # OneCycleLR's, since we take more steps than it expects
            if not str(error).startswith("Tried to step"):
                raise
            self._found.notices += [OUT_OF_SCHEDULE] * (OUT_OF_SCHEDULE not in self._found.notices)

    def _wait(self) -> None:
        wait_for(accelerators_in_use(self._device))

    def _left(self) -> float:
        return self._start + self._seconds - time.perf_counter()
