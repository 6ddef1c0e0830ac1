"""The schedule of a measurement: first calls, warm-up, and then rounds in random order.

A block is some calls of one function, timed together, and gives one sample. A round is one block
of each function.
"""

import contextlib
import math
from collections.abc import Sequence
from random import Random

from stepwatch._core.progress import Progress
from stepwatch.measuring.clock import Clock, TimedFunction, cost_of, now
from stepwatch.measuring.memory import peak_memory_of
from stepwatch.measuring.options import Options
from stepwatch.measuring.ranks import RankGroup

# Short blocks keep the two halves of a pair close in time, and few of them meet an interruption.
MIN_BLOCK_SECONDS = 0.002
CLOCK_COST_FACTOR = 200  # A block lasts at least this many times the cost of waiting.
MAX_CALLS_PER_BLOCK = 10**6
MAX_BLOCK_GROWTH = 10  # the factor from one block to the next, since a reading can be far too low
MAX_ROUNDS = 2000  # A long budget buys longer blocks, and not ever more samples.
MIN_DISTRIBUTED_ROUNDS = 20  # However slowly ranks agree, blocks are short enough for this many.
MAX_SINGLE_CALLS = 1000  # made one by one in a distributed job, to see if they communicate

# Shares of the budget.
WARM_UP_SHARE = 0.1
MIN_SAMPLING_SHARE = 0.5  # what the rounds get, however long the warm-up took
OVERRUN_SHARE = 0.05  # how long a block may overrun before the measurement begins again


class _BlockOverran(Exception):
    """A function has become so much slower that its block would not end within the budget."""


class _RanksCommunicated(Exception):
    """A function has communicated for the first time, so its ranks must begin again together."""


