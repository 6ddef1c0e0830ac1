"""`read_trace`: from a recording to totals and a verdict."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from stepwatch._core.display import format_seconds, printable
from stepwatch.inspecting.traces import causes, events
from stepwatch.inspecting.traces.files import MAX_BYTES
from stepwatch.inspecting.traces.result import DeviceTime, Kernel, Trace
from stepwatch.inspecting.traces.rows import Rows
from stepwatch.inspecting.traces.spans import Spans, hull, lengths, total, union, within, without
from stepwatch.inspecting.verdict import Bottleneck, bottleneck_of, in_words

TOP_KERNELS = 10
MIN_OUTSIDE_SHARE = 0.1  # Less time than this outside the GPU's span is not mentioned.
MIN_KERNELS = 8  # to call idle time a pattern
DEVICE_CATEGORY = r"(?i)[gnthx]pu|mtia|kernel|device|privateuse"  # in the name of a category
WHY_UNCLEAR = (
    "Unexplained time is a long operator on the host, code with no operator in it (such as a "
    "loader of your own), or a wait for work that was not recorded. Look at it with plot()."
)


def read_trace(path: Any, *, max_bytes: int = MAX_BYTES) -> Trace:
    """Say where the time went in a ``torch.profiler`` recording, and what limits the run.

    Args:
        path: A Chrome trace, gzipped or not, or a profiler that has stopped. The profiler can
            still be exported afterwards.
        max_bytes: Refuse a file that unpacks to more than this; 4 GiB by default.

    Raises:
        ValueError: The file is empty, truncated, too large or no trace. The message says which.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}.")
    if isinstance(path, str | os.PathLike):
        return summary_of(events.from_file(Path(path).expanduser(), max_bytes))
    if not hasattr(path, "export_chrome_trace"):
        raise TypeError(
            f"read_trace takes a file's path or a torch.profiler.profile, not a "
            f"{type(path).__name__}."
        )
    return summary_of(events.from_profiler(path))


def summary_of(recording: events.Recording, on_cpu: bool = False) -> Trace:
    """Add up a recording. `on_cpu` says that the run is known to have used no GPU."""
    host, work = causes.host_of(recording), recording.kernels + recording.copies
    span, notices = hull(work.spans), list(recording.notices)
    devices: dict[str, DeviceTime] = {}
    if len(work):
        # A step's wait for its batch comes before its first kernel, and counts for the verdict.
        window = hull(span, host.steps, host.loader)
        times = {}
        for id, place in sorted((work.texts[each], each) for each in set(work.places.tolist())):
            model = recording.gpus.get(id)
            name = printable(f"GPU {id} ({model})" if model else f"GPU {id}")
            devices[name], times[name] = _device_time(recording, place, host, span, window)
        busiest = max(devices, key=lambda name: devices[name].busy_seconds)
    else:
        busiest = "CPU"
        times = {busiest: causes.cpu_time_by_cause(recording, host)}

    amounts = Counter({cause: total(each) for cause, each in times[busiest].items()})
    amounts["data"] += amounts.pop("transfer", 0)
    shares = {cause: length / (amounts.total() or 1) for cause, length in amounts.items()}
    seconds = amounts.total() / 1e9
    bottleneck: Bottleneck = bottleneck_of(shares)
    evidence = f"The time of {busiest if devices else 'the CPU'}: {in_words(shares) or 'none'}."
    outside = _seconds(without(union(*times[busiest].values()), span)) if devices else 0
    if outside > MIN_OUTSIDE_SHARE * seconds:
        evidence += (
            f" That covers {format_seconds(seconds)}, of which {format_seconds(outside)} came "
            "before the first GPU work or after the last."
        )
    if doubt := _reason_to_doubt(recording, bottleneck, on_cpu):
        bottleneck, evidence = "unclear", doubt
        if not devices:
            shares, times = {}, {}
    elif bottleneck == "unclear":
        evidence += f" {WHY_UNCLEAR if shares['other'] > 0.2 else 'No one cause stands out.'}"
    if unlinked := np.count_nonzero(~work.linked_to(host.launches)):
        notices.append(
            f"{unlinked:,} of {len(work):,} kernels and copies have no launch on record."
        )
    return Trace(
        bottleneck=bottleneck,
        evidence=evidence,
        shares=shares,
        kernel_count=len(recording.kernels),
        step_count=len(host.steps),
        span_seconds=_seconds(span) if devices else None,
        busy_seconds=_seconds(union(work.spans)),
        loader_seconds=_seconds(host.loader),
        sync_seconds=_seconds(host.waits),
        devices=devices,
        top_kernels=_top_kernels(recording.kernels if devices else _outermost(recording.operators)),
        notices=tuple(notices),
        _lanes=causes.Lanes(host.steps, host.loader, host.waits, union(host.working), times),
        _seconds=seconds,
    )


