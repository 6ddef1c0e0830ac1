"""The findings that no phase shows: they slow all of the step, or change as the run goes on."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import fmean, median, median_low

from stepwatch._core.display import format_bytes, format_seconds
from stepwatch.profiler.record import Cost, Memory, Record, by_line
from stepwatch.profiler.rules.finding import Finding, finding

# From where each is worth a finding: shares of the time, a share of the positions, and a ratio.
COMPILING, COLLECTING, RIVAL, PADDING, SLOWDOWN = 0.1, 0.1, 0.25, 0.5, 1.5
# One or two are usual, as for a short last batch or for validation.
FEWEST_RECOMPILES = 3
# Memory has to rise by this many bytes, and by this share, in both of the last quarters.
RISE, RISE_SHARE = 12 * 2**20, 0.02


def switches(record: Record) -> Iterator[Finding]:
    for name in record.switches:
        is_priced = name == "anomaly" and record.costs_of("anomaly")
        # Its checks cannot be told from the backward pass that they are in.
        share = record.share(record.costs_of("anomaly", "backward")) if is_priced else None
        yield finding(name, share, record)


def recompiles(record: Record) -> Iterator[Finding]:
    (count, function, guard), costs = record.recompiles or (0, "", ""), record.costs_of("compile")
    if count >= FEWEST_RECOMPILES and (record.share(costs) >= COMPILING or record.gave_up):
        name = "new-shapes" if "size mismatch" in guard or "size()" in guard else "recompile"
        end, guard = ", and then left to run eagerly" * record.gave_up, guard[:160].rstrip(".")
        figures = {"function": function, "count": count, "end": end, "guard": guard}
        yield finding(
            name, record.share(costs), by_line(costs)[0][0].line if costs else None, **figures
        )


def collections(record: Record) -> Iterator[Finding]:
    costs = record.costs_of("gc")
    if (share := record.price(costs)) >= COLLECTING:
        asked = [cost for cost in costs if cost.line and "collect(" in cost.line.code]
        is_asked = record.share(asked) > share / 2
        yield finding("collect", share, asked) if is_asked else finding("gc", share, None)


def threads(record: Record) -> Iterator[Finding]:
    if min(record.threads, record.busy_threads) > record.cores > 0:
        # An estimate, which takes the surplus threads' turns to be wasted.
        operators = record.costs_of("data", "forward", "backward", "optimizer")
        share = record.price(operators) * (1 - record.cores / record.threads)
        yield finding("threads", share, record, threads=record.threads, cores=record.cores)
    if (share := sum(it.seconds for it in record.rivals) / record.seconds) >= RIVAL:
        yield finding("rival", min(share, record.idle_share), record.rivals)


def padding(record: Record) -> Iterator[Finding]:
    positions, within_longest, tokens = map(sum, zip((0, 0, 0), *record.padding, strict=True))
    passes = record.share(record.costs_of("forward", "backward"))
    passes = 1 - record.idle_share if record.window else passes
    if positions and (wasted := 1 - tokens / positions) >= PADDING and passes > 0.3:
        name = "fixed-length" if within_longest < 0.8 * positions else "padding"
        yield finding(name, wasted * passes, record, wasted=wasted)


def slowdown(record: Record) -> Iterator[Finding]:
    times = record.mean_step_times()
    if (size := len(times) // 4) < 5:
        return
    quarters = [median(times[at * size :][:size]) for at in range(4)]
    first, last = median(times[: 2 + size // 3]), median(times[-2 - size // 3 :])
    # A cost that is the same in every step lies around the same step as the run's whole time.
    middle = fmean([it.mean_step for it in record.costs], [it.seconds for it in record.costs])

    def lateness(costs: list[Cost]) -> float:
        return sum(it.seconds * (it.mean_step - middle) for it in costs) / record.seconds

    grown = max(by_line(record.costs), key=lateness)
    is_steady = all(later > 1.08 * earlier for earlier, later in pairwise(quarters))
    # A machine's changing speed can hide a steady rise, but not one line's growing share.
    if last >= SLOWDOWN * first and (is_steady or lateness(grown) > 0.025 * record.steps):
        name = "slowdown" if grown[0].phase in ("data", "other") else "slower-model"
        early, late = format_seconds(first), format_seconds(last)
        yield finding(name, max(1 - first / fmean(times), 0), grown, early=early, late=late)


def memory_growth(record: Record) -> Iterator[Finding]:
    crews = [list(readings) for _, readings in groupby(record.memory, lambda it: it.crew)]
    longest_lived = max(crews, key=lambda crew: crew[-1].seconds - crew[0].seconds, default=[])
    is_settling = record.steps < 30 or record.share(record.costs_of("compile")) > COMPILING
    for part, whose in (("device", "GPU's"), ("process", "process's"), ("workers", "")):
        readings = longest_lived if part == "workers" else record.memory
        if _keeps_rising(readings, part) and not (is_settling and part != "device"):
            first, last = (format_bytes(getattr(readings[at], part)) for at in (0, -1))
            holder, line = (whose and record.holder) or ("", None)
            name = "holder" if holder else "memory-growth" if whose else "workers-memory"
            yield finding(name, None, line, whose=whose, first=first, last=last, holder=holder)


def _keeps_rising(readings: list[Memory], part: str) -> bool:
    """By each quarter's median. The first quarter is left to caches and allocators."""
    quarters: dict[int, list[int]] = {}
    for reading in readings:
        since, span = (each.seconds - readings[0].seconds for each in (reading, readings[-1]))
        quarters.setdefault(min(int(4 * since / (span or 1)), 3), []).append(getattr(reading, part))
    levels = [median_low(quarters[at]) for at in (1, 2, 3) if at in quarters]
    rises = [later - earlier for earlier, later in pairwise(levels)]
    return len(rises) == 2 and min(rises) >= max(RISE, RISE_SHARE * levels[0], sum(rises) / 5)
