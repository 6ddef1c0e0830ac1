"""Results as versioned JSON files."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
FileName = str | os.PathLike[str]


class Saveable:
    def save(self, path: FileName) -> None:
        """Write this result as JSON, with its raw samples and its machine. ``load`` reads it.

        Args:
            path: The file to write. One that exists is replaced, whole or not at all.
        """
        saved = {"format": FORMAT, "kind": type(self).__name__, **_plain(self)}
        write_whole(Path(path).expanduser(), json.dumps(saved, indent=1))


def write_whole(path: Path, text: str) -> None:
    """A reader may come at any moment, and so may a kill."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}. Make it first.")
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_text(text, "utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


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
    try:
        return msgspec.convert(saved, by_name[saved["kind"]], strict=False, dec_hook=_built)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is damaged: {error}. Save the result again.") from None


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
    return np.array(value, np.int64).reshape(-1, 2)
