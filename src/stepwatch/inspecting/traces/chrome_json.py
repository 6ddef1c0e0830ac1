"""Decoding a Chrome trace, after mending the invalid JSON that PyTorch's profiler can write."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stepwatch.inspecting.traces import files

REPAIRED = "The file was not valid JSON. Its broken values were mended; no time changed."
LIST_OF_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
SEAM_OF_LISTS = re.compile(rb'\}\s*\]\s*\[\s*\{\s*"')

# The profiler does not escape names. So a broken string is taken to end at the first quote that is
# followed by another key, or by the end of its object.
_OBJECT_END = r"\}\s*(?:[,\]}]|\Z)"
_ANY_END = rf'(?=\s*(?:,\s*"[^"\\\n]*"\s*:|{_OBJECT_END}))'
# An event's name can hold what looks like JSON, so only an event's own keys may follow it.
_NAME_END = rf'(?=\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|args|id|s|bp)"\s*:|{_OBJECT_END}))'
_VALID_STRING = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_MAX_LENGTH = 2**16  # so that a string which never ends cannot make the search quadratic
_VALUE = re.compile(
    rf'"\s*:\s*(?:{_VALID_STRING}{_ANY_END}|(?P<number>-?(?i:inf|infinity|nan)\b|(?=,)))'
    rf'|"name"\s*:\s*(?:{_VALID_STRING}{_ANY_END}|"(?P<name>.{{0,{_MAX_LENGTH}}}?)"{_NAME_END})'
    rf'|"\s*:\s*"(?P<text>.{{0,{_MAX_LENGTH}}}?)"{_ANY_END}',
    re.DOTALL,
)


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    device: int | str | None = None


class Event(msgspec.Struct, gc=False):
    """One event, under Chrome's names. Decoding only these fields is what makes reading fast."""

    ph: str | None = None  # its type: "X" has a start and a duration
    cat: str | None = None
    name: str | None = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None  # in microseconds, as `dur` is
    dur: float | None = None
    args: Arguments | None = None


class Document(msgspec.Struct):
    traceEvents: list[Event] | None = None
    deviceProperties: Any = None


DECODER = msgspec.json.Decoder(Document | list[Event], strict=False)


def decode(content: bytes, path: Path) -> tuple[Document | list[Event], list[str]]:
    """The trace in `content`, and a notice if it had to be repaired."""
    try:
        return _decoded(content, path), []
    except (msgspec.DecodeError, UnicodeDecodeError, files.TraceError) as error:
        # Before any repair, which could take the seam for part of a name and keep one half.
        if _holds_several_traces(content):
            raise files.TraceError(
                f"{path} holds more than one trace: it was written twice, or several were joined. "
                "Export each trace to a file of its own, with one name for each rank and cycle."
            ) from None
        if isinstance(error, files.TraceError):
            raise
        if "truncated" in str(error):  # Repairing takes far longer than reading, and cannot help.
            raise files.truncated(path) from None
    text = repaired(content)
    try:
        return _decoded(text, path), [REPAIRED]
    except msgspec.DecodeError as error:
        raise _error_for(error, text, path) from None


def _holds_several_traces(content: bytes) -> bool:
    # Older traces are bare lists of events.
    if content[: files.EDGE_BYTES].lstrip().startswith(b"["):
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


def _error_for(error: Exception, text: str, path: Path) -> files.TraceError:
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return files.truncated(path)
    if '"ph"' not in text[: int(position[1]) + 2**16]:
        return files.TraceError(f"{path} is not a trace: it is not one JSON value. {files.EXPORT}")
    line = text.encode().count(b"\n", 0, int(position[1])) + 1
    return files.TraceError(
        f"{path} is damaged near line {line:,}: {error}. Export it again, without with_stack if a "
        "name is to blame."
    )


def repaired(content: bytes) -> str:
    """The text with each broken string escaped, and null for each missing or infinite number."""
    return _VALUE.sub(_mend, content.decode(errors="replace"))


def _mend(match: re.Match[str]) -> str:
    if match.lastgroup is None:
        return match[0]
    if match.lastgroup == "number":
        return '": null'
    key = '"name"' if match.lastgroup == "name" else '"'
    return f"{key}: {json.dumps(match[match.lastgroup])}"
