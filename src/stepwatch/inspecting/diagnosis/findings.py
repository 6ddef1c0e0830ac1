"""From measurements to shares of a batch's time, and to findings that say what to try."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stepwatch.inspecting.diagnosis.experiments import Evidence
from stepwatch.measuring.display import format_seconds
from stepwatch.measuring.notices import switch_notices

WORTH_SAYING = 0.1  # of the time
CHAPTERS = {
    "switch": "Debug-API myths",
    "data": "Data loading",
    "start-up": "Data loading",
    "overhead": "CUDA graphs",
    "sync": "Asynchronous timing",
    "compute": "AMP and TF32",
    "communication": "Reading a profile",
}


@dataclass(frozen=True)
class Finding:
    """One thing that costs time.

    Attributes:
        kind: ``"data"``, ``"overhead"``, ``"sync"``, ``"compute"`` or ``"communication"``; or
            ``"switch"`` for a debug switch, or ``"start-up"`` for workers that restart each epoch.
        evidence: What was measured.
        max_speedup: How much faster the loop would be if this cost nothing and all else stayed the
            same. None where that was not measured.
        advice: The next thing to try.
        chapter: The title of the chapter that explains it.
    """

    kind: str
    evidence: str
    max_speedup: float | None
    advice: str
    chapter: str


def shares_of(found: Evidence) -> dict[str, float]:
    """How a batch's time divides. What no measurement explains is "other"."""
    data, whole = _data_seconds(found)
    parts = _parts_of_a_step(found)
    # A loop that is slower than its parts, with no wait to show for it, is not explained by them.
    explained = min(whole - data, found.step * 1.25)
    shares = {cause: share * explained / whole for cause, share in parts.items()}
    shares["data"] = shares.get("data", 0) + data / whole
    shares["other"] = max(0.0, 1 - sum(v for cause, v in shares.items() if cause != "other"))
    return shares


def findings_of(found: Evidence, shares: dict[str, float], loader: Any) -> list[Finding]:
    """The most valuable first."""
    findings = [*_switches(found, shares), *_start_up(found, loader)]
    describe = {"data": _data, "overhead": _overhead, "sync": _sync, "compute": _compute}
    describe["communication"] = _communication
    for cause, words in describe.items():
        share = shares.get(cause, 0) - (cause == "overhead") * _anomaly_share(found, shares)
        if share >= WORTH_SAYING:
            evidence, advice = words(found)
            findings.append(Finding(cause, evidence, _gain(share), advice, CHAPTERS[cause]))
    if found.syncs and shares.get("sync", 0) < WORTH_SAYING:
        evidence, advice = _sync(found)
        gain = _gain(shares.get("sync", 0)) if found.on_gpu and found.trace else None
        findings.append(Finding("sync", evidence, gain, advice, CHAPTERS["sync"]))
    return sorted(findings, key=_worth, reverse=True)


def _worth(finding: Finding) -> float:
    """A switch that could not be priced goes first, since it distorts the rest."""
    return finding.max_speedup or (math.inf if finding.kind == "switch" else 0)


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
    certain = 0 if found.on_gpu else found.waited
    return max(certain, min(extra, possible)), found.both


def _parts_of_a_step(found: Evidence) -> dict[str, float]:
    plain = min(found.without_anomaly or found.step, found.step)
    parts = {"overhead": found.step - plain}
    if found.trace is None or found.profiled is None or not found.trace.shares:
        return {"overhead": parts["overhead"] / found.step}
    # The profiler slows the host and not the arithmetic. So busy time is taken from the profile,
    # and the rest of an unprofiled step is divided as the profile's gaps are.
    shares = found.trace.shares
    busy = {
        cause: shares.get(cause, 0) * found.profiled
        for cause in ("compute", "communication", "data")
    }
    scale = (
        plain / found.profiled
        if found.profiled < plain
        else min(1, plain / (sum(busy.values()) or 1))
    )
    parts |= {cause: scale * seconds for cause, seconds in busy.items()}
    idle = plain - scale * sum(busy.values())
    # The step is known not to be the loader, so its unlabelled host time is overhead too.
    sync, host = shares.get("sync", 0), shares["overhead"] + shares["other"]
    parts["sync"] = min(idle, sync * found.profiled)
    parts["overhead" if host else "compute"] += idle - parts["sync"]
    if found.forces_anomaly and not found.on_gpu:
        del parts["compute"]  # Its stack traces are taken inside operators, and look like work.
    return {cause: seconds / found.step for cause, seconds in parts.items()}


