"""From a task's saved result to its row of the table, with every field checked on the way."""

import math
import reprlib
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from stepwatch._core.quantities import check_field

# The limit is what a column can hold. Some tools write every number with a point.
Count = Annotated[int, Meta(le=2**63 - 1)] | Annotated[float, Meta(multiple_of=1)]
REQUIRED_TYPES = {"experiment": str, "task": Count, "tasks": Count, "status": str}
OPTIONAL_TYPES: dict[str, Any] = {"reason": str, "launcher": str, "gres": str | Count}
OPTIONAL_TYPES |= {"started": float, "ended": float}
SETTING_TYPES: dict[str, Any] = {"algorithm": str, "data": str, "device": str}
SETTING_TYPES |= {"batch_size": Count, "workers": Count, "cores": Count}


def row_of(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a result's row, or raise a ValueError that names a missing or wrong field."""
    row = {name: _required(saved, name, kind) for name, kind in REQUIRED_TYPES.items()}
    row |= {name: _optional(saved, name, kind) for name, kind in OPTIONAL_TYPES.items()}
    row["reason"] = row["reason"] or ""
    row["hardware"] = _optional(_optional(saved, "machine", dict) or {}, "hardware", str)
    settings = _optional(saved, "settings", dict) or {}
    for name, kind in SETTING_TYPES.items():
        try:
            row[name] = _optional(settings, name, kind)
        except ValueError:
            if row["status"] == "ok":
                raise
            # A job that was started with batch_size=many fails, and its own reason says why.
            value = settings[name]
            row[name] = value if isinstance(value, str) else reprlib.repr(value)
    metrics = _optional(saved, "metrics", dict) or {}
    if row["status"] == "ok":
        _required(metrics, "samples_per_second", float)
    for name in metrics:
        if name in row or name == "job":
            raise ValueError(f"the metric `{name}` has the name of another column. Rename it.")
        row[name] = math.nan if metrics[name] is None else _required(metrics, name, float)
    return row


def _optional(section: dict[str, Any], name: str, kind: Any) -> Any:
    return None if section.get(name) is None else _required(section, name, kind)


def _required(section: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in section:
        raise ValueError(f"`{name}` is missing. Run the job again.")
    try:
        value = convert(section[name], kind)
    except ValidationError as error:
        found = reprlib.repr(section[name])
        raise ValueError(f"`{name}` is {found}. {error}. Run the job again.") from None
    if kind is not dict:  # A section's fields are checked one by one.
        check_field(name, value, name)
    return value
