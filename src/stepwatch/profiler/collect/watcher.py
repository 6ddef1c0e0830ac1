"""The watcher: an optimizer hook that marks the steps, and samples of the stack in between."""

import contextlib
import copy
import gc
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from traceback import walk_stack
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from stepwatch._core.call_stack import source_of
from stepwatch._torch.steps import StepHook
from stepwatch.profiler.collect.limit import Limit
from stepwatch.profiler.collect.sampling import SamplingThread
from stepwatch.profiler.collect.stacks import Place, place_of, role_of
from stepwatch.profiler.collect.stopping import Unwinder
from stepwatch.profiler.collect.tally import Tally
from stepwatch.profiler.record import GRAPHED, Record

if TYPE_CHECKING:
    from stepwatch.profiler.collect.probes import Probes

LATE = 0.004  # seconds by which a sample is late if something has held the GIL
MODEL = ("forward", "backward", "optimizer")


class Watcher:
    """Watches the thread that calls `start`. Others join in through the lists of callbacks."""

    def __init__(
        self,
        script: str,
        steps: int | None = None,
        seconds: float | None = None,
        profile: bool = True,
    ) -> None:
        self.record = Record(script)
        self.probes: Probes | None = None
        self.device: Any = None  # by default, that of the first optimizer's parameters
        self.is_timing, self.reached_limit = True, False
        self.after_update: list[Callable[[Any], None]] = []  # with the optimizer, after its step
        self.after_sample: list[Callable[[], None]] = []  # on the sampling thread
        self.at_limit: list[Callable[[], None]] = []  # just before the script is unwound
        self._limit, self._profile = Limit(steps, seconds), profile
        self._tally, self._rivals, self._hook = Tally(), Tally(), StepHook(self._optimizer_stepped)
        self._sampler = SamplingThread(self._sample, self._after_sample)
        self._unwinder = Unwinder()
        self._collections = gc.get_stats()[-1]["collections"]
        self._stepped: set[int] = set()  # the optimizers that have, in this step
        self._optimizers = 1  # in the step before
        self._updating = 0.0  # the sampled seconds inside the optimizer that is stepping now
        self._update_seconds: Counter[tuple[str, bool]] = Counter()  # by name, and if it can fuse
        self._loop: set[CodeType] = set()
        self._is_aside = self._is_finished = False

    def start(self, root: FrameType | None, marks_steps: bool = True) -> None:
        """Watch from `root` inwards. Unless optimizers mark the steps, the caller calls `step`."""
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._outside, self._marks_steps = max(len(frames_to(root)) - 1, 0), marks_steps
        self._marked = self._sampled = perf_counter()
        self._hook.install()
        self._sampler.start()

    def stop(self) -> Record:
        self._unwinder.release()
        self._hook.remove()
        return self.finish()

    def finish(self) -> Record:
        """End the sampling and complete the record, unless that has been done."""
        if not self._is_finished:
            self._is_finished = True
            self._sampler.stop()
            self.record.tail_seconds = perf_counter() - self._marked if self.is_timing else 0
            self._stop_clock()
            self._add_costs(self.record, self.probes.finish() if self.probes else None)
        return self.record

    def record_so_far(self) -> Record:
        """For the sampling thread, which must not touch a GPU."""
        if self.probes:
            self.probes.summarise()
        record = copy.copy(self.record)
        self._add_costs(record, None if record.device == "cpu" else {})
        return record

    def step(self) -> None:
        record, now = self.record, perf_counter()
        if record.steps:
            record.add_step(now - self._marked)
        else:
            record.startup_seconds, record.started_at = now - self._marked, now
        record.steps, self._marked = record.steps + 1, now
        if self.probes and self._marks_steps:
            self.probes.clock.mark_step()
        if self.probes is None or now > self.probes.due:
            with self.aside():
                self._look()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the time inside out of the steps and of the samples."""
        self._is_aside, start = True, perf_counter()
        try:
            yield
        finally:
            taken = perf_counter() - start
            self._sampled, self._marked = self._sampled + taken, self._marked + taken
            self._is_aside = False

    def _add_costs(self, record: Record, waits: dict[Place, float] | None) -> None:
        steps, interval = record.steps - record.profiled_steps, self._sampler.interval
        record.costs = self._tally.costs(steps, interval, waits)
        record.rivals = self._rivals.costs(steps, interval, None)
        for slowest, _ in self._update_seconds.copy().most_common(1):
            record.optimizer, record.can_fuse = slowest

    def _stop_clock(self) -> None:
        """The work that is still queued on a GPU belongs to the steps that were timed."""
        self.is_timing = False
        with contextlib.suppress(RuntimeError):  # The GPU may be what failed.
            self.record.seconds += self.probes.clock.queued_seconds() if self.probes else 0

    def _note_source(self, filename: str) -> None:
        if filename not in self.record.sources:  # A new dict, since another thread may be reading.
            self.record.sources = self.record.sources | {filename: source_of(filename)}

    def _look(self) -> None:
        frames = frames_to(sys._getframe())[self._outside :]
        users = [frame for frame in frames if role_of(frame).owner == "user"]
        if self.probes is None:
            from stepwatch.profiler.collect.probes import Probes

            self._loop = {frame.f_code for frame in frames}
            for frame in users:
                self._note_source(frame.f_code.co_filename)
            self.probes = Probes(self.record, self.device, self._profile)
        try:
            self.probes.look(users)
        except Exception as error:  # It reads the script's own objects, and must not end its run.
            self.probes.due = math.inf
            self.record.notices.append(
                "Padding, switches and growing variables may be missed, since looking for them "
                f"raised {type(error).__name__}."
            )

    def _optimizer_stepped(self, optimizer: Any) -> None:
        """A step begins when an optimizer steps again, so several optimizers make one step."""
        if os.getpid() != self._pid:
            return
        if not self._update_seconds:
            self._find_device_and_thread(optimizer)
        kind = type(optimizer).__name__, not optimizer.defaults.get("fused", True)
        self._update_seconds[kind] += self._updating  # type: ignore[assignment]
        self._updating = 0.0
        if not self._marks_steps:
            return
        if id(optimizer) in self._stepped or not self._stepped:
            if self._limit.is_reached(self.record):  # The last step had fewer optimizers.
                self._end()
            self._optimizers, self._stepped = len(self._stepped), set()
            if self.is_timing:
                self.step()
            else:
                self.record.steps += 1
                self.record.profiled_steps += 1
        self._stepped.add(id(optimizer))
        for callback in self.after_update:
            callback(optimizer)
        if len(self._stepped) >= self._optimizers:
            self._between_steps()

    def _find_device_and_thread(self, optimizer: Any) -> None:
        self.device = next(it.device for group in optimizer.param_groups for it in group["params"])
        # Training may have a thread of its own. A "dummy" one is autograd's, inside backward.
        thread = threading.current_thread()
        if thread.ident and thread.ident != self._thread and not thread.name.startswith("Dummy"):
            self._thread, self._outside = thread.ident, 0

    def _between_steps(self) -> None:
        assert self.probes is not None
        profile = self.probes.profile
        if self.probes.clock.is_capturing():  # Nothing may end or wait until the capture has.
            if GRAPHED not in self.record.notices:
                self.record.notices.append(GRAPHED)
            return
        self._limit.settle(self.record, profile.is_wanted, self.probes.agreed_last_step)
        if self._limit.is_reached(self.record):
            self._end()
        if profile.running:
            profile.begin_step()
        elif profile.is_wanted and self._limit.is_time_to_profile(self.record):
            profile.is_wanted = False
            if profile.can_start():
                self._stop_clock()
                profile.begin_step()

    def _end(self) -> None:
        if not self.reached_limit:
            self._stop_clock()
            if self.probes:
                self.probes.profile.close()
            self.record.notices.append(
                f"The run was stopped early, after step {self.record.steps:,}."
            )
        self.reached_limit = True
        for callback in self.at_limit:
            callback()
        self._unwinder.stop()

    def _after_sample(self) -> None:
        if self.probes and not self._is_aside:
            start = perf_counter()
            self.probes.read_memory()
            for callback in self.after_sample:
                callback()
            self._sampled += perf_counter() - start

    def _sample(self, pause: float) -> bool:
        """Returns whether another thread is in the user's code."""
        if self._is_aside:
            return True
        threads, now, step = sys._current_frames(), perf_counter(), self.record.steps
        frames = frames_to(threads.pop(self._thread, None))[self._outside :]
        del threads[threading.get_ident()]
        others = [frame for frame in threads.values() if role_of(frame).owner == "user"]
        earlier, self._collections = self._collections, gc.get_stats()[-1]["collections"]
        seconds, self._sampled = now - self._sampled, now
        place = place_of(frames, self._loop)
        if place.line:
            self._note_source(place.line[0])
        if self.probes and self.is_timing and seconds > 0:
            late = seconds - pause if seconds - pause > LATE else 0  # since the GIL was held
            if late and earlier != self._collections and place.phase != "compile":
                # It began about halfway through our pause. A short one stands for those we miss.
                taken = max(pause, seconds - pause / 2)
                self._tally.add(Place("other", "gc", "", place.line, place.site), taken, step)
                seconds -= taken
            elif late and others and place.phase in MODEL:  # whose operators let the GIL go
                self._rivals.add(place_of(others[-1:]), seconds, step)
            self._tally.add(place, seconds, step)
            if place.phase == "optimizer":
                self._updating += seconds
            self.record.samples += 1
            self._sampler.slow_down()
        if self.probes:
            self.probes.peek(frames, place, now)
        return bool(others)


def frames_to(frame: FrameType | None) -> list[FrameType]:
    """From the outermost."""
    return [each for each, _ in walk_stack(frame)][::-1] if frame else []
