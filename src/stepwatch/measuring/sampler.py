"""Running variants against the clock: warm-up, block sizes and shuffled rounds."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

import torch

from stepwatch._core.arguments import check_function, check_positive
from stepwatch._core.progress import Progress
from stepwatch._torch.settings import SavedSettings
from stepwatch.measuring.budget import Budget
from stepwatch.measuring.devices import Device, accelerators_in_use, checked_device, wait_for
from stepwatch.measuring.memory import check_no_profiler, peak_memory_of
from stepwatch.measuring.switches import Switches, active_switches
from stepwatch.measuring.team import Team

# Short blocks keep the two halves of a pair close in time, and few of them meet an interruption.
SHORTEST_BLOCK = 0.002
# A block lasts at least this many times the cost of waiting and reading the clock.
CLOCK_COST_FACTOR = 200
# A long budget buys longer blocks, not ever more samples.
MOST_ROUNDS = 2000
WARM_UP_SHARE = 0.1
# However long the warm-up took, the rounds keep this share of the budget.
SAMPLING_SHARE = 0.5
# One reading can be far too low, so a block grows by this factor at most.
MOST_GROWTH = 10
MOST_CALLS = 10**6
# A block reads the clock at least this often, which costs each call a few nanoseconds.
CALLS_UNWATCHED = 16
# It is given up once it has overrun by this share of the budget, and would do so again.
OVERRUN_SHARE = 0.05
# However slowly the ranks of a job agree, their blocks are short enough for this many rounds.
FEWEST_TEAM_ROUNDS = 20
# In a distributed job, up to this many calls are made one by one, to see if they communicate.
MOST_SINGLE_CALLS = 1000

Context = Callable[[], contextlib.AbstractContextManager[object]]


class _Slowed(Exception):
    """A function has become so much slower that its block would not end within the budget."""


class _Communicated(Exception):
    """A function has communicated for the first time, so its ranks must begin again together."""


@dataclass
class Subject:
    """A function under measurement, and what has been seen of it so far."""

    name: str | None
    fn: Callable[[], object]
    context: Context = contextlib.nullcontext
    first_call: float = math.nan
    calls: int = 1
    calls_made: int = 0  # in all the blocks so far
    samples: list[float] = field(default_factory=list)
    device_samples: list[float] = field(default_factory=list)
    peak_memory: int | None = None
    slowed_from: float | None = None  # the time of a call before it jumped
    changed_settings: dict[str, None] = field(default_factory=dict)  # an ordered set


@dataclass(frozen=True)
class Options:
    """The arguments that `measure` and `compare` share."""

    budget: Budget
    device: Device = None
    synchronize: Callable[[], object] | None = None
    block_seconds: float | None = None
    device_time: bool = False
    peak_memory: bool = False
    ranks: Iterable[int] | None = None

    def __post_init__(self) -> None:
        if self.block_seconds is not None:
            check_positive(self.block_seconds, "block_seconds")
        if self.synchronize is not None:
            check_function(self.synchronize, "synchronize")
        if self.peak_memory:
            check_no_profiler()


class Sampler:
    """Fills in subjects. `switches` then holds each state that the debug switches were seen in.

    The ranks of a `team` must make the same calls. So each choice of what to call next rests only
    on what they share: the times that `_block` returns, `_elapsed`, and the seed of `_random`.
    """

    def __init__(self, subjects: Sequence[Subject], options: Options) -> None:
        self.subjects, self._options = subjects, options
        named = options.device
        self.devices = accelerators_in_use() if named is None else [checked_device(named)]
        self.switches: list[Switches] = [active_switches()]
        self.team = Team(options.ranks)
        self.sampling_seconds = 0.0
        self._event_device: torch.device | None = None
        self._settings = SavedSettings()
        self._random = Random()
        self._target = self._overrun = math.inf
        self._start = 0.0
        self._elapsed = 0.0  # from the start of the budget to the end of the latest block

    def run(self) -> None:
        with self.team, contextlib.closing(Progress(self._options.budget.seconds)) as progress:
            for subject in self.subjects:
                self._first_call(subject)
            if self._options.device_time:
                self._event_device = self._only_cuda_device()
            self.team.form_if_communicated()
            try:
                self._sample(progress)
            except _Communicated:
                self._forget_blocks()
                self._sample(progress)
        self.switches.append(active_switches())
        if self._options.peak_memory:  # After the timing, since tracing slows a call down.
            for subject in self.subjects:
                with self._running(subject):
                    subject.peak_memory = peak_memory_of(subject.fn)
                    self._wait()

    def _sample(self, progress: Progress) -> None:
        seconds = self._options.budget.seconds
        if self.team.ranks:
            self._agree_on_the_plan()
        # The budget starts here, because a first call may compile for minutes.
        self._start, self._elapsed = time.perf_counter(), 0.0
        self._target = self._block_seconds()
        self._overrun = max(OVERRUN_SHARE * seconds, MOST_GROWTH * self._target)
        # A step that accumulates gradients communicates only every few calls. With one call in
        # each block, every rank notices that after the same call.
        for _ in range(MOST_SINGLE_CALLS):
            if not self.team.is_watching or self._elapsed > WARM_UP_SHARE * seconds:
                break
            for subject in self.subjects:
                self._block(subject)
        warm_at = self._elapsed + WARM_UP_SHARE * seconds
        while True:
            with contextlib.suppress(_Slowed):
                self._warm_up(warm_at, progress)
                deadline = max(seconds, self._elapsed + SAMPLING_SHARE * seconds)
                self._take_rounds(deadline, progress)
                return
            if self._elapsed > seconds:  # It may be slow in long stretches.
                self._overrun = math.inf
            self._forget_blocks()

    def _forget_blocks(self) -> None:
        for subject in self.subjects:
            subject.calls, subject.samples, subject.device_samples = 1, [], []

    def _agree_on_the_plan(self) -> None:
        options = self._options
        request = {
            "variants": [subject.name for subject in self.subjects],
            "seconds": float(options.budget.seconds),
            "min_rounds": options.budget.rounds,
            "longest budget": options.budget.limit,
            "peak_memory": bool(options.peak_memory),
        }
        requests = self.team.gather(request)
        for name in request:
            values = [each[name] for each in requests]
            if any(value != values[0] for value in values):
                raise ValueError(
                    f"Ranks {list(self.team.ranks)} measure together, and differ in their {name}: "
                    f"{values}. Pass the same arguments on each."
                )
        calls = self.team.gather([subject.calls_made for subject in self.subjects])
        if any(each != calls[0] for each in calls):
            raise RuntimeError(
                "The function communicates so rarely that the ranks had made different numbers of "
                f"calls before it did. Pass ranks={list(self.team.ranks)}, and they will agree "
                "from the first call."
            )
        self._random.seed(self.team.gather(self._random.getrandbits(64))[0])

    def _block_seconds(self) -> float:
        seconds_each = self._options.budget.seconds / len(self.subjects)
        target = self._options.block_seconds or max(SHORTEST_BLOCK, seconds_each / MOST_ROUNDS)
        target = max(target, CLOCK_COST_FACTOR * _cost_of(self._wait))
        if self.team.ranks:
            # Ranks start a block up to one exchange apart, and the first one times that gap.
            hides_gap = CLOCK_COST_FACTOR * _cost_of(lambda: self.team.gather(None))
            target = max(target, min(hides_gap, seconds_each / FEWEST_TEAM_ROUNDS))
        return self.team.largest(float(target))[0]

    def _wait(self) -> None:
        if self._options.synchronize:
            self._options.synchronize()
        else:
            wait_for(self.devices)

    def _first_call(self, subject: Subject) -> None:
        with self._running(subject):
            self._wait()
            start = time.perf_counter()
            subject.fn()
            self._wait()
            subject.first_call = time.perf_counter() - start
            if self._options.device is None and (found := accelerators_in_use()) != self.devices:
                self.devices = found  # The call was the first to use a GPU.
                self._wait()
                subject.first_call = time.perf_counter() - start

    def _only_cuda_device(self) -> torch.device:
        found = [device for device in self.devices if device.type == "cuda"]
        if len(found) != 1:
            raise ValueError(
                f"device_time=True reads CUDA events on one GPU, and {len(found)} are in use here. "
                "Name the GPU with device=, or leave device_time out: the usual result already "
                "includes the wait for the device."
            )
        return found[0]

    def _warm_up(self, until: float, progress: Progress) -> None:
        """Run up to that time, and on until each subject's block lasts about `_target`."""
        readings: list[list[tuple[int, float]]] = [[] for _ in self.subjects]
        unsized = set(range(len(self.subjects)))
        while unsized or self._elapsed < until:
            warming = self._elapsed < until
            for index in range(len(self.subjects)) if warming else sorted(unsized):
                subject = self.subjects[index]
                elapsed, _ = self._block(subject)
                if elapsed <= 0 and subject.calls == MOST_CALLS:
                    raise RuntimeError(
                        "time.perf_counter() is not advancing, so nothing can be timed. "
                        "Is it patched or frozen?"
                    )
                readings[index].append((subject.calls, elapsed / subject.calls))
                # The quickest of the latest readings, since an interruption only adds time. Much
                # smaller blocks do not count: they may have missed work that comes now and then.
                quickest = min(t for calls, t in readings[index][-3:] if 2 * calls >= subject.calls)
                wanted = MOST_CALLS
                if quickest > 0:
                    wanted = math.ceil(round(self._target / quickest, 6))
                wanted = max(1, min(wanted, MOST_CALLS))
                if elapsed > 0 and wanted <= 2 * subject.calls:
                    unsized.discard(index)
                else:
                    unsized.add(index)
                subject.calls = min(wanted, MOST_GROWTH * subject.calls)
                progress.update(self._elapsed, "warming up")
        # Close rivals get the same block, so that a block's fixed costs weigh the same on both.
        sizes = [subject.calls for subject in self.subjects]
        for subject in self.subjects:
            subject.calls = max(size for size in sizes if size <= 2 * subject.calls)

    def _take_rounds(self, deadline: float, progress: Progress) -> None:
        budget, order = self._options.budget, list(self.subjects)
        first = self._elapsed
        rounds = 0
        while True:
            # A fresh order each round, so that drift in the machine's speed hits all alike.
            self._random.shuffle(order)
            began = self._elapsed
            goal = f" of at least {budget.rounds}" if rounds < budget.rounds > 1 else ""
            for subject in order:
                elapsed, on_device = self._block(subject)
                subject.samples.append(elapsed / subject.calls)
                if self._event_device:
                    subject.device_samples.append(on_device / subject.calls)
                progress.update(self._elapsed, f"round {rounds + 1}{goal}")
            rounds += 1
            now = self._elapsed
            self.sampling_seconds = now - first
            pace = self.sampling_seconds / rounds
            needed = now + (budget.rounds - rounds) * max(pace, now - began)
            # Rounds that could not reach the count in time would give no interval either.
            if rounds < budget.rounds and needed <= budget.limit:
                progress.expect(needed)
            elif now + pace > deadline:
                return

    def _block(self, subject: Subject) -> tuple[float, float]:
        """Seconds for one block of calls on the slowest rank: by the host and by CUDA events."""
        on_host, on_device, has_slowed = self._block_on_this_rank(subject)
        subject.calls_made += subject.calls
        if self.team.form_if_communicated():
            raise _Communicated
        on_host, on_device, any_slowed, self._elapsed = self.team.largest(
            on_host, on_device, has_slowed, time.perf_counter() - self._start
        )
        if any_slowed:
            subject.slowed_from = self._target / subject.calls
            raise _Slowed
        return on_host, on_device

    def _block_on_this_rank(self, subject: Subject) -> tuple[float, float, bool]:
        """The host's seconds, the events' seconds or else 0, and whether the calls turned slow."""
        has_slowed = False
        fn, timed_device = subject.fn, self._event_device
        # Up to this many calls take 30 µs or more each, and do not notice a reading of the clock.
        stride = min(CALLS_UNWATCHED, math.ceil(subject.calls / 64))
        whole, rest = divmod(subject.calls, stride)
        strides = [(None,) * stride] * whole + [(None,) * rest]
        with self._running(subject):
            if timed_device:
                stream = torch.cuda.current_stream(timed_device)
                begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._wait()
            start = time.perf_counter()
            if timed_device:
                begin.record(stream)
            clock, late, last = time.perf_counter, start + self._overrun, start
            for left, calls in zip(range(whole, -1, -1), strides, strict=True):
                for _ in calls:
                    fn()
                if (now := clock()) > late:
                    # One long pause says nothing of the calls to come, so the next stride decides.
                    if last > late and (now - last) * (left - 1) > self._overrun:
                        has_slowed = True
                        if not self.team.ranks:  # Other ranks would wait for the calls left out.
                            break
                    last = now
            if timed_device:
                end.record(stream)
            self._wait()
            elapsed = time.perf_counter() - start
        if not timed_device:
            return elapsed, 0.0, has_slowed
        end.synchronize()  # The caller's own synchronize= may not have covered this stream.
        return elapsed, begin.elapsed_time(end) / 1e3, has_slowed

    @contextlib.contextmanager
    def _running(self, subject: Subject) -> Iterator[None]:
        """Enter the subject's context, name it in errors, and undo settings that it leaves."""
        try:
            with subject.context():
                yield
        except Exception as error:
            if subject.name is not None:
                _name_variant(error, subject.name)
            raise
        finally:
            subject.changed_settings.update(dict.fromkeys(self._settings.restore()))


def _cost_of(action: Callable[[], object]) -> float:
    costs = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        costs.append(time.perf_counter() - start)
    return max(min(costs), time.get_clock_info("perf_counter").resolution)


def _name_variant(error: Exception, name: str) -> None:
    # The type is kept, so that `except torch.OutOfMemoryError` still works. The name goes in the
    # message where that is plain text, since older IPython versions do not show notes.
    note = f"raised by the variant {name!r}"
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error} ({note})",)
    if note not in str(error):
        error.add_note(note)
