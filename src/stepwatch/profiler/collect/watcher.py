"""The watcher: an optimizer hook that marks the steps, and a thread that samples the stack."""

import contextlib
import gc
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from random import Random
from time import perf_counter
from traceback import walk_stack
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from stepwatch._torch.steps import StepHook
from stepwatch.profiler.collect.stacks import Place, place_of, role_of
from stepwatch.profiler.collect.tally import Tally
from stepwatch.profiler.record import Record
from stepwatch.profiler.rules.finding import WORDS

if TYPE_CHECKING:
    from stepwatch.profiler.collect.probes import Probes

# The mean seconds between two samples: short at first, for a short run's sake, and then cheap.
FIRST_INTERVAL, INTERVAL_GROWTH, LONGEST_INTERVAL = 0.008, 0.0002, 0.02
# Python hands the GIL over only after 5 ms, by when a short stretch of plain Python has ended and
# the sample would land on the next operator. This is how long we wait for it instead.
HANDOVER = 0.0003
LATE, MODEL = 0.004, ("forward", "backward", "optimizer")


class Enough(BaseException):
    """Ends the run at its limit. It is no Exception, so that a script's own handlers let it by."""


class Watcher:
    """Watches the thread that calls `start`, from that caller's frame inwards."""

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
        self.counting, self._is_aside = True, False
        self._last_step, self._seconds, self._profile = steps, seconds, profile
        self._tally, self._rivals, self._hook = Tally(), Tally(), StepHook(self._optimizer_stepped)
        self._collections = gc.get_stats()[-1]["collections"]
        self._stepped: set[int] = set()  # the optimizers that have, in this step
        self._optimizers, self._interval = 1, FIRST_INTERVAL
        self._loop: set[CodeType] = set()
        self._files: dict[str, None] = {}
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample_on, name="stepwatch", daemon=True)

    def start(self, root: FrameType, marks_steps: bool = True) -> None:
        """Unless the optimizers mark the steps, the caller calls `step` after each."""
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._outside, self._marks_steps = len(frames_to(root)) - 1, marks_steps
        self._marked = self._sampled = perf_counter()
        self._hook.install()
        self._sampler.start()

    def stop(self) -> Record:
        self._done.set()
        self._sampler.join()
        self._hook.remove()
        record = self.record
        record.tail_seconds = perf_counter() - self._marked if self.counting else 0
        waits = self.probes.finish() if self.probes else None
        record.costs = self._tally.costs(record.steps, self._interval, waits)
        record.rivals = self._rivals.costs(record.steps, self._interval, None)
        self._read_sources()
        record.keep_only_quotable([words["line"] for words in WORDS.values() if "line" in words])
        return record

    def step(self) -> None:
        record, now = self.record, perf_counter()
        if record.steps:
            record.add_step(now - self._marked)
        else:
            record.startup_seconds = now - self._marked
        record.steps, self._marked = record.steps + 1, now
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

    def _read_sources(self) -> None:
        lines = {name: linecache.getlines(name) for name in [*self._files]}
        self.record.sources = {name: [*map(str.rstrip, it)] for name, it in lines.items()}

    def _look(self) -> None:
        frames = frames_to(sys._getframe())[self._outside :]
        users = [frame for frame in frames if role_of(frame).owner == "user"]
        if self.probes is None:
            from stepwatch.profiler.collect.probes import Probes

            self._loop = {frame.f_code for frame in frames}
            self._files |= {frame.f_code.co_filename: None for frame in users}
            self._read_sources()
            self.probes = Probes(self.record, self.device, self._profile)
        self.probes.look(users)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        """A step begins when an optimizer steps again, so several optimizers make one step."""
        if os.getpid() != self._pid:
            return
        if not self.record.optimizer:
            self._meet(optimizer)
        if not self._marks_steps:
            return
        if self.counting and (id(optimizer) in self._stepped or not self._stepped):
            self._optimizers, self._stepped = len(self._stepped), set()
            self.step()
        self._stepped.add(id(optimizer))
        if len(self._stepped) >= self._optimizers:
            self._end_if_enough(self.record)

    def _meet(self, optimizer: Any) -> None:
        self.record.optimizer = type(optimizer).__name__
        self.record.can_fuse = not optimizer.defaults.get("fused", True)
        self.device = next(it.device for group in optimizer.param_groups for it in group["params"])
        # Training may have a thread of its own. A "dummy" one is autograd's, inside backward.
        thread = threading.current_thread()
        if thread.ident and thread.ident != self._thread and not thread.name.startswith("Dummy"):
            self._thread, self._outside = thread.ident, 0

    def _end_if_enough(self, record: Record) -> None:
        assert self.probes is not None
        if self._seconds and record.seconds > self._seconds:
            self._last_step, self._seconds = self.probes.last_step(), None
        if self._last_step and record.steps >= self._last_step:
            if self.counting:
                self.counting, record.seconds = False, record.seconds + self.probes.wait()
                record.notices.append(f"The run was stopped early, after step {record.steps:,}.")
            raise Enough

    def _sample_on(self) -> None:
        usual, ours = sys.getswitchinterval(), 0.0
        jitter = Random(0)  # so that the samples cannot fall in step with the loop
        while not self._done.wait(pause := self._interval * jitter.uniform(0.5, 1.5)):
            usual = usual if (now := sys.getswitchinterval()) == ours else now
            # On Python 3.11, a collection while we read another thread's stack can crash the
            # process. We hold it off by its threshold, since scripts use gc.disable themselves.
            threshold = gc.get_threshold()[0]
            try:
                gc.set_threshold(0)
                is_contested = self._is_aside or self._sample(pause)
            finally:
                gc.set_threshold(gc.get_threshold()[0] or threshold)  # unless the script set one
            if self.probes and not self._is_aside:
                self._sampled += self.probes.read_memory()
            # If the script's own threads are competing for the GIL, they have to go on doing so.
            sys.setswitchinterval(usual if is_contested else HANDOVER)
            ours = sys.getswitchinterval()
        sys.setswitchinterval(usual)

    def _sample(self, pause: float) -> bool:
        """Returns whether another thread is in the user's code."""
        threads, now, step = sys._current_frames(), perf_counter(), self.record.steps
        frames = frames_to(threads.pop(self._thread, None))[self._outside :]
        del threads[threading.get_ident()]
        others = [frame for frame in threads.values() if role_of(frame).owner == "user"]
        earlier, self._collections = self._collections, gc.get_stats()[-1]["collections"]
        seconds, self._sampled = now - self._sampled, now
        place = place_of(frames, self._loop)
        if place.line:
            self._files.setdefault(place.line[0])
        if self.probes and self.counting and seconds > 0:
            late = seconds - pause if seconds - pause > LATE else 0  # since the GIL was held
            if late and earlier != self._collections and place.phase != "compile":
                # It began about halfway through our pause. A short one stands for those we miss.
                taken = max(pause, seconds - pause / 2)
                self._tally.add(Place("other", "gc", "", place.line, place.site), taken, step)
                seconds -= taken
            elif late and others and place.phase in MODEL:  # whose operators let the GIL go
                self._rivals.add(place_of(others[-1:]), seconds, step)
            self._tally.add(place, seconds, step)
            self.record.samples += 1
            self._interval = min(self._interval + INTERVAL_GROWTH, LONGEST_INTERVAL)
        if self.probes:
            self.probes.peek(frames, place, now)
        return bool(others)


def frames_to(frame: FrameType | None) -> list[FrameType]:
    """From the outermost."""
    return [each for each, _ in walk_stack(frame)][::-1] if frame else []
