"""The watcher's findings, with the shares and the prices that the experiments add."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stepwatch._core.call_stack import quoted
from stepwatch._core.display import format_seconds
from stepwatch.profiler.diagnosis.experiments import Evidence
from stepwatch.profiler.rules import costs, judging
from stepwatch.profiler.rules.finding import Finding as Finding
from stepwatch.profiler.rules.finding import finding, gain_of

WORTH_SAYING = 0.1  # of the time
HOST = ("other", "compile", "anomaly")


def shares_of(found: Evidence) -> dict[str, float]:
    """How a batch's time divides. What no measurement explains is "other"."""
    data, whole = _data_seconds(found)
    parts = _parts_of_a_step(found)
    # A loop that is slower than its parts, with no wait to show for it, is not explained by them.
    explained = min(whole - data, found.step * 1.25)
    whole += found.doubtful
    shares = {cause: share * explained / whole for cause, share in parts.items()}
    shares["data"] = shares.get("data", 0) + data / whole
    shares["other"] = max(0.0, 1 - sum(v for cause, v in shares.items() if cause != "other"))
    return shares


def findings_of(found: Evidence, shares: dict[str, float], loader: Any) -> list[Finding]:
    """The most valuable first."""
    record, anomaly = found.record, _anomaly_share(found, shares)
    # These are priced by experiment or by the profile, however few samples the watcher has.
    priced = ("data", "start-up", "overhead", "compute", "sync", "communication")
    findings = [each for each in judging.findings_of(record) if each.kind not in priced]
    for at, each in enumerate(findings):
        if each.evidence.startswith("Anomaly") and found.without_anomaly:
            on, off = map(format_seconds, (found.step, found.without_anomaly))
            evidence = f"Anomaly mode is on. The step takes {on} with it, and {off} without."
            findings[at] = replace(
                each, evidence=evidence, share=anomaly, max_speedup=gain_of(anomaly)
            )
    small = shares.get("overhead", 0) - anomaly - record.price(record.work_of(*HOST))
    findings += [costs.small_operators(record, small)] * (small >= WORTH_SAYING)
    findings = judging.ranked(
        [*findings, *costs.waits(record), *_loading(found, shares["data"], loader)]
    )
    if (share := shares.get("compute", 0)) >= WORTH_SAYING:
        # Waste can be removed, and arithmetic only reduced, so it follows any waste that matters.
        first = sum(each.share is None or each.share >= 0.2 or share < 0.55 for each in findings)
        findings.insert(first, replace(costs.compute(record, share), max_speedup=gain_of(share)))
    if found.syncs and "sync" not in [each.kind for each in findings]:
        line = max(found.syncs, key=lambda sync: sync.count)
        place = quoted(line, line.library).rstrip(",")
        place += f", and at {len(found.syncs) - 1} more that .syncs lists" * (len(found.syncs) > 1)
        waits = "The host waits" if record.window else "On a GPU, the host would wait"
        price = shares.get("sync", 0) if record.window else None
        findings.append(finding("syncs-listed", price, line, waits=waits, place=place))
    return findings


def _data_seconds(found: Evidence) -> tuple[float, float]:
    """What the loader adds to a batch's time, and that whole time."""
    if found.both is None or found.waited is None:
        added = found.startup if found.loader is None else found.loader
        # With no steady measurement, a slow first batch could be start-up or could be the rule.
        return 0.0 if found.loader is None else added, found.step + added
    extra = max(found.both - found.step, 0)
    # Workers can also slow the step without a wait, by taking its cores.
    possible = max(found.waited, (found.loader or 0) if found.workers else 0)
    # A GPU can work through a wait, and a CPU cannot.
    certain = found.waited if found.device.type == "cpu" else 0
    return max(certain, min(extra, possible)), found.both


def _parts_of_a_step(found: Evidence) -> dict[str, float]:
    record, on_cpu = found.record, found.device.type == "cpu"
    plain = min(found.without_anomaly or found.step, found.step)
    parts = {"overhead": found.step - plain}
    # The watcher saw every step, so it knows of work that a profile of five may miss.
    watched = on_cpu and record.samples >= judging.FEWEST_SAMPLES and not record.switches
    whole = (1 - record.share(record.costs_of("data"))) or 1
    operators = plain * (1 - record.share(record.work_of(*HOST)) / whole) if watched else plain
    if found.trace is None or not found.trace.shares:
        parts |= {"overhead": plain - operators, "compute": operators} if watched else {}
        return {cause: seconds / found.step for cause, seconds in parts.items()}
    # The profiler slows the host and not the arithmetic. So busy time is taken from the profile,
    # and the rest of an unprofiled step is divided as the profile's gaps are.
    shares, profiled = found.trace.shares, found.trace._seconds / found.trace.step_count
    busy = {it: shares.get(it, 0) * profiled for it in ("compute", "communication", "data")}
    if on_cpu:
        busy["compute"] += max(operators - profiled * (1 - shares["other"]), 0)
    scale = min(1, operators / (sum(busy.values()) or 1))
    scale = plain / profiled if profiled < plain and not on_cpu else scale
    parts |= {cause: scale * seconds for cause, seconds in busy.items()}
    idle = plain - scale * sum(busy.values())
    # The step is known not to be the loader, so its unlabelled host time is overhead too.
    sync, host = shares.get("sync", 0), shares["overhead"] + shares["other"]
    parts["sync"] = min(idle, sync * profiled)
    parts["overhead" if host else "compute"] += idle - parts["sync"]
    if "anomaly" in record.switches and not found.without_anomaly and on_cpu:
        del parts["compute"]  # Its stack traces are taken inside operators, and look like work.
    return {cause: seconds / found.step for cause, seconds in parts.items()}


def _anomaly_share(found: Evidence, shares: dict[str, float]) -> float:
    saved = max(0, 1 - (found.without_anomaly or found.step) / found.step)
    return min(saved * (1 - shares["data"]), shares.get("overhead", 0))


def _loading(found: Evidence, share: float, loader: Any) -> Iterator[Finding]:
    data, whole = _data_seconds(found)
    if share >= WORTH_SAYING and 2 * data >= share * whole:  # and not mostly copies to the GPU
        evidence = f"The loader adds {format_seconds(data)} to each step."
        loading = costs.loading(found.record, evidence, share)
        yield replace(loading, kind="data", max_speedup=gain_of(share))  # by experiment
    # Where epochs restarted while we timed, their start-up is in the wait already.
    if found.workers and not getattr(loader, "persistent_workers", True) and not found.restarts:
        try:
            share = found.startup / (found.startup + len(loader) * whole)
        except TypeError:
            return
        if share >= WORTH_SAYING:
            wait = f"The first batch took {format_seconds(found.startup)}."
            yield replace(
                finding("start-up", share, None, loading=wait), max_speedup=gain_of(share)
            )
