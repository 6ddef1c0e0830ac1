"""A trace file's bytes, whether or not they are compressed."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path

from stepwatch._core.display import format_bytes

MAX_BYTES = 4 * 2**30
FIRST_READ_BYTES, CHUNK_BYTES = 2**26, 2**22
EDGE_BYTES = 2**12  # how much of each end shows whether a file is a whole trace
EXPORT = "Give the file that torch.profiler's export_chrome_trace wrote."
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    b"\x1f\x8b": "compressed twice, which `gunzip` would undo",
    b"SQLite": "an SQLite database, such as an export from Nsight Systems",
    b"NVIDIA": "an Nsight report",
    b"\x80": "a pickle, such as a memory snapshot",
    b"<": "a web page or XML",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` would fetch",
}


class TraceError(ValueError):
    """The file is not a whole trace."""


def content_of(path: Path, max_bytes: int) -> bytes:
    """The JSON text in UTF-8, with no byte-order mark."""
    if path.is_dir():
        raise TraceError(f"{path} is a folder. Name one trace in it, such as a .pt.trace.json.")
    with path.open("rb") as file:
        try:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if packed else file
            content = _read_checked(stream, path, max_bytes)
        except EOFError:
            raise truncated(path) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise TraceError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    encoding = json.detect_encoding(content)
    return content if encoding == "utf-8" else content.decode(encoding, "replace").encode()


def _read_checked(stream: io.BufferedIOBase, path: Path, max_bytes: int) -> bytes:
    """Read the stream. A large file's size and end are checked first, with little in memory."""
    start = stream.read(FIRST_READ_BYTES)
    encoding, size, end = json.detect_encoding(start), len(start), start[-EDGE_BYTES:]
    first = start[:EDGE_BYTES].decode(encoding, "replace").lstrip()
    if not first and size < EDGE_BYTES:
        raise TraceError(f"{path} is empty. Let the profiled program finish, and export again.")
    if first[:1] not in "{[":
        known = (what for magic, what in OTHER_FORMATS.items() if start.lstrip().startswith(magic))
        raise TraceError(f"{path} is not a trace: it is {next(known, 'not JSON')}. {EXPORT}")
    while size <= max_bytes and (chunk := stream.read(CHUNK_BYTES)):
        size, end = size + len(chunk), (end + chunk)[-EDGE_BYTES:]
    if size > max_bytes:
        raise TraceError(
            f"{path} would take more than the limit of {format_bytes(max_bytes)} when unpacked. "
            "Profile fewer steps or without stacks, or raise max_bytes (--max-gib)."
        )
    if size == len(start):
        return start
    if not re.search(rb"^$|[\]}]$", end.strip(b" \t\r\n\0")):
        raise truncated(path)
    del start
    stream.seek(0)
    return stream.read(size)


def truncated(path: Path) -> TraceError:
    return TraceError(
        f"{path} is truncated: it ends in the middle of the trace. The program may have been "
        "killed while writing it, or the copy cut short. Export or copy it again."
    )
