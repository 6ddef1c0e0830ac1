"""The events of a trace file or of a profiler, sorted into kinds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.inspecting.traces import files
from stepwatch.inspecting.traces.chrome_json import Arguments, Document, Event, decode
from stepwatch.inspecting.traces.rows import NO_LINK, Rows, numbered

# Each category, in its spellings since 2020. Annotations and waits that are drawn on a GPU's
# track are left out on purpose: they span its idle time.
KINDS = {
    "kernel": "kernels",
    **dict.fromkeys(["gpu_memcpy", "memcpy", "gpu_memset", "memset"], "copies"),
    "runtime": "calls",
    **dict.fromkeys(["cpu_op", "operator", "cpu_function"], "operators"),
    "user_annotation": "labels",
    "cuda_profiler_range": "counters",
}
# These hold no work: Python frames, the profiler's own spans, and what is drawn on a GPU's track.
IGNORED = re.compile(r"python_function|trace|overhead|.*_sync|gpu_user_annotation|.*_event_record")
# In a live profile: a Python frame, or the profiler's or the driver's own housekeeping.
NO_OPERATOR = re.compile(r"<|nn\.Module: |.*\(\d+\): |.* (Request|Loading|Full|Flush)$")
# Microseconds from the middle event. Beyond a day lies a missing timestamp, written as zero.
MAX_OFFSET = 86_400 * 10**6


@dataclass(frozen=True)
class Recording:
    """A trace's events, by kind."""

    kernels: Rows
    copies: Rows
    calls: Rows  # the host's calls to CUDA or HIP
    operators: Rows
    labels: Rows  # from record_function. Older traces file them as operators.
    counters: Rows
    gpus: dict[str, str]  # their names, by id
    notices: list[str]
    unknown: list[str]  # the categories that were left out, which may be another device's work


def from_file(path: Path, max_bytes: int) -> Recording:
    try:
        document, notices = decode(files.content_of(path, max_bytes), path)
    except MemoryError:
        raise files.TraceError(
            f"There is not enough memory to read {path}, which takes about three times its "
            "unpacked size. Profile fewer steps or without stacks, or use a larger machine."
        ) from None
    if isinstance(document, list):
        document = Document(document)
    if document.traceEvents is None:
        raise files.TraceError(f"{path} is JSON, but has no traceEvents. {files.EXPORT}")
    listed = document.deviceProperties if isinstance(document.deviceProperties, list) else []
    gpus = {str(gpu.get("id")): str(gpu.get("name", "")) for gpu in listed if isinstance(gpu, dict)}
    return _recording_of(document.traceEvents, gpus, notices, str(path))


def from_profiler(profiler: Any) -> Recording:
    """A stopped profiler's events, from memory, since it can be exported only once."""
    import torch

    from stepwatch._torch.profiler import results_of

    if (results := results_of(profiler)) is None:
        raise files.TraceError(
            "This profiler has no finished recording. Read it after its `with` block. With a "
            "schedule, call step() often enough to reach the active steps."
        )
    events, origin = [], results.trace_start_ns()
    for each in results.events():
        on_gpu = each.device_type() != torch.autograd.DeviceType.CPU
        if category := _category_of(each, on_gpu):
            start, length = (each.start_ns() - origin) / 1000, each.duration_ns() / 1000
            where = each.device_index(), each.device_resource_id()
            link = Arguments(each.correlation_id())
            events.append(Event("X", category, each.name(), *where, start, length, link))
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = {str(index): torch.cuda.get_device_name(index) for index in range(count)}
    return _recording_of(events, gpus, [*_lost_cycles(profiler)], "This profiler")


def _lost_cycles(profiler: Any) -> Iterator[str]:
    schedule, steps = getattr(profiler, "schedule", None), getattr(profiler, "step_num", 0)
    actions = [schedule(step).name for step in range(steps + 1)] if schedule else []
    if "RECORD_AND_SAVE" not in actions:
        return
    after_first_cycle = actions[actions.index("RECORD_AND_SAVE") + 1 :]
    if any(action != "NONE" for action in after_first_cycle):
        yield (
            "The schedule began several cycles, and only the last is read, even with acc_events. "
            "Give the schedule repeat=1, and as many active steps as you want to see."
        )