def _device_time(
    recording: events.Recording, place: int, host: causes.Host, span: Spans, window: Spans
) -> tuple[DeviceTime, dict[str, Spans]]:
    kernels, copies = (rows[rows.places == place] for rows in (recording.kernels, recording.copies))
    before = union(np.array([[window.min(), span.min()]]))
    busy = causes.busy_by_kind(kernels, copies)
    idle = causes.idle_by_cause(kernels + copies, host, window, before)
    running = union(*busy.values())
    found = DeviceTime(
        busy_seconds=_seconds(running),
        idle_seconds=_seconds(without(union(span), running)),
        idle={cause: _seconds(within(each, union(span))) for cause, each in idle.items()},
        communication_seconds=_seconds(union(kernels.named(causes.COLLECTIVE).spans)),
        exposed_communication_seconds=_seconds(busy["communication"]),
        exposed_transfer_seconds=_seconds(busy["transfer"]),
    )
    return found, busy | idle


def _reason_to_doubt(recording: events.Recording, bottleneck: str, on_cpu: bool) -> str | None:
    """Why the shares cannot be trusted, if they cannot."""
    work = len(recording.kernels) + len(recording.copies)
    if work:
        if bottleneck in ("overhead", "sync") and work < MIN_KERNELS:
            return f"{work} kernels and copies are too few to show a pattern. Profile whole steps."
    elif recording.unknown and (
        len(recording.calls) or re.search(DEVICE_CATEGORY, " ".join(recording.unknown))
    ):
        return "The work ran on a kind of device whose events stepwatch cannot read."
    elif len(recording.counters):
        return (
            "The profiler read hardware counters, and in that mode records no kernel's time. "
            "Profile again without experimental_config."
        )
    elif len(recording.calls.named("Launch")):
        return (
            "The host launched GPU work, but none was recorded. The profiler may not have been "
            "able to load CUPTI, or another profiler held it."
        )
    elif recording.gpus and not on_cpu and not len(recording.calls) and bottleneck != "data":
        return (
            "The machine has a GPU, and only the CPU was recorded. Add ProfilerActivity.CUDA to "
            "the activities, even if the model is on the CPU."
        )
    elif not len(recording.operators.named(causes.ARITHMETIC)):
        return (
            "The trace holds no operator that does arithmetic. A schedule keeps only its last "
            "cycle, which may have begun as the loop ended. Give it repeat=1."
        )
    return None


def _outermost(operators: Rows) -> Rows:
    """The ATen operators that do not lie inside another."""
    rows = operators.named(r"^aten::")
    order = np.lexsort((-rows.spans[:, 1], rows.spans[:, 0]))
    reach = np.maximum.accumulate(np.concatenate([[causes.NO_TIME], rows.spans[order, 1]]))[:-1]
    return rows[order[rows.spans[order, 1] > reach]]


def _top_kernels(rows: Rows) -> tuple[Kernel, ...]:
    counts, times = np.bincount(rows.names), np.bincount(rows.names, lengths(rows.spans))
    longest = [each for each in np.argsort(-times, kind="stable") if counts[each]][:TOP_KERNELS]
    return tuple(
        Kernel(printable(rows.texts[each]), int(counts[each]), float(times[each]) / 1e9)
        for each in longest
    )


def _seconds(spans: Spans) -> float:
    return total(spans) / 1e9