class Runner:
    """Runs the functions within the budget, and stores what it measures on each of them.

    The ranks of a `group` must make the same calls. So each choice of what to call next rests only
    on what they share: the times that `_run_block` returns, `_elapsed`, and the seed of `_random`.
    """

    def __init__(self, functions: Sequence[TimedFunction], options: Options) -> None:
        self.clock, self.group = Clock(options), RankGroup(options.ranks)
        self.sampling_seconds = 0.0
        self._functions, self._options, self._budget = functions, options, options.budget
        self._progress = Progress(options.budget.seconds)
        self._random = Random()
        self._block_seconds = self._block_limit = math.inf
        self._start = 0.0
        self._elapsed = 0.0  # from the start of the budget to the end of the latest block

    def run(self) -> None:
        with self.group, contextlib.closing(self._progress):
            for function in self._functions:
                function.first_call = self.clock.time_first_call(function)
            if self._options.device_time:
                self.clock.use_cuda_events()
            self.group.join_if_communicated()
            try:
                self._sample()
            except _RanksCommunicated:
                self._discard_samples()
                self._sample()
        if self._options.peak_memory:  # After the timing, since tracing slows a call down.
            for function in self._functions:
                with self.clock.running(function):
                    function.peak_memory = peak_memory_of(function.fn)
                    self.clock.wait()

    def _sample(self) -> None:
        seconds = self._budget.seconds
        if self.group.ranks:
            self._agree_with_other_ranks()
        # The budget starts here, because a first call may compile for minutes.
        self._start, self._elapsed = now(), 0.0
        self._block_seconds = self._choose_block_seconds()
        self._block_limit = max(OVERRUN_SHARE * seconds, MAX_BLOCK_GROWTH * self._block_seconds)
        # A step that accumulates gradients communicates only every few calls. With one call in
        # each block, every rank notices that after the same call.
        for _ in range(MAX_SINGLE_CALLS):
            if not self.group.is_detecting or self._elapsed > WARM_UP_SHARE * seconds:
                break
            for function in self._functions:
                self._run_block(function)
        end_of_warm_up = self._elapsed + WARM_UP_SHARE * seconds
        while True:
            try:
                self._warm_up(end_of_warm_up)
                self._run_rounds(max(seconds, self._elapsed + MIN_SAMPLING_SHARE * seconds))
                return
            except _BlockOverran:
                self._discard_samples()
                if self._elapsed > seconds:  # It may be slow again and again, and must still end.
                    self._block_limit = math.inf

    def _discard_samples(self) -> None:
        for function in self._functions:
            function.calls_per_block, function.samples, function.device_samples = 1, [], []

    def _agree_with_other_ranks(self) -> None:
        """Check that all were asked for the same, and give all the same order of rounds."""
        self.group.check_same("variants", [function.name for function in self._functions])
        self.group.check_same("seconds", float(self._budget.seconds))
        self.group.check_same("min_rounds", self._budget.min_rounds)
        self.group.check_same("longest budget", self._budget.max_seconds)
        self.group.check_same("peak_memory", bool(self._options.peak_memory))
        calls = self.group.all_gather([function.total_calls for function in self._functions])
        if any(each != calls[0] for each in calls):
            raise RuntimeError(
                "The function communicates so rarely that the ranks had made different numbers of "
                f"calls before it did. Pass ranks={list(self.group.ranks)}, and they will agree "
                "from the first call."
            )
        self._random.seed(self.group.all_gather(self._random.getrandbits(64))[0])

    def _choose_block_seconds(self) -> float:
        budget_each = self._budget.seconds / len(self._functions)
        seconds = self._options.block_seconds or max(MIN_BLOCK_SECONDS, budget_each / MAX_ROUNDS)
        seconds = max(seconds, CLOCK_COST_FACTOR * cost_of(self.clock.wait))
        if self.group.ranks:
            # Ranks start a block up to one exchange apart, and the first one times that gap.
            gap = cost_of(lambda: self.group.all_gather(None))
            longest_affordable = budget_each / MIN_DISTRIBUTED_ROUNDS
            seconds = max(seconds, min(CLOCK_COST_FACTOR * gap, longest_affordable))
        return self.group.all_max(float(seconds))[0]

    def _warm_up(self, until: float) -> None:
        """Run up to that time, and on until each function's block lasts about `_block_seconds`."""
        everyone = range(len(self._functions))
        histories: list[list[tuple[int, float]]] = [[] for _ in everyone]
        too_short = set(everyone)
        while too_short or self._elapsed < until:
            for index in everyone if self._elapsed < until else sorted(too_short):
                if self._resize_block(self._functions[index], histories[index]):
                    too_short.discard(index)
                else:
                    too_short.add(index)
                self._progress.update(self._elapsed, "warming up")
        # Functions of similar speed get the same block, so that its fixed costs weigh the same.
        sizes = [function.calls_per_block for function in self._functions]
        for function, own_size in zip(self._functions, sizes, strict=True):
            function.calls_per_block = max(size for size in sizes if size <= 2 * own_size)

    def _resize_block(self, function: TimedFunction, history: list[tuple[int, float]]) -> bool:
        """Run a block, and size the next. Return whether this one was about long enough.

        `history` holds the number of calls and the time per call of each block so far.
        """
        calls = function.calls_per_block
        seconds, _ = self._run_block(function)
        if seconds <= 0 and calls == MAX_CALLS_PER_BLOCK:
            raise RuntimeError(
                "time.perf_counter() is not advancing, so nothing can be timed. "
                "Is it patched or frozen?"
            )
        history.append((calls, seconds / calls))
        # The quickest of the latest readings, since an interruption only adds time. Much smaller
        # blocks do not count: they may have missed work that comes now and then.
        quickest = min(per_call for size, per_call in history[-3:] if 2 * size >= calls)
        wanted = MAX_CALLS_PER_BLOCK
        if quickest > 0:
            wanted = max(1, min(wanted, math.ceil(round(self._block_seconds / quickest, 6))))
        function.calls_per_block = min(wanted, MAX_BLOCK_GROWTH * calls)
        return seconds > 0 and wanted <= 2 * calls

    def _run_rounds(self, deadline: float) -> None:
        """Take samples while another round fits, or the budget's `min_rounds` are within reach."""
        min_rounds, order = self._budget.min_rounds, list(self._functions)
        sampling_start, rounds = self._elapsed, 0
        while True:
            # A fresh order each round, so that drift in the machine's speed hits all alike.
            self._random.shuffle(order)
            round_start, rounds = self._elapsed, rounds + 1
            goal = f" of at least {min_rounds}" if min_rounds > 1 and rounds <= min_rounds else ""
            for function in order:
                seconds, device_seconds = self._run_block(function)
                function.samples.append(seconds / function.calls_per_block)
                if self._options.device_time:
                    function.device_samples.append(device_seconds / function.calls_per_block)
                self._progress.update(self._elapsed, f"round {rounds}{goal}")
            self.sampling_seconds = self._elapsed - sampling_start
            mean_round, last_round = self.sampling_seconds / rounds, self._elapsed - round_start
            expected_end = self._elapsed + (min_rounds - rounds) * max(mean_round, last_round)
            # Rounds that could not reach the count in time would give no interval either.
            if rounds < min_rounds and expected_end <= self._budget.max_seconds:
                self._progress.expect(expected_end)
            elif self._elapsed + mean_round > deadline:
                return

    def _run_block(self, function: TimedFunction) -> tuple[float, float]:
        """The seconds of one block on the slowest rank: by the host, and by CUDA events."""
        # Other ranks would wait for the calls that a rank left out.
        own = self.clock.time_block(function, self._block_limit, not self.group.ranks)
        function.total_calls += function.calls_per_block
        if self.group.join_if_communicated():
            raise _RanksCommunicated
        slowest = self.group.all_max(*own, now() - self._start)
        seconds, device_seconds, any_overran, self._elapsed = slowest
        if any_overran:
            function.time_before_slowdown = self._block_seconds / function.calls_per_block
            raise _BlockOverran
        return seconds, device_seconds
