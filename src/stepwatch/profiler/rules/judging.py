"""From one record, or from a job's, to findings in the order of their worth."""

import math
from dataclasses import replace
from statistics import median

from stepwatch._core.display import format_seconds
from stepwatch.profiler.record import PHASES, Cost, Record, by_line
from stepwatch.profiler.rules import causes, costs
from stepwatch.profiler.rules.finding import Finding, finding, with_safe_ceiling

FEWEST_SAMPLES = 20
LEAK = 0.5  # It ranks as this share of the time.
STRAGGLING = 0.2  # of a step
FROM_SAMPLES = (
    *(causes.recompiles, causes.collections, causes.threads, causes.padding),
    *(costs.data, costs.host, costs.optimizer, costs.overhead, costs.waits),
)


def findings_of(record: Record) -> list[Finding]:
    found = [*causes.switches(record), *causes.memory_growth(record)]
    if record.samples < FEWEST_SAMPLES or not record.costs:
        return ranked(found)
    found += [with_safe_ceiling(it, record.samples) for rule in FROM_SAMPLES for it in rule(record)]
    for slower in causes.slowdown(record):
        found = _explained_by(slower, found)
    arithmetic = record.share(record.work_of("forward", "backward", "optimizer"))
    busy = 1 - record.idle_share if record.window else arithmetic * (record.device == "cpu")
    return ranked(found) if found or busy < 0.5 else [costs.compute(record, busy)]


def ranked(findings: list[Finding]) -> list[Finding]:
    # A leak ends the run, which is worse than a modest loss of time, unless that loss grows too.
    leak = min([LEAK, *(it.share or LEAK for it in findings if it.kind == "slowdown")])
    # A switch with no price goes first, since it distorts every other figure.
    unpriced = {"memory-growth": leak, "switch": math.inf}

    def worth(found: Finding) -> float:
        return unpriced.get(found.kind, -1) if found.share is None else found.share

    return sorted(findings, key=worth, reverse=True)


def slowest_of(records: list[Record]) -> Record:
    return max(records, key=_own_seconds)


def findings_of_job(records: list[Record]) -> list[Finding]:
    """The slowest rank's, since the others wait for it, and any rank's leak or debug switch."""
    slowest = slowest_of(records)
    found = findings_of(slowest)
    if not (others := sorted((it for it in records if it is not slowest), key=_own_seconds)):
        return found
    own, usual = _own_seconds(slowest), median(map(_own_seconds, others))
    if own - usual >= STRAGGLING * slowest.step_seconds and slowest.samples >= FEWEST_SAMPLES:

        def excess(group: list[Cost]) -> float:
            other, line = others[len(others) // 2], group[0].line
            same = [cost for cost in other.work_of(group[0].phase) if cost.line == line]
            return slowest.share(group) - other.share(same)

        blame = max(by_line(slowest.work_of(*PHASES)), key=excess)
        times = {"own": format_seconds(own), "usual": format_seconds(usual)}
        share = (own - usual) / slowest.step_seconds
        found = _explained_by(finding("straggler", share, blame, rank=slowest.rank, **times), found)
    for record in others:
        for each in findings_of(record):
            if each.kind in {"memory-growth", "switch"} - {it.kind for it in found}:
                found.append(replace(each, evidence=f"On rank {record.rank}: {each.evidence}"))
    return ranked(found)


def _explained_by(cause: Finding, findings: list[Finding]) -> list[Finding]:
    """A line that gets slower, or that one rank alone is slow at, is one fault and not two."""
    spot = cause.filename, cause.lineno
    same = [
        it for it in findings if it.kind in ("data", "host") and (it.filename, it.lineno) == spot
    ]
    return [cause, *(it for it in findings if it not in same and it.kind != "compute")]


def _own_seconds(record: Record) -> float:
    """A rank that is early waits in its backward pass, in a collective, or for its GPU."""
    waiting = record.costs_of("backward", "communication", "waiting")
    return record.step_seconds * (1 - record.share(waiting))
