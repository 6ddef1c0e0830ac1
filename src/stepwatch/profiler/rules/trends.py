"""The rules about what gets worse as the run goes on: the time of a step, and memory."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import fmean, median, median_low

from stepwatch._core.display import format_bytes, format_seconds
from stepwatch.profiler.record import Cost, Memory, Record, by_line
from stepwatch.profiler.rules.finding import Finding, finding
from stepwatch.profiler.rules.model import MIN_COMPILE_SHARE

MIN_SLOWDOWN = 1.5  # the last steps' time over the first steps'
# Memory has to rise by this many bytes, and by this share, in both of the last quarters.
MIN_RISE, MIN_RISE_SHARE = 12 * 2**20, 0.02
SETTLING_STEPS = 30  # in which the host's caches and allocators still grow
MIN_ITEMS_PER_STEP = 0.5  # that a variable has to gain to be blamed


def slowdown(record: Record) -> Iterator[Finding]:
    """The steps keep getting slower."""
    times = record.mean_step_times()
    quarter = len(times) // 4
    if quarter < 5:
        return
    medians = [median(times[number * quarter :][:quarter]) for number in range(4)]
    rises_steadily = all(later > 1.08 * earlier for earlier, later in pairwise(medians))
    end_size = 2 + quarter // 3
    first, last = median(times[:end_size]), median(times[-end_size:])
    # A cost that is the same in every step has the same mean step as the run's whole time.
    weights = [cost.seconds for cost in record.costs]
    middle = fmean([cost.mean_step for cost in record.costs], weights)

    def lateness(costs: list[Cost]) -> float:
        return sum(cost.seconds * (cost.mean_step - middle) for cost in costs) / record.seconds

    grown = max(by_line(record.costs), key=lateness)
    # A machine's changing speed can hide a steady rise, but not one line's growing share.
    if last >= MIN_SLOWDOWN * first and (rises_steadily or lateness(grown) > 0.025 * record.steps):
        name = "slowdown" if grown[0].phase in ("data", "other") else "slower-model"
        share, early, late = 1 - first / fmean(times), format_seconds(first), format_seconds(last)
        yield finding(record, name, max(share, 0), grown, early=early, late=late)


def memory_growth(record: Record) -> Iterator[Finding]:
    """The memory of the GPU, the process or the loader's workers is still rising at the end."""
    name, line, variable = "memory-growth", None, record.growing_variable
    if variable and variable.items_per_step >= MIN_ITEMS_PER_STEP:
        name, line = "growing-variable", variable.line
    figures = {"variable": variable.name if variable else ""}
    if rise := _rise(record.memory, "device"):
        yield finding(record, name, None, line, whose="GPU's", rise=rise, **figures)

    is_compiling = record.share(record.costs_of("compile")) > MIN_COMPILE_SHARE
    if record.steps < SETTLING_STEPS or is_compiling:
        return
    if rise := _rise(record.memory, "process"):
        yield finding(record, name, None, line, whose="process's", rise=rise, **figures)
    # New workers start from nothing, so only the readings of one set of them can be compared.
    lives = [list(life) for _, life in groupby(record.memory, lambda each: each.worker_pid)]
    longest = max(lives, key=lambda life: life[-1].seconds - life[0].seconds, default=[])
    if rise := _rise(longest, "workers"):
        yield finding(record, "workers-memory", None, rise=rise)


def _rise(readings: list[Memory], field: str) -> str | None:
    """Return "from A to B" if that field's median rises into both of the last two quarters."""
    quarters: dict[int, list[int]] = {}
    for reading in readings:
        span = readings[-1].seconds - readings[0].seconds
        quarter = min(int(4 * (reading.seconds - readings[0].seconds) / (span or 1)), 3)
        quarters.setdefault(quarter, []).append(getattr(reading, field))
    if not {1, 2, 3} <= quarters.keys():  # The first quarter is left to caches and allocators.
        return None
    levels = [median_low(quarters[quarter]) for quarter in (1, 2, 3)]
    rises = [later - earlier for earlier, later in pairwise(levels)]
    if min(rises) < max(MIN_RISE, MIN_RISE_SHARE * levels[0], sum(rises) / 5):
        return None
    first, last = getattr(readings[0], field), getattr(readings[-1], field)
    return f"from {format_bytes(first)} to {format_bytes(last)}"
