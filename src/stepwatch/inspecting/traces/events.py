"""The events of a trace file or of a profiler, sorted into kinds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stepwatch.inspecting.traces import files
from stepwatch.inspecting.traces.repair import repaired
from stepwatch.inspecting.traces.rows import NO_LINK, Rows, Words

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
REPAIRED = "The file was not valid JSON. Its broken values were mended; no time changed."
# In a live profile: a Python frame, or the profiler's or the driver's own housekeeping.
NO_OPERATOR = re.compile(r"<|nn\.Module: |.*\(\d+\): |.* (Request|Loading|Full|Flush)$")
LIST_OF_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
SEAM_OF_LISTS = re.compile(rb'\}\s*\]\s*\[\s*\{\s*"')
# Microseconds from the middle event. Beyond a day lies a missing timestamp, written as zero.
FARTHEST = 86_400 * 10**6


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    device: int | str | None = None


class Event(msgspec.Struct, gc=False):
    """Only these fields are decoded, which is where the speed comes from."""

    ph: str | None = None
    cat: str | None = None
    name: str | None = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: Arguments | None = None


class Document(msgspec.Struct):
    traceEvents: list[Event] | None = None
    deviceProperties: Any = None


DECODER = msgspec.json.Decoder(Document | list[Event], strict=False)


@dataclass(frozen=True)
class Recording:
    """`calls` are the host's calls to CUDA or HIP. Older traces file `labels` as operators."""

    kernels: Rows
    copies: Rows
    calls: Rows
    operators: Rows
    labels: Rows
    counters: Rows
    gpus: dict[str, str]
    notices: list[str]
    unknown: list[str]  # the categories that were left out, which may be another device's work


def from_file(path: Path, max_bytes: int) -> Recording:
    try:
        document, notices = _document_in(files.content_of(path, max_bytes), path)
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
    return _sorted(document.traceEvents, gpus, notices, str(path))


def from_profiler(profiler: Any) -> Recording:
    """Read from memory, since a profile can be exported only once and that is left to the user."""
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
    return _sorted(events, gpus, [*_lost_cycles(profiler)], "This profiler")


def _lost_cycles(profiler: Any) -> Iterator[str]:
    schedule, steps = getattr(profiler, "schedule", None), getattr(profiler, "step_num", 0)
    actions = [schedule(step).name for step in range(steps + 1)] if schedule else []
    if "RECORD_AND_SAVE" in actions and set(actions[actions.index("RECORD_AND_SAVE") + 1 :]) - {
        "NONE"
    }:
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


def _document_in(content: bytes, path: Path) -> tuple[Document | list[Event], list[str]]:
    try:
        return _decoded(content, path), []
    except (msgspec.DecodeError, UnicodeDecodeError, files.TraceError) as error:
        # Before any repair, which could take the seam for part of a name and keep one half.
        if _holds_several_traces(content):
            raise files.written_twice(path) from None
        if isinstance(error, files.TraceError):
            raise
        if "truncated" in str(error):  # Repairing takes far longer than reading, and cannot help.
            raise files.truncated(path) from None
    text = repaired(content)
    try:
        return _decoded(text, path), [REPAIRED]
    except msgspec.DecodeError as error:
        raise _explained(error, text, path) from None


def _holds_several_traces(content: bytes) -> bool:
    if content[: files.EDGE].lstrip().startswith(b"["):  # Older traces are bare lists of events.
        return SEAM_OF_LISTS.search(content) is not None
    return len(LIST_OF_EVENTS.findall(content)) > 1


def _decoded(text: bytes | str, path: Path) -> Document | list[Event]:
    try:
        document: Document | list[Event] = DECODER.decode(text)
    except (msgspec.ValidationError, RecursionError) as error:
        raise files.TraceError(
            f"{path} is JSON, but not a Chrome trace ({error}). {files.EXPORT}"
        ) from None
    return document


def _explained(error: Exception, text: str, path: Path) -> files.TraceError:
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return files.truncated(path)
    if '"ph"' not in text[: int(position[1]) + 2**16]:
        return files.TraceError(f"{path} is not a trace: it is not one JSON value. {files.EXPORT}")
    line = text.encode().count(b"\n", 0, int(position[1])) + 1
    return files.TraceError(
        f"{path} is damaged near line {line:,}: {error}. Export it again, without with_stack if a "
        "name is to blame."
    )


def _sorted(
    events: Iterable[Event], gpus: dict[str, str], notices: list[str], source: str
) -> Recording:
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
    times = {kind: _times_of(members) for kind, members in kinds.items()}
    starts = np.concatenate([each[0] for each in times.values()])
    starts = starts[np.isfinite(starts)]
    middle = len(starts) // 2
    origin = np.floor(np.partition(starts, middle)[middle]) if len(starts) else 0
    words, columns = Words(), {}
    for kind, (start, length) in times.items():
        start = start - origin
        if not (sound := (length >= 0) & (np.abs(start) + length < FARTHEST)).all():
            notices.append(f"{(~sound).sum():,} {kind} have no usable time, and were left out.")
        pairs = np.rint(1000 * np.stack([start[sound], length[sound]], axis=1)).astype(np.int64)
        pairs[:, 1] += pairs[:, 0]
        # An operator's thread matters only in older traces, where it may be a label.
        labels = _labels_of(kinds[kind], kind, words, kind != "operators" or not kinds["labels"])
        columns[kind] = *(each[sound] for each in labels), pairs
    rows = {kind: Rows(words.texts(), *each) for kind, each in columns.items()}
    return Recording(**rows, gpus=gpus, notices=notices, unknown=list(unknown))


def _times_of(events: list[Event]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    starts, lengths = [each.ts for each in events], [each.dur for each in events]
    return np.array(starts, dtype=float), np.array(lengths, dtype=float)


def _labels_of(
    events: list[Event], kind: str, words: Words, threads: bool
) -> list[NDArray[np.int64]]:
    """Their names, places and links."""
    places = links = np.full(len(events), NO_LINK, np.int64)
    if kind in ("kernels", "copies", "calls"):
        nothing = Arguments()
        arguments = [each.args or nothing for each in events]
        numbers = [NO_LINK if each.correlation is None else each.correlation for each in arguments]
        links = np.array(numbers, np.int64)
    if kind in ("kernels", "copies"):
        pairs = zip(events, arguments, strict=True)
        places = words.numbers_of(
            [one.pid if its.device is None else its.device for one, its in pairs]
        )
    elif threads:
        places = words.numbers_of([each.tid for each in events])
    return [words.numbers_of([each.name for each in events]), places, links]
