"""What a device was doing at each moment of a trace, and if nothing, why."""

from dataclasses import dataclass

import numpy as np

from stepwatch.inspecting.traces.events import Recording
from stepwatch.inspecting.traces.rows import Rows
from stepwatch.inspecting.traces.spans import (
    Spans,
    hull,
    lengths,
    stretches,
    union,
    within,
    without,
)

COLLECTIVE = r"(?i)^(void )?(nccl|rccl|msccl)"
TRANSFER = r"(?i)Memcpy ?(HtoD|DtoH)|Copy(HostToDevice|DeviceToHost)"
WAIT = (
    r"(Stream|Device|Event|Ctx|Host)Synchronize|^ur(EventWait|QueueFinish)$"
    r"|^(cuda|hip)(Free|Memcpy(WithStream)?)$"
)
ARITHMETIC = r"^(?!autograd::|torch::|c10d::)\w+::|Compiled|^triton_|^cpp_fused"
# Nanoseconds. A host that starts and ends no operator for this long is not busy dispatching.
MAX_DISPATCH_GAP = 1_000_000
# Work that is queued already starts within this time, unless something else holds the device.
QUEUE_LATENCY = 100_000
# On a CPU, the first part of each stretch inside an operator is dispatch, and not arithmetic.
# That part is this many times the median stretch, kept within this range of nanoseconds.
DISPATCH_MEDIANS, DISPATCH_RANGE = 5, (10_000, 30_000)
NO_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Lanes:
    """What the timeline draws."""

    steps: Spans
    loader: Spans  # the host waits for a DataLoader
    waits: Spans  # the host waits for the GPU
    working: Spans  # the host is in an operator
    times: dict[str, dict[str, Spans]]  # for each device, by cause


@dataclass(frozen=True)
class Host:
    """What the host did. The first four fields are as in `Lanes`."""

    steps: Spans
    loader: Spans
    waits: Spans
    working: Spans
    silent: Spans  # no operator starts or ends
    launches: Rows  # in the order of their links


def host_of(recording: Recording) -> Host:
    operators, calls = recording.operators + recording.labels, recording.calls
    labels = operators.named(r"^(ProfilerStep|Optimizer\.step#|enumerate\(Data)")
    steps, loader = labels.named("^ProfilerStep"), labels.named("^enumerate")
    # A prefetching thread waits for its loader all the time, and holds nobody up.
    if len(training := steps + labels.named("^Optimizer")):
        loader = loader.same_place_as(training)
    launches = calls[calls.linked_to(recording.kernels + recording.copies)]
    # A copy to or from pageable memory blocks the host, whatever the call's name.
    waits = calls[calls.match(WAIT) | calls.linked_to(recording.copies.named("Pageable"))]
    quiet = stretches(operators.spans, calls.spans)
    return Host(
        steps=steps.spans[np.argsort(steps.spans[:, 0])],
        loader=union(loader.spans),
        waits=union(waits.same_place_as(launches).spans),
        working=np.concatenate([operators.spans[operators.match("::")], calls.spans]),
        silent=union(quiet[lengths(quiet) > MAX_DISPATCH_GAP]),
        launches=launches[np.argsort(launches.links)],
    )


def busy_by_kind(kernels: Rows, copies: Rows) -> dict[str, Spans]:
    """A GPU's busy time. Communication and transfers count only where no other work runs."""
    collective, moves = kernels.match(COLLECTIVE), copies.match(TRANSFER)
    compute = union(kernels.spans[~collective], copies.spans[~moves])
    communication = without(union(kernels.spans[collective]), compute)
    transfer = without(union(copies.spans[moves]), compute, communication)
    return {"compute": compute, "communication": communication, "transfer": transfer}


def idle_by_cause(work: Rows, host: Host, window: Spans, before: Spans) -> dict[str, Spans]:
    """A GPU's idle time by cause. `before` is the part of `window` before any GPU's first work."""
    busy = union(work.spans)
    gaps = without(window, busy)
    # When the work that ends each gap was launched. Before that, the device had nothing to run.
    work, calls = work[np.argsort(work.spans[:, 0], kind="stable")], host.launches
    launch_ends = np.append(calls.spans[:, 1], NO_TIME)[np.searchsorted(calls.links, work.links)]
    after_last_work = window.max() if len(calls) else NO_TIME
    launches = np.append(np.where(work.linked_to(calls), launch_ends, NO_TIME), after_last_work)
    launch = launches[np.searchsorted(work.spans[:, 0], gaps[:, 1])]
    known, launched_at = launch != NO_TIME, np.clip(launch, gaps[:, 0], gaps[:, 1])
    starved = union(np.stack([gaps[:, 0], launched_at], axis=1)[known])  # nothing to run
    queued = np.stack([launched_at, gaps[:, 1]], axis=1)  # launched, and not yet running

    data = within(union(starved, gaps[~known]), host.loader)
    lead = _lost_lead(without(starved, host.waits), within(host.waits, busy))
    # A host that waits long for an idle device is waiting for something that was not recorded.
    waking = within(gaps, host.waits)
    sync = without(union(lead, waking[lengths(waking) <= MAX_DISPATCH_GAP]), data, before)
    latency = queued[known & (lengths(queued) <= QUEUE_LATENCY)]
    overhead = without(union(without(starved, host.silent), latency), data, sync)
    # If the first work was launched well before it ran, or before the recording began, then the
    # device was busy until then with work that was not recorded.
    first = (gaps[:, 1] == work.spans[0, 0]) & (len(calls) > 0)
    backlog = union(queued[first & (lengths(queued) > QUEUE_LATENCY)], gaps[first & ~known])
    other = without(gaps, data, sync, overhead, within(backlog, before))
    return {"data": data, "sync": sync, "overhead": overhead, "other": other}


def cpu_time_by_cause(recording: Recording, host: Host) -> dict[str, Spans]:
    """The time by cause of a run with no GPU, where the host does the arithmetic itself."""
    arithmetic = recording.operators.named(ARITHMETIC)
    operators = recording.operators + recording.labels
    window = hull(host.steps) if len(host.steps) else hull(arithmetic.spans, host.loader)
    pieces = stretches(arithmetic.spans)
    typical = np.median(lengths(pieces)) if len(pieces) else 0
    dispatch = int(np.clip(DISPATCH_MEDIANS * typical, *DISPATCH_RANGE))
    data = within(host.loader, window)
    rest = without(window, data)
    compute = within(within(union(pieces + np.array([dispatch, 0])), union(arithmetic.spans)), rest)
    communication = without(within(union(operators.named("^gloo:").spans), rest), compute)
    rest = without(rest, compute, communication)
    other = without(within(rest, host.silent), arithmetic.spans)
    overhead = without(rest, other)
    found = {"compute": compute, "communication": communication, "data": data}
    return found | {"overhead": overhead, "other": other}


def _lost_lead(starved: Spans, waited: Spans) -> Spans:
    """The idle time that the host would have filled, had it run ahead instead of waiting."""
    earned = np.concatenate([[0], lengths(waited).cumsum()])
    leads = earned[np.searchsorted(waited[:, 1], starved[:, 0], side="right")]
    found, spent = [], 0
    for (start, end), lead in zip(starved.tolist(), leads.tolist(), strict=True):
        if (taken := min(end - start, lead - spent)) > 0:
            found.append((start, start + taken))
            spent += taken
    return np.array(found, np.int64).reshape(-1, 2)