def _category_of(event: Any, on_gpu: bool) -> str | None:
    name = event.name()
    if on_gpu:
        if event.is_user_annotation() or re.fullmatch(r"\w+ (Sync|Wait Event)", name):
            return None
        return "gpu_memcpy" if name.startswith(("Memcpy", "Memset")) else "kernel"
    if event.is_user_annotation():
        return "user_annotation"
    if re.fullmatch(r"(cuda|cu|hip|ur|ze)[A-Z]\w+", name):
        return "cuda_runtime"
    return None if NO_OPERATOR.match(name) or event.duration_ns() <= 0 else "cpu_op"


def _recording_of(
    events: Iterable[Event], gpus: dict[str, str], notices: list[str], source: str
) -> Recording:
    kinds, unknown = _by_kind(events)
    if unknown:
        listed = ", ".join(f"{count:,} of {name[:40]!a}" for name, count in [*unknown.items()][:5])
        notices.append(
            f"Events of a category that stepwatch does not know were left out: {listed}."
        )
    if not any(kinds.values()):
        raise files.TraceError(
            f"{source} holds no PyTorch operator or GPU kernel. If it is from torch.profiler, run "
            "the model inside the `with` block, and during a schedule's active steps. "
            + " ".join(notices)
        )
    starts = {kind: np.array([event.ts for event in kinds[kind]], float) for kind in kinds}
    origin = _middle_of(np.concatenate(list(starts.values())))
    strings: dict[str, int] = {}
    columns = {}
    for kind, members in kinds.items():
        start, length = starts[kind] - origin, np.array([event.dur for event in members], float)
        usable = (length >= 0) & (np.abs(start) + length < MAX_OFFSET)
        if not usable.all():
            notices.append(f"{(~usable).sum():,} {kind} have no usable time, and were left out.")
        spans = np.rint(1000 * np.stack([start[usable], length[usable]], axis=1)).astype(np.int64)
        spans[:, 1] += spans[:, 0]
        # An operator's thread matters only in older traces, where it may be a label.
        with_threads = kind != "operators" or not kinds["labels"]
        names, places, links = _columns_of(members, kind, strings, with_threads)
        columns[kind] = names[usable], places[usable], links[usable], spans
    rows = {kind: Rows(list(strings), *each) for kind, each in columns.items()}
    return Recording(**rows, gpus=gpus, notices=notices, unknown=list(unknown))


def _by_kind(events: Iterable[Event]) -> tuple[dict[str, list[Event]], dict[str, int]]:
    """The events of each kind, and the number in each category that is not known."""
    by_category = defaultdict(list)
    for event in events:
        if event.ph == "X":
            by_category[event.cat].append(event)
    kinds: dict[str, list[Event]] = {kind: [] for kind in KINDS.values()}
    unknown: dict[str, int] = {}
    for category, members in by_category.items():
        if category is None:  # The legacy profiler wrote none, and named its one process.
            kinds["operators"] += [each for each in members if each.pid == "CPU functions"]
        elif category.lower() in KINDS:
            kinds[KINDS[category.lower()]] += members
        elif category.endswith(("_runtime", "_driver")):  # as Intel's and Meta's devices have
            kinds["calls"] += members
        elif not IGNORED.fullmatch(category.lower()):
            unknown[category] = len(members)
    return kinds, unknown


def _middle_of(times: NDArray[np.float64]) -> float:
    """The time to count from. The earliest could be a missing timestamp, written as zero."""
    times = times[np.isfinite(times)]
    return float(np.floor(np.quantile(times, 0.5, method="higher"))) if len(times) else 0.0


def _columns_of(
    events: list[Event], kind: str, strings: dict[str, int], with_threads: bool
) -> list[NDArray[np.int64]]:
    """The events' names, places and links, as `Rows` holds them."""
    places = links = np.full(len(events), NO_LINK, np.int64)
    if kind in ("kernels", "copies", "calls"):
        nothing = Arguments()
        arguments = [each.args or nothing for each in events]
        numbers = [NO_LINK if each.correlation is None else each.correlation for each in arguments]
        links = np.array(numbers, np.int64)
    if kind in ("kernels", "copies"):
        pairs = zip(events, arguments, strict=True)
        devices = [event.pid if args.device is None else args.device for event, args in pairs]
        places = numbered(devices, strings)
    elif with_threads:
        places = numbered([each.tid for each in events], strings)
    return [numbered([each.name for each in events], strings), places, links]
