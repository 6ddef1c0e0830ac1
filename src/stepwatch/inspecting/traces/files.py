"""A trace file's bytes, whether or not they are compressed."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

from stepwatch.measuring.display import format_bytes

MAX_BYTES = 4 * 2**30
CHUNK = 2**22
# Real traces shrink 5 to 40 times. A file that does far better is judged by its first part.
SAMPLE, ABSURD_RATIO = 2**26, 100
EXPORT = "Give the file that torch.profiler's export_chrome_trace wrote."
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    b"SQLite": "an SQLite database, such as an export from Nsight Systems",
    b"NVIDIA": "an Nsight report",
    b"\x80": "a pickle, such as a memory snapshot",
    b"<": "a web page or XML",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` would fetch",
}


class TraceError(ValueError):
    """The file is not a whole trace."""


class _ShortReads(io.BufferedReader):
    """From Python 3.12, gzip reads so far ahead that `tell` would not say what it has unpacked."""

    short = False

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size, 2**13) if self.short and size else size)


def content_of(path: Path, max_bytes: int) -> bytearray:
    """The JSON text in UTF-8, with no byte-order mark."""
    if path.is_dir():
        raise TraceError(f"{path} is a folder. Name one trace in it, such as a .pt.trace.json.")
    content, size = bytearray(), path.stat().st_size
    with _ShortReads(io.FileIO(path)) as raw:
        raw.short = raw.peek(2)[:2] == b"\x1f\x8b"
        stream = gzip.GzipFile(fileobj=raw) if raw.short else raw
        expected = size if stream is raw else 0
        try:
            while expected <= max_bytes and (chunk := stream.read(CHUNK)):
                if not content:
                    _check_start(chunk, path)
                content += chunk
                expected = len(content)
                if size and expected > SAMPLE and expected > ABSURD_RATIO * raw.tell():
                    expected = expected * size // raw.tell()
        except EOFError:
            raise truncated(path) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise TraceError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    if expected > max_bytes:
        raise TraceError(
            f"{path} would take more than the limit of {format_bytes(max_bytes)} when unpacked. "
            "Profile fewer steps or without stacks, or raise max_bytes (--max-gib)."
        )
    if not content or content.isspace() or content == codecs.BOM_UTF8:
        raise TraceError(f"{path} is empty. Let the profiled program finish, and export again.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        return bytearray(content.decode("utf-16", "replace").encode())
    if content.startswith(codecs.BOM_UTF8):
        del content[: len(codecs.BOM_UTF8)]
    return content


def truncated(path: Path) -> TraceError:
    return TraceError(
        f"{path} is truncated: it ends in the middle of the trace. The program may have been "
        "killed while writing it, or the copy cut short. Export or copy it again."
    )


def _check_start(chunk: bytes, path: Path) -> None:
    if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return
    start = chunk.removeprefix(codecs.BOM_UTF8).lstrip()
    if start and start[0] not in b"{[":
        known = (what for magic, what in OTHER_FORMATS.items() if start.startswith(magic))
        raise TraceError(f"{path} is not a trace: it is {next(known, 'not JSON')}. {EXPORT}")