def _anomaly_share(found: Evidence, shares: dict[str, float]) -> float:
    saved = max(0, 1 - (found.without_anomaly or found.step) / found.step)
    return min(saved * (1 - shares["data"]), shares["overhead"])


def _gain(share: float) -> float:
    return 1 / (1 - share) if share < 1 else math.inf


def _switches(found: Evidence, shares: dict[str, float]) -> Iterator[Finding]:
    if found.forces_anomaly:
        evidence = "The step turns anomaly mode on, so its cost could not be measured."
        advice = "Take detect_anomaly out of the step, and diagnose again."
        yield Finding("switch", evidence, None, advice, CHAPTERS["switch"])
    for notice in switch_notices([found.switches]):
        if notice.kind == "anomaly" and found.forces_anomaly:
            continue
        evidence, gain = notice.message, None
        if notice.kind == "anomaly" and found.without_anomaly:
            on, off = map(format_seconds, (found.step, found.without_anomaly))
            evidence = f"Anomaly mode is on. The step takes {on} with it, and {off} without."
            gain = _gain(_anomaly_share(found, shares))
        yield Finding("switch", evidence, gain, notice.remedy, CHAPTERS["switch"])


def _start_up(found: Evidence, loader: Any) -> Iterator[Finding]:
    """Where epochs restarted while we timed, their start-up is in the wait already."""
    if found.workers and not getattr(loader, "persistent_workers", True) and not found.restarts:
        try:
            epoch = found.startup + len(loader) * (found.both or found.step)
        except TypeError:
            return
        if (share := found.startup / epoch) >= WORTH_SAYING:
            evidence = f"Each epoch waits {format_seconds(found.startup)} for its workers to start."
            advice = "Pass persistent_workers=True."
            yield Finding("start-up", evidence, _gain(share), advice, CHAPTERS["start-up"])


def _data(found: Evidence) -> tuple[str, str]:
    data, _ = _data_seconds(found)
    copying = _parts_of_a_step(found).get("data", 0) * found.step
    if copying > data:
        return (
            f"For {format_seconds(copying)} of each step, only data is being moved or loaded.",
            "Copy small dtypes and widen them on the GPU, pin the memory, or keep the data there.",
        )
    evidence = f"The loader adds {format_seconds(data)} to each step."
    if found.workers and found.restarts:
        return evidence, (
            "Epochs are short, so try persistent_workers=True or no workers. Then make each sample "
            "cheaper to load."
        )
    return evidence, (
        "Make each sample cheaper: decode and resize once, and augment whole batches. Then see "
        f"what {'other numbers of ' * bool(found.workers)}workers give, with sw.sweep_workers."
    )


def _overhead(found: Evidence) -> tuple[str, str]:
    assert found.trace is not None
    trace = found.trace
    if trace.shares["other"] > trace.shares["overhead"]:
        return (
            "The step spends long stretches in code that is no PyTorch operator.",
            "Log, save and compute metrics less often. A profile with stacks shows the lines.",
        )
    if found.on_gpu:
        kernels = round(trace.kernel_count / trace.step_count)
        return (
            f"The GPU waits while the host launches {kernels:,} kernels a step.",
            "Raise the batch size, use a fused optimizer, or replay the step with sw.graph_step.",
        )
    return (
        "The step's operators are so small that calling them takes longer than their arithmetic.",
        "Raise the batch size, batch what Python loops over, and use a fused optimizer.",
    )


def _sync(found: Evidence) -> tuple[str, str]:
    places = ", ".join(f"`{sync.code}` ({sync.place})" for sync in (found.syncs or [])[:3])
    if not found.on_gpu:
        evidence = f"It costs nothing here, but on a GPU the host would wait at {places}."
    else:
        evidence = f"The host waits for the GPU at {places or 'an explicit synchronize or a copy'}."
    return evidence, "Keep values on the device, and read them once every many steps."


def _compute(found: Evidence) -> tuple[str, str]:
    assert found.trace is not None
    top = (
        f" The most goes to {found.trace.top_kernels[0].name[:60]}."
        if found.trace.top_kernels
        else ""
    )
    evidence = f"The {'GPU' if found.on_gpu else 'CPU'} is busy with arithmetic.{top}"
    return evidence, (
        "Do less of it, or do it more cheaply: try sw.compare_precision, torch.compile"
        f"{'' if found.on_gpu else ' and a GPU'}."
    )


def _communication(found: Evidence) -> tuple[str, str]:
    return (
        "Collectives run with no arithmetic beside them.",
        "Raise the batch size, or accumulate gradients between them.",
    )
