"""The archive that a node leaves. Needs only the standard library.

The first slot's results are at its top, and each later slot's in a folder of the same layout.
"""

import io
import json
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from book._tools.checkout import BookError, check_format, write_atomically

NAME = "measure-twice-run.zip"
MANIFEST = "manifest.json"
FORMAT = 2  # Format 1 had one slot, and no `code` in its manifest.
SIZE_LIMIT = 16 * 2**20
LOG_LIMIT = 2**18  # bytes kept from each end of a log
UNPACKED_LIMIT = 2**29


def pack(results: Path, steps: dict[str, str], destination: Path, code: str = "") -> None:
    """Archive the folder `results`, and how each step went. Large notebooks go if they must.

    `code` identifies the code that the tests and the benchmarks ran.
    """
    members = {}
    for path in sorted(results.rglob("[!.]*.*")):  # files, apart from hidden drafts
        content = path.read_bytes()
        if path.suffix == ".log" and len(content) > 2 * LOG_LIMIT:
            content = content[:LOG_LIMIT] + b"\n[cut]\n" + content[-LOG_LIMIT:]
        members[path.relative_to(results).as_posix()] = content
    notebooks = [name for name in members if name.endswith(".ipynb")]
    notebooks.sort(key=lambda name: len(members[name]))
    left_out: list[str] = []
    while True:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            manifest = {"format": FORMAT, "steps": steps, "left_out": left_out, "code": code}
            archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
            for name, content in members.items():
                if name not in left_out:
                    archive.writestr(name, content)
        if buffer.getbuffer().nbytes < SIZE_LIMIT or not notebooks:
            break
        left_out.append(notebooks.pop())
    write_atomically(destination, buffer.getvalue())


def unpack(path: Path) -> tuple[dict[str, str], dict[str, bytes]]:
    """How each step went, and the members by name. Nothing is written to disk."""
    manifest, members = _read(path)
    too_large = dict.fromkeys(manifest["left_out"], "too large, so only its record came back")
    return manifest["steps"] | too_large, members


def restore(path: Path, results: Path) -> tuple[dict[str, str], str]:
    """Undo `pack`, so that a later slot can add to it. Returns the steps and the code."""
    manifest, members = _read(path)
    for name, content in members.items():
        write_atomically(results / name, content)
    return manifest["steps"], manifest.get("code", "")


def _read(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > UNPACKED_LIMIT:
                raise ValueError(f"it unpacks to more than {UNPACKED_LIMIT // 2**20} MiB")
            files = [each.filename for each in archive.infolist() if not each.is_dir()]
            # A browser may have unzipped it, and its folder been zipped again.
            manifests = [name for name in files if Path(name).name == MANIFEST]
            if len(manifests) != 1:
                raise ValueError(f"it should hold one {MANIFEST}")
            prefix = manifests[0].removesuffix(MANIFEST)
            members = {
                name.removeprefix(prefix): archive.read(name)
                for name in files
                if name.startswith(prefix) and _is_plain(name.removeprefix(prefix))
            }
        manifest = json.loads(members.pop(MANIFEST))
        check_format(manifest["format"], FORMAT, path)
        manifest |= {"steps": dict(manifest["steps"]), "left_out": list(manifest["left_out"])}
        return manifest, members
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError) as error:
        raise BookError(
            f"{path} is not a whole archive from node.sh ({error}). Copy it again, or move it."
        ) from None


def _is_plain(name: str) -> bool:
    """Whether a member stays inside the archive's folder, and is not hidden as macOS's are."""
    return not any(part.startswith((".", "/")) for part in PurePosixPath(name).parts)
