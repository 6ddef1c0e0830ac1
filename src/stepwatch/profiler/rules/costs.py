"""The findings that the phases and the lines show."""

from collections.abc import Iterator

from stepwatch._core.display import format_seconds
from stepwatch.profiler.record import Cost, Record, by_line
from stepwatch.profiler.rules.finding import Finding, finding

# The share of the time from which each is worth a finding.
DATA, HOST, OPTIMIZER, OVERHEAD, WAIT = 0.25, 0.25, 0.4, 0.35, 0.15
# On a CPU, an operator whose forward and backward passes take less than this is mostly dispatch.
SMALL_OPERATOR = 40e-6


def time_of(record: Record, costs: list[Cost]) -> str:
    share, [first, *others] = record.share(costs), by_line(costs)
    said = f"{share:.0%} of the time, {format_seconds(share * record.step_seconds)} a step"
    if others and record.share(first) < 0.8 * share:
        said += f", and this line alone {record.share(first):.0%}"
    every = round(first[0].every or 0)
    return f"{said}. It runs about once in {every:,} steps." if every > 1 else f"{said}."


def data(record: Record) -> Iterator[Finding]:
    costs = record.work_of("data")
    if (share := record.price(costs)) >= DATA:
        yield loading(record, f"Getting batches takes {time_of(record, costs)}", share)


def loading(record: Record, evidence: str, share: float) -> Finding:
    """With the advice that fits where the loader was seen to be."""
    costs, restarts, name = record.work_of("data"), record.costs_of("restarting"), "batches"
    top = max(costs, key=lambda cost: cost.seconds, default=None)
    if restarts and (record.share(restarts) > 0.3 * share or (top and top.every)):
        name = "start-up"
    elif record.costs_of("workers"):
        name = "workers"
    elif top and top.activity == "fetching":
        name = "stacking" if top.function == "DataLoader" else "samples"
    return finding(name, share, costs, loading=evidence)


def host(record: Record) -> Iterator[Finding]:
    groups = {
        chore or "host": [cost for cost in record.costs_of("other") if cost.activity == chore]
        for chore in ("saving", "validation", "logging", "")
    }
    # Where several chores are small and add up, the largest is worth naming.
    largest = max(groups.values(), key=record.share)
    together = record.price([cost for costs in groups.values() for cost in costs])
    for name, costs in groups.items():
        if record.price(costs) >= HOST or (costs is largest and together >= 1.5 * HOST):
            yield finding(name, record.price(costs), costs, time=time_of(record, costs))


def optimizer(record: Record) -> Iterator[Finding]:
    costs = record.work_of("optimizer")
    if (share := record.price(costs)) >= OPTIMIZER:
        name = "unfused" if record.can_fuse else "optimizer"
        yield finding(name, share, costs, time=time_of(record, costs), optimizer=record.optimizer)


def overhead(record: Record) -> Iterator[Finding]:
    framework = record.costs_of("framework")
    if (share := record.price(framework)) >= OVERHEAD:
        yield finding("framework", share, None, time=time_of(record, framework))
    share, window = record.share(record.work_of("forward", "backward")), record.window
    if window:
        explained = window.sync + window.communication + window.transfer
        share = min(share, _unexplained(record) - explained / record.step_seconds)
    elif record.device != "cpu" or share * record.step_seconds > SMALL_OPERATOR * record.operators:
        return
    # Where much goes on outside the model, the operators that were counted may be there.
    if share >= OVERHEAD and (window or record.share(record.costs_of("other")) < HOST):
        yield small_operators(record, share)


def small_operators(record: Record, share: float) -> Finding:
    name, count = ("launches", record.window.kernels) if record.window else ("overhead", 0)
    return finding(name, share, record.work_of("forward"), count=count)


def waits(record: Record) -> Iterator[Finding]:
    collectives, waiting = record.costs_of("communication"), record.costs_of("waiting")
    shares = {"communication": record.share(collectives)}
    if window := record.window:
        # A rank that waits for another's profiler to start does so inside a collective.
        shares["communication"] = min(
            window.communication / record.step_seconds, _unexplained(record)
        )
        shares["sync"] = min(window.sync / record.step_seconds, record.idle_share)
        shares["copies"] = min(window.transfer / record.step_seconds, record.idle_share)
    for name, share in shares.items():
        if share >= WAIT:
            yield finding(name, share, collectives if name == "communication" else waiting)


def _unexplained(record: Record) -> float:
    """The share of the time in which a GPU idles, and the host has no work outside the model."""
    return record.idle_share - record.share(record.work_of("data", "compile", "other"))


def compute(record: Record, share: float) -> Finding:
    name, kernel = ("busy-gpu", record.window.top_kernel[:60]) if record.window else ("compute", "")
    return finding(name, share, None, kernel=kernel)
