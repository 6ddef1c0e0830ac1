"""Timing one block of calls, with a wait for the device at both ends."""

import contextlib
import math
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from stepwatch._torch.settings import SavedSettings
from stepwatch.measuring.devices import accelerators_in_use, checked_device, wait_for
from stepwatch.measuring.options import Options

# A block checks for an overrun after each chunk of calls. One of up to this many calls checks after
# each, since they take 30 µs or more. A larger one has chunks, which cost a call a few nanoseconds.
CHECKS_PER_BLOCK = 64
MAX_CALLS_PER_CHUNK = 16

Context = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class TimedFunction:
    """A function under measurement, and what has been measured so far. Times are per call."""

    name: str | None
    fn: Callable[[], object]
    context: Context = contextlib.nullcontext
    first_call: float = math.nan
    calls_per_block: int = 1
    total_calls: int = 0
    samples: list[float] = field(default_factory=list)
    device_samples: list[float] = field(default_factory=list)
    peak_memory: int | None = None
    time_before_slowdown: float | None = None
    changed_settings: dict[str, None] = field(default_factory=dict)  # an ordered set


class Clock:
    """Times calls in this process, together with the work that they queue on `devices`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        named = options.device
        self.devices = accelerators_in_use() if named is None else [checked_device(named)]
        self._event_device: torch.device | None = None
        self._settings = SavedSettings()

    def wait(self) -> None:
        """Return once the queued work is done."""
        if self._options.synchronize:
            self._options.synchronize()
        else:
            wait_for(self.devices)

    def time_first_call(self, function: TimedFunction) -> float:
        """Time one call, and from now on also wait for any device that it was the first to use."""
        with self.running(function):
            self.wait()
            start = now()
            function.fn()
            self.wait()
            end = now()
            if self._options.device is None and accelerators_in_use() != self.devices:
                self.devices = accelerators_in_use()
                self.wait()
                end = now()
        return end - start

    def use_cuda_events(self) -> None:
        """Time each later block with CUDA events as well."""
        gpus = [device for device in self.devices if device.type == "cuda"]
        if len(gpus) != 1:
            raise ValueError(
                f"device_time=True reads CUDA events on one GPU, and {len(gpus)} are in use here. "
                "Name the GPU with device=, or leave device_time out: the usual result already "
                "includes the wait for the device."
            )
        self._event_device = gpus[0]

    def time_block(
        self, function: TimedFunction, limit: float, may_stop_early: bool
    ) -> tuple[float, float, bool]:
        """Return a block's seconds, its seconds by CUDA events (or 0), and whether it overran.

        A block overruns if it has taken `limit` seconds, and the rest would take as long again.
        """
        fn, gpu, calls = function.fn, self._event_device, function.calls_per_block
        chunk_size = min(MAX_CALLS_PER_CHUNK, math.ceil(calls / CHECKS_PER_BLOCK))
        full_chunks, remainder = divmod(calls, chunk_size)
        chunks = [range(chunk_size)] * full_chunks + [range(remainder)]
        read_clock, has_overrun = time.perf_counter, False
        with self.running(function):
            if gpu:
                stream = torch.cuda.current_stream(gpu)
                start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.wait()
            start = read_clock()
            if gpu:
                start_event.record(stream)
            deadline, previous = start + limit, start
            for number, chunk in enumerate(chunks, 1):
                for _ in chunk:
                    fn()
                if (current := read_clock()) > deadline:
                    # One long pause says nothing of the calls to come, so the next chunk decides.
                    seconds_left = (current - previous) * (full_chunks - number)
                    if previous > deadline and seconds_left > limit:
                        has_overrun = True
                        if may_stop_early:
                            break
                    previous = current
            if gpu:
                end_event.record(stream)
            self.wait()
            seconds = read_clock() - start
        if not gpu:
            return seconds, 0.0, has_overrun
        end_event.synchronize()  # The caller's own synchronize= may not have covered this stream.
        return seconds, start_event.elapsed_time(end_event) / 1e3, has_overrun

    @contextlib.contextmanager
    def running(self, function: TimedFunction) -> Iterator[None]:
        """Enter the function's context, name it in errors, and undo the settings that it leaves."""
        try:
            with function.context():
                yield
        except Exception as error:
            if function.name is not None:
                _add_variant_name(error, function.name)
            raise
        finally:
            function.changed_settings.update(dict.fromkeys(self._settings.restore()))


def now() -> float:
    return time.perf_counter()


def cost_of(action: Callable[[], object]) -> float:
    """The shortest of a few timings of `action`, and no less than the clock can resolve."""
    costs = timeit.repeat(action, timer=now, repeat=5, number=1)
    return max(min(costs), time.get_clock_info("perf_counter").resolution)


def _add_variant_name(error: Exception, name: str) -> None:
    # The type is kept, so that `except torch.OutOfMemoryError` still works. The name goes in the
    # message where that is plain text, since older IPython versions do not show notes.
    note = f"raised by the variant {name!r}"
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error} ({note})",)
    if note not in str(error):
        error.add_note(note)
