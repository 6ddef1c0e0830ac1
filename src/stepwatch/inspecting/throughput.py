"""`ThroughputMeter`: samples per second in a running loop, with one wait per window."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from stepwatch._core import display
from stepwatch._core.arguments import check_count, check_function
from stepwatch._core.reports import Axes, DataFrame, frame_of
from stepwatch.inspecting.batches import SampleCounter, SizeOf, checked_size
from stepwatch.measuring.devices import Device, accelerators_in_use, checked_device, wait_for

FORMAT = 1
# If the batch at a `break` seems this much slower than the last few, the `break` was seen late.
LATE_BREAK_RATIO = 1.25
Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Window:
    """Some batches in a row."""

    batches: int  #: How many.
    samples: int  #: Their samples.
    seconds: float  #: Their time.
    waited: float  #: The part of that time that was spent waiting for them.


@dataclass(frozen=True)
class _WatchedLoader(Generic[Batch]):
    """What `watch` returns. A variable could keep a generator running after its loop has ended."""

    loader: Any
    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()

    def __len__(self) -> int:
        return len(self.loader)


@dataclass
class _Loop:
    """The latest batch of one loop over a watched loader."""

    requested_at: float = 0.0
    received_at: float = 0.0
    samples: int | None = None  # None once it has been counted


@dataclass
class _OpenWindow:
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class ThroughputMeter:
    """Count the samples per second of a loop that you keep running as it is.

    Loop over ``meter.watch(loader)``. Or put the loop inside ``with meter:``, and call ``update``
    after each batch. The clock stops between such loops, so one meter can cover many epochs.

    Args:
        warmup: The number of batches to leave out at first, with their time.
        window: The number of batches between two waits for the device.
        device: The device to wait for. By default, every accelerator in use.
        synchronize: A function that waits for queued work, in place of the device's own.

    Attributes:
        windows: The ``batches``, ``samples``, ``seconds`` and seconds ``waited`` of each finished
            window. Stopping the clock finishes one early.
        total_samples: Every sample so far, with those of the warm-up and from before a resume.
    """

    def __init__(
        self,
        *,
        warmup: int = 5,
        window: int = 50,
        device: Device = None,
        synchronize: Callable[[], object] | None = None,
    ) -> None:
        self._warmup, self._window = check_count(warmup, "warmup", 0), check_count(window, "window")
        if synchronize is not None:
            check_function(synchronize, "synchronize")
        self._device = None if device is None else checked_device(device)
        self._synchronize = synchronize
        self.windows: list[Window] = []
        self.total_samples = 0
        self._warmup_left = self._warmup
        self._start: float | None = None  # None while the clock is stopped
        self._batch_times: deque[float] = deque(maxlen=8)  # the latest batches' times in the loop
        self._loop: _Loop | None = None  # the one that started the clock, if a loop did
        self._open = _OpenWindow()
        self._longest_wait = 0.0  # for the device

    @property
    def samples_per_second(self) -> float | None:
        """All the finished windows' samples over all their time, or None before the first."""
        seconds = sum(window.seconds for window in self.windows)
        return sum(window.samples for window in self.windows) / seconds if seconds else None

    @property
    def waiting_share(self) -> float | None:
        """The share of that time in which the host waited for a batch. A GPU may have been busy."""
        seconds = sum(window.seconds for window in self.windows)
        return sum(window.waited for window in self.windows) / seconds if seconds else None

    def watch(
        self, loader: Iterable[Batch], samples: Callable[[Batch], int] | None = None
    ) -> Iterable[Batch]:
        """The loader, with each batch counted and the wait for it timed.

        Args:
            loader: Any iterable.
            samples: Gives the size of a batch. The default is its tensors' first dimension,
                checked against the loader's ``batch_size``. For a ``zip`` of ``DataLoader`` objects
                or a ``CombinedLoader``, it is the sum over the loaders.
        """
        return _WatchedLoader(
            loader, partial(self._batches_of, loader, samples or SampleCounter(loader))
        )

    def _batches_of(self, loader: Iterable[Batch], samples: SizeOf) -> Iterator[Batch]:
        if self._loop:  # It ended with `break`, but a progress bar or a variable still holds it.
            self._end_loop(self._loop)
        loop = _Loop()
        if self._start is None:
            self.__enter__()
            self._loop = loop
        try:
            loop.requested_at = time.perf_counter()
            for batch in loader:
                loop.received_at = time.perf_counter()
                loop.samples = checked_size(batch, samples, "watch(loader, samples=len)")
                yield batch
                if not self._warmup_left:
                    self._batch_times.append(time.perf_counter() - loop.received_at)
                self._count_batch(loop)
                loop.requested_at = time.perf_counter()
        finally:
            if loop is self._loop:
                self._end_loop(loop)
            elif self._start is not None:
                self._count_batch(loop)

    def _count_batch(self, loop: _Loop) -> None:
        count, loop.samples = loop.samples, None
        if count is not None:
            self.update(count, loop.received_at - loop.requested_at)

    def _end_loop(self, loop: _Loop) -> None:
        """End a loop that runs the clock. A `break` is seen only when the loop is let go."""
        self._loop = None
        slowest_batch = max(self._batch_times, default=0)
        is_late = time.perf_counter() - loop.received_at > LATE_BREAK_RATIO * slowest_batch
        if loop.samples is None or self._warmup_left or not is_late:
            self._count_batch(loop)
            self.__exit__()
            return
        # The last batch's time is mixed with whatever came after, so the rate does without both.
        self.total_samples, loop.samples = self.total_samples + loop.samples, None
        on_accelerator = any(each.type != "cpu" for each in accelerators_in_use(self._device))
        if on_accelerator or self._longest_wait > slowest_batch:
            self._open = _OpenWindow()  # Its queued work was not waited for.
        elif self._start is not None:
            self._open.seconds += max(loop.requested_at - self._start, 0)
        self._start = None
        self._finish_window()

    def update(self, samples: int, waited: float = 0.0) -> None:
        """Count a batch that has just been trained on. Under accumulation, count each part.

        Args:
            samples: The size of the batch.
            waited: The seconds spent waiting for it, which go into ``waiting_share``.
        """
        samples = check_count(samples, "samples", 0)
        if self._start is None:
            raise RuntimeError("The meter's clock is not running. Put the loop in `with meter:`.")
        self.total_samples += samples
        if self._warmup_left:
            self._warmup_left -= 1
            if not self._warmup_left:
                self._start, self._open.seconds = self._wait_and_read_clock(), 0.0
            return
        self._open.batches += 1
        self._open.samples += samples
        self._open.waited += waited
        if self._open.batches == self._window:
            self._add_elapsed_time()
            self._finish_window()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time of this block, such as validation in the middle of an epoch."""
        if self._start is None:
            yield
            return
        self._add_elapsed_time()
        self._start = None
        try:
            yield
        finally:
            self._start = self._wait_and_read_clock()

    def __enter__(self) -> Self:
        if self._loop and self._loop.samples is not None:
            self._end_loop(self._loop)
        if self._start is not None:
            raise RuntimeError("The meter's clock is running already. Use one `with meter:`.")
        self._start = self._wait_and_read_clock()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._add_elapsed_time()
            self._finish_window()
        finally:
            self._start = None

    def state_dict(self) -> dict[str, int]:
        """The running total, and a ``format`` number, now 1. Rates belong to one run."""
        return {"format": FORMAT, "total_samples": self.total_samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry the total on, from what ``state_dict`` returned. It never enters a rate."""
        if state.get("format") != FORMAT:
            raise ValueError(
                f"This state has format {state.get('format')!r}, and we can read {FORMAT}. "
                "Pass what state_dict() returned, or upgrade stepwatch."
            )
        self.total_samples = check_count(state.get("total_samples"), "total_samples", 0)

    def to_frame(self) -> DataFrame:
        """One row per window, with its ``samples_per_second`` too."""
        frame = frame_of(Window, self.windows)
        return frame.assign(samples_per_second=frame["samples"] / frame["seconds"])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each window's rate over the time that was counted."""
        from stepwatch._core import style

        if not self.windows:
            raise ValueError(f"There is nothing to draw. {self}")
        frame, ax = self.to_frame(), ax or style.new_axes(2.6)
        ax.stairs(frame["samples_per_second"], [0, *frame["seconds"].cumsum()], baseline=None)
        ax.set(xlabel="time counted (s)", ylabel="samples per second", ylim=(0, None))
        return ax

    def __repr__(self) -> str:
        if (rate := self.samples_per_second) is None:
            return f"No window has finished yet. The first {self._warmup} batches are warm-up."
        share = self.waiting_share
        waiting = f", {share:.0%} of the time waiting for data" if share else ""
        batches = sum(window.batches for window in self.windows)
        return f"{display.significant(rate)} samples/s over {batches:,} batches{waiting}"

    def _wait_and_read_clock(self) -> float:
        before = time.perf_counter()
        if self._synchronize:
            self._synchronize()
        else:
            wait_for(accelerators_in_use(self._device))
        now = time.perf_counter()
        self._longest_wait = max(self._longest_wait, now - before)
        return now

    def _add_elapsed_time(self) -> None:
        if self._start is not None:
            now = self._wait_and_read_clock()
            self._open.seconds += now - self._start
            self._start = now

    def _finish_window(self) -> None:
        # Time with no batch in it, such as the shutdown of workers, joins the next window.
        if self._open.batches:
            self.windows.append(Window(**vars(self._open)))
            self._open = _OpenWindow()
