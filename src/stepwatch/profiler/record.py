"""What was seen of one process. Its size hardly grows with the length of the run."""

import re
from dataclasses import dataclass, field, replace

from stepwatch._core.call_stack import Line
from stepwatch._core.masking import MASK

PHASES = ("data", "forward", "backward", "optimizer", "compile", "other")
MOST_STEP_TIMES = 512
WORTH_QUOTING = 0.01  # the share of the time from which a line's code is shown
GRAPHED = "An optimizer step was captured in a CUDA graph, whose replays are not seen as steps."


@dataclass
class Cost:
    """The time of one place in the code, as `stacks.Place` describes it."""

    phase: str
    activity: str
    function: str
    line: Line | None
    seconds: float
    mean_step: float  # the step around which that time lies
    every: float | None  # for work that is not part of each step, the steps from one to the next

    @property
    def label(self) -> str:
        if self.activity in ("gc", "saving", "validation", "logging"):
            return self.activity
        return "waiting for the GPU" if self.activity == "waiting" else self.phase


@dataclass
class Memory:
    """One reading, in bytes. `crew` changes when the workers are replaced."""

    seconds: float
    process: int
    workers: int
    device: int
    crew: int


@dataclass
class Window:
    """Seconds for each step of a short profile. `busy` is arithmetic, and `sync` idle time."""

    busy: float
    communication: float
    transfer: float
    sync: float
    kernels: float
    top_kernel: str


@dataclass
class Record:
    """`seconds` run from the end of the first step to the end of the last one that was timed."""

    script: str
    steps: int = 0
    profiled_steps: int = 0  # the last ones, which a profiler slowed and which are not timed
    seconds: float = 0.0
    startup_seconds: float = 0.0
    started_at: float = 0.0  # `perf_counter` at the first step, which processes share on Linux
    tail_seconds: float = 0.0
    samples: int = 0
    costs: list[Cost] = field(default_factory=list)
    rivals: list[Cost] = field(default_factory=list)  # other threads' time with the GIL
    step_times: list[float] = field(default_factory=list)  # each the sum of `group` steps
    group: int = 1
    memory: list[Memory] = field(default_factory=list)
    holder: tuple[str, Line | None] | None = None  # a variable that grows with each step
    device: str = "cpu"
    window: Window | None = None
    optimizer: str = ""  # the one that took the most time
    can_fuse: bool = False
    operators: float = 0.0  # that autograd recorded in each step
    threads: int = 0
    busy_threads: int = 0
    cores: int = 0
    switches: list[str] = field(default_factory=list)
    # For each mask that was read: its positions, those within its longest row, and its tokens.
    padding: list[tuple[int, int, int]] = field(default_factory=list)
    recompiles: tuple[int, str, str] | None = None  # how many, the function, and the failed guard
    gave_up: bool = False  # whether that function reached the limit of recompiles
    rank: int = 0
    ranks: int = 1
    sources: dict[str, list[str]] = field(default_factory=dict)  # the user's files, by line
    notices: list[str] = field(default_factory=list)

    @property
    def timed_steps(self) -> int:
        return self.steps - 1 - self.profiled_steps

    @property
    def step_seconds(self) -> float:
        return self.seconds / max(self.timed_steps, 1)

    @property
    def idle_share(self) -> float:
        """What the host can gain at most. A GPU that never waits hides all of the host's time."""
        return max(0, 1 - self.window.busy / self.step_seconds) if self.window else 1

    def add_step(self, seconds: float) -> None:
        """Called for each step after the first, before it is counted."""
        times = self.step_times
        if len(times) * self.group == self.steps - 1:
            if len(times) == MOST_STEP_TIMES:
                times[:] = map(sum, zip(times[::2], times[1::2], strict=True))
                self.group *= 2
            times.append(0.0)
        times[-1] += seconds
        self.seconds += seconds

    def mean_step_times(self) -> list[float]:
        whole = self.step_times[: self.timed_steps // self.group]
        return [seconds / self.group for seconds in whole]

    def costs_of(self, *names: str) -> list[Cost]:
        """Those in any of these phases or activities."""
        return [cost for cost in self.costs if cost.phase in names or cost.activity in names]

    def work_of(self, *names: str) -> list[Cost]:
        """The same, without the time spent waiting for the GPU or for other ranks."""
        return [
            it for it in self.costs_of(*names) if it.activity not in ("waiting", "communication")
        ]

    def price(self, costs: list[Cost]) -> float:
        return min(self.share(costs), self.idle_share)

    def share(self, costs: list[Cost]) -> float:
        return sum(cost.seconds for cost in costs) / (sum(it.seconds for it in self.costs) or 1)

    def line_with(self, pattern: str) -> Line | None:
        """The first line of the user's that matches."""
        for filename, lines in self.sources.items():
            for lineno, code in enumerate(lines, 1):
                if re.search(pattern, code):
                    return Line(filename, lineno, code=code.strip())
        return None

    def quoting_only(self, blamed: set[tuple[str | None, int | None]]) -> "Record":
        """A copy with the code of these lines and of the costly ones alone, to be passed on."""
        costly = [it[0].line for it in by_line(self.costs) if self.share(it) >= WORTH_QUOTING]
        quoted = blamed | {(line.filename, line.lineno) for line in costly if line}

        def checked(line: Line | None) -> Line | None:
            is_quoted = line is None or (line.filename, line.lineno) in quoted
            return line if is_quoted else line and replace(line, code=MASK)

        return replace(
            self,
            costs=[replace(cost, line=checked(cost.line)) for cost in self.costs],
            rivals=[replace(cost, line=checked(cost.line)) for cost in self.rivals],
            holder=self.holder and (self.holder[0], checked(self.holder[1])),
            sources={
                name: [code if (name, at) in quoted else "" for at, code in enumerate(lines, 1)]
                for name, lines in self.sources.items()
            },
        )


def by_line(costs: list[Cost]) -> list[list[Cost]]:
    """Grouped by line and phase. The slowest line comes first, and within it the slowest cost."""
    groups: dict[object, list[Cost]] = {}
    for cost in sorted(costs, key=lambda cost: -cost.seconds):
        groups.setdefault((cost.line, cost.label), []).append(cost)
    return sorted(groups.values(), key=lambda group: -sum(cost.seconds for cost in group))
