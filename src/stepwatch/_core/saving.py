"""Results as versioned JSON files, and writing a file without harm to what was there."""

import contextlib
import errno
import json
import math
import os
import re
import shutil
import stat
import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from stepwatch._core.quantities import check_quantities

FORMAT = 1
FileName = str | os.PathLike[str]

RELEASED_KINDS = {"Measurement", "Comparison", "Diagnosis", "Run"}
START_BYTES = 4096  # enough to tell a report by
STDOUT, STDERR = 1, 2
ANY_WRITE_PERMISSION = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# The folder is read-only, we may not give the copy its owner or mode, or the file is a mount.
NO_COPY_ALLOWED = {errno.EACCES, errno.EROFS, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EBUSY}


class Saveable:
    def save(self, path: FileName) -> None:
        """Write this result as JSON, with its raw samples and its machine. ``load`` reads it.

        Args:
            path: The file to write. An earlier result there is replaced, whole or not at all.

        Raises:
            ValueError: The file exists, and is not a saved result.
        """
        path = Path(path).expanduser()
        check_replaceable(path, "json")
        saved = {"format": FORMAT, "kind": type(self).__name__, **_plain(self)}
        write_whole(path, json.dumps(saved, indent=1))


def check_replaceable(path: Path, kind: Literal["json", "html"]) -> None:
    """Raise a ValueError if a report written to `path` would destroy anything but another report.

    A slip such as `--html train.py`, with the page's name forgotten, must not cost the script.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file, such as {path / f'report.{kind}'}.")
    if not path.is_file() or _open_stream(path) is not None:
        return  # It is missing, or is only written into.
    way_out = "Choose another name, or remove the file first."
    try:
        with path.open("rb") as file:
            start = file.read(START_BYTES)
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read ({error.strerror}), so it is not replaced. {way_out}"
        ) from None
    text = start.decode(json.detect_encoding(start), "replace")
    is_report = _starts_a_result(text) if kind == "json" else _starts_a_page(text)
    if start and not is_report:
        raise ValueError(
            f"{path} exists and is not one of stepwatch's {kind.upper()} reports, "
            f"so it is not replaced. {way_out}"
        )


def _starts_a_result(text: str) -> bool:
    """Each begins with its format. Its kind follows, or else a trace's verdict or the trials."""
    kinds = RELEASED_KINDS | {kind.__name__ for kind in Saveable.__subclasses__()}
    openings = ['"bottleneck":', '"trials":', *(f'"kind":"{kind}"' for kind in kinds)]
    found = re.match(r'\{"format":\d+,(.*)', "".join(text.split()))
    return found is not None and found[1].startswith(tuple(openings))


def _starts_a_page(text: str) -> bool:
    title = text.partition("<title>")[2]
    return text.lstrip().startswith("<") and title.startswith("stepwatch: ")


def write_whole(path: Path, text: str) -> None:
    """Write a file whole or not at all, and change nothing about it but its content.

    A link is followed, and a pipe or a device is written into. A regular file gives way to a
    finished copy, since a reader may come at any moment, and so may a kill. Where no copy could
    take its place, it is overwritten, and restored if that fails.
    """
    # A file name that is not UTF-8 reaches the text as surrogates, which cannot be encoded.
    content = text.encode("utf-8", "backslashreplace")
    if (descriptor := _open_stream(path)) is not None:
        _write_to_stream(descriptor, content)
    elif not path.exists():
        _create(path, content)
    elif path.is_file():
        _replace(path, content)
    else:
        path.write_bytes(content)


def _open_stream(path: Path) -> int | None:
    """The descriptor of ours that a path such as /dev/stdout or /dev/fd/3 stands for, if any.

    After `>> log` such a path leads to a regular file, which must be added to and not replaced.
    """
    descriptors = [STDOUT, STDERR]
    if path.parent.name == "fd" and path.name.isdecimal():
        descriptors = [int(path.name)]
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # The file is missing, or the stream is closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _write_to_stream(descriptor: int, content: bytes) -> None:
    for printed in (sys.stdout, sys.stderr):  # What was printed earlier comes first.
        if printed is not None and not printed.closed:
            printed.flush()
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(content)


def _create(path: Path, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise OSError(f"{path} is a link that leads in a circle. Remove it, or name another file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"There is no folder {target.parent} for {target.name}. Make it first."
        )
    try:
        _move_into_place(target, content, like=None)
    except PermissionError:
        raise PermissionError(
            f"{path} cannot be made, since its folder is read-only. Choose another folder."
        ) from None


def _replace(path: Path, content: bytes) -> None:
    earlier = path.stat()
    # Root may write to anything, so the mode is looked at too.
    if not os.access(path, os.W_OK) or not earlier.st_mode & ANY_WRITE_PERMISSION:
        raise PermissionError(f"{path} is read-only. Make it writable, or choose another name.")
    if earlier.st_nlink > 1:  # Its other names would be left with the old content.
        _overwrite(path, content)
        return
    try:
        _move_into_place(path.resolve(), content, like=earlier)
    except OSError as error:
        if error.errno not in NO_COPY_ALLOWED:
            raise
        _overwrite(path, content)


def _move_into_place(target: Path, content: bytes, like: os.stat_result | None) -> None:
    """Write a draft beside `target`, with the owner and permissions of `like`, and rename it."""
    draft = target.with_name(f".stepwatch-{os.urandom(8).hex()}.tmp")
    # Only we may open it until it has the right group. A new file's mode is left to the umask.
    mode = 0o666 if like is None else like.st_mode & 0o600
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if like is not None:
                made = draft.stat()
                if (made.st_uid, made.st_gid) != (like.st_uid, like.st_gid):
                    os.chown(draft, like.st_uid, like.st_gid)
                shutil.copystat(target, draft)  # the mode, and any access control list
            file.write(content)
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def _overwrite(path: Path, content: bytes) -> None:
    def fill(data: bytes) -> None:
        # Not emptied first, so that on a full disk there is still room for the old content.
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()

    earlier = path.read_bytes()
    try:
        fill(content)
    except BaseException:
        fill(earlier)
        raise


def read(path: Path, kinds: Sequence[type]) -> Any:
    import msgspec

    by_name = {kind.__name__: kind for kind in kinds}
    way_out = "Give a file that save() or --json wrote."
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON ({error}). {way_out}") from None
    if not isinstance(saved, dict) or str(saved.get("kind")) not in by_name:
        raise ValueError(f"{path} holds none of {list(by_name)}. {way_out}")
    if (version := saved.get("format")) != FORMAT:
        raise ValueError(f"{path} has format {version!r}, and we read {FORMAT}. Upgrade stepwatch.")
    kind = by_name[saved["kind"]]
    try:
        result: Any = msgspec.convert(saved, kind, strict=False, dec_hook=_built)
        check_quantities(result)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}. Save the result again.") from None
    try:
        repr(result)  # Each field may be sound, and one still be empty or name what is not there.
    except (LookupError, ArithmeticError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged: its fields do not fit together ({error}). Save the result again."
        ) from None
    return result


def _plain(value: Any) -> Any:
    if hasattr(value, "_to_saved"):
        return _plain(value._to_saved())
    if is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity.
    return value.tolist() if hasattr(value, "tolist") else value


def _built(kind: Any, value: Any) -> Any:
    """Arrays hold time intervals. Any other class that is no dataclass builds itself."""
    import numpy as np

    if hasattr(kind, "_from_saved"):
        return kind._from_saved(value)
    # They count from the middle of a trace, so only their lengths cannot be negative.
    problem = "Expected pairs of whole nanoseconds, with no end before its start"
    try:
        spans = np.array(value, np.int64).reshape(-1, 2)
    except (OverflowError, TypeError, ValueError):
        raise ValueError(problem) from None
    if (spans[:, 1] < spans[:, 0]).any():
        raise ValueError(problem)
    return spans
